"""What stoker hands back to the original `torch.compile`."""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from stoker._notices import notice

FLEX_ATTENTION = "torch.nn.attention.flex_attention"
# torch builds these operators by compiling them for itself, with back ends that only its own compiler suits.
BUILT_BY_COMPILING = ("torch._higher_order_ops.", FLEX_ATTENTION)
# Libraries wrap `torch.compile`, so its real caller may be a few frames up.
NEAREST_FRAMES = 4

# Set by `install`.
replaced_compile: Callable[..., Any] | None = None


def original_compile(target: Any, **keywords: Any) -> Any:
    return (replaced_compile or sys.modules["torch"].compile)(target, **keywords)


def torch_is_calling() -> bool:
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), NEAREST_FRAMES)
    return any(str(frame.f_globals.get("__name__")).startswith(BUILT_BY_COMPILING) for frame, _ in frames)


def is_flex_attention(target: object) -> bool:
    """Also `create_block_mask`, which needs as much memory unfused."""
    return getattr(_unbound(target), "__module__", None) == FLEX_ATTENTION


def _unbound(target: object) -> Any:
    return _unbound(target.func) if isinstance(target, functools.partial) else target


def by_device(target: Any, ours: Callable[..., Any], **keywords: Any) -> Any:
    """What a compile of `flex_attention` itself gives. Its tensors decide who compiles it."""
    if _unbound(target).__name__ != "flex_attention":
        return compile_flex_attention(target, **keywords)
    theirs = functools.cache(lambda: compile_flex_attention(target, **keywords))

    @functools.wraps(target)
    def attend(*args: Any, **given: Any) -> Any:
        tensor = next((it for it in (*args, *given.values()) if hasattr(it, "is_cpu")), None)
        if sys.modules["torch"].compiler.is_compiling():
            return target(*args, **given)
        return (ours if tensor is None or tensor.is_cpu else theirs())(*args, **given)

    return attend


def compile_flex_attention(target: Any, **keywords: Any) -> Any:
    notice("the original torch.compile compiles create_block_mask, and flex_attention on a GPU")
    return original_compile(target, **keywords)


def flex_attention(*args: Any, **keywords: Any) -> Any:
    """The tracer calls this in place of torch's when the graph must break."""
    return _run_flex_attention(*args, **keywords)


def attend_between_graphs(query: Any, key: Any, value: Any, rest: tuple[Any, Any]) -> Any:
    from stoker._replay import with_closure

    score_mod, mask, scale, enable_gqa, options = with_closure(*rest)
    block_mask = None
    if mask is not None:
        block_mask = object.__new__(mask[0])
        vars(block_mask).update(mask[1])
    given = query, key, value, score_mod, block_mask, scale, enable_gqa
    return _run_flex_attention(*given, kernel_options=dict(options) or None)


def _run_flex_attention(*args: Any, **keywords: Any) -> Any:
    # A script that asked for `torch.compile` counts on the fused kernel's memory. One that asked for stoker counts
    # on never waiting for a compiler.
    attend = sys.modules[FLEX_ATTENTION].flex_attention if replaced_compile is None else _fused_flex_attention()
    return attend(*args, **keywords)


vars(_run_flex_attention)["_torchdynamo_disable"] = True
_run_flex_attention.__qualname__ = "flex_attention, which stoker does not fuse on a GPU"


@functools.cache
def _fused_flex_attention() -> Any:
    return compile_flex_attention(sys.modules[FLEX_ATTENTION].flex_attention)
