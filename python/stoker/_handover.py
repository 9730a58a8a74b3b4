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
    if isinstance(target, functools.partial):
        return is_flex_attention(target.func)
    return getattr(target, "__module__", None) == FLEX_ATTENTION


def compile_flex_attention(target: Any, **keywords: Any) -> Any:
    notice("stoker does not fuse flex_attention, so the original torch.compile compiles it")
    return original_compile(target, **keywords)


def flex_attention(*args: Any, **keywords: Any) -> Any:
    """The tracer calls this in place of torch's, and the graph breaks here."""
    return _run_flex_attention(*args, **keywords)


def _run_flex_attention(*args: Any, **keywords: Any) -> Any:
    # A script that asked for `torch.compile` counts on the fused kernel's memory. One that asked for stoker counts
    # on never waiting for a compiler.
    attend = sys.modules[FLEX_ATTENTION].flex_attention if replaced_compile is None else _fused_flex_attention()
    return attend(*args, **keywords)


vars(_run_flex_attention)["_torchdynamo_disable"] = True
_run_flex_attention.__qualname__ = "flex_attention, which stoker does not fuse"


@functools.cache
def _fused_flex_attention() -> Any:
    return compile_flex_attention(sys.modules[FLEX_ATTENTION].flex_attention)
