"""`compile`, and the functions that act on the whole process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from stoker import _handover, _native
from stoker._options import Options, check_options
from stoker._switches import disabled_by_environment

if TYPE_CHECKING:
    from torch.fx import GraphModule

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def compile(model: Target, **keywords: Any) -> Target: ...
@overload
def compile(model: None = None, **keywords: Any) -> Callable[[Target], Target]: ...
def compile(  # type: ignore[misc]
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] | None = None,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    disable: bool = False,
    background: bool | None = None,
    swap_after: int | None = None,
    stall_ms: float | None = None,
    on_miss: Literal["compile", "eager", "raise"] | None = None,
    recompile_limit: int | None = None,
    name: str | None = None,
    isolate_recompiles: bool = False,
    dynamic_shapes: object = None,
) -> Any:
    """Compile a function, method or module. Also a decorator, with or without keywords.

    Keywords left as `None` come from the settings, and then default to the values shown here.

    Args:
        fullgraph: Raise `Unsupported` at a graph break. Each miss then waits for its trace.
        dynamic: `True` makes sizes symbolic at once, `False` never, and `None` once they change.
        backend: `"eager"` and `"aot_eager"` run the captured graph without kernels. A callable is given
            each graph as a `torch.fx.GraphModule` with example inputs, and returns what runs it.
        options: `{"verify": N}` checks each plan's first N calls against ATen: 2 on a GPU, unless given.
        disable: Return `model` as it is.
        background: (`True`) Run eagerly until the plan is ready. `False` waits for it, and is the
            default under `torch.use_deterministic_algorithms(True)`.
        swap_after: Run exactly this many calls eagerly, then wait for the plan, so that runs repeat.
        stall_ms: (250) The longest that a background miss waits for the cache and the tracer.
        on_miss: (`"compile"`) `"eager"` and `"raise"` use installed and cached plans, and make no more.
        recompile_limit: (8) The most traces of this callable, and of each place where it resumes.
        name: What logs, warnings and spans call it.
    """
    checked = check_options(
        fullgraph=fullgraph,
        dynamic=dynamic,
        backend=backend,
        mode=mode,
        options=options,
        background=background,
        swap_after=swap_after,
        stall_ms=stall_ms,
        on_miss=on_miss,
        recompile_limit=recompile_limit,
        name=name,
        dynamic_shapes=dynamic_shapes,
    )
    if disable or disabled_by_environment():
        return (lambda target: target) if model is None else model

    def decorate(target: Callable[..., Any]) -> Any:
        if not _handover.is_flex_attention(target):
            return wrap(target, checked)
        peer = "inductor" if backend in (None, "stoker") else backend
        # Eager's flex_attention waits for a compiler too, and needs memory for every score.
        ours = wrap(target, checked if background or swap_after else checked._replace(background=False))
        return _handover.by_device(
            target, ours, fullgraph=fullgraph, dynamic=dynamic, backend=peer, mode=mode, options=options
        )

    return decorate if model is None else decorate(model)


def wrap(target: Callable[..., Any], options: Options) -> Any:
    """Compiling what is already compiled replaces its options."""
    if not callable(target):
        raise TypeError(f"stoker.compile needs a function, method or module, not {type(target).__name__}")
    if (compiled := native_of(target)) is not None:
        target = compiled.__wrapped__
    if is_module(target):
        from stoker._module import wrap_module

        return wrap_module(target, options)
    # A decorated class stays a class, and calls of its instances are compiled.
    if isinstance(target, type) and isinstance(
        call := inspect.getattr_static(target, "__call__", None), types.FunctionType | _native.Compiled
    ):
        setattr(target, "__call__", wrap(call, options))
        return target
    return wrap_function(target, options)


def wrap_function(target: Callable[..., Any], options: Options) -> _native.Compiled:
    compiled = _native.Compiled(target, options)
    for attribute in functools.WRAPPER_ASSIGNMENTS:
        if hasattr(target, attribute):
            setattr(compiled, attribute, getattr(target, attribute))
    return compiled


def is_module(target: object) -> bool:
    # Nothing is a module until torch has been imported, and `import stoker` does not pay for that.
    return "torch" in sys.modules and isinstance(target, sys.modules["torch"].nn.Module)


def native_of(target: object) -> _native.Compiled | None:
    """The compiled callable that `target` is, or that it calls if it is a compiled module."""
    if isinstance(target, _native.Compiled):
        return target
    return getattr(target, "_stoker_call", None) if is_module(target) else None


def bound_native(target: Any, args: tuple[Any, ...]) -> tuple[_native.Compiled | None, tuple[Any, ...]]:
    """As `native_of`, with the arguments that it gets: a compiled method also gets its `self`."""
    if (compiled := native_of(target)) is not None:
        return compiled, args
    if isinstance(function := getattr(target, "__func__", None), _native.Compiled):
        return function, (target.__self__, *args)
    return None, args


def wait(timeout: float | None = None) -> bool:
    """Wait until every pending plan is built, installed and stored. False if `timeout` seconds pass first."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout must be None or a number of seconds that is not negative, not {timeout!r}")
    return _native.wait(timeout)


def warm(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Start the compile that this call would need, up to its first break, and run nothing.

    Returns once the call has been traced or found in the cache. `wait` waits for the rest. Under `dynamic=True`
    it also does so for the call with sizes of 1, which need plans of their own.
    """
    native, args = bound_native(compiled, args)
    if native is None:
        raise TypeError(f"stoker.warm needs what stoker.compile returned, not {type(compiled).__name__}")
    open_sizes = _native.warm(native, args, kwargs)
    if open_sizes and _native.options_of(native).dynamic:
        from stoker._warming import calls_with_ones

        for smaller in calls_with_ones((args, kwargs), open_sizes):
            # The function may not take such a size.
            with contextlib.suppress(_native.Unsupported):
                _native.warm(native, *smaller)


def export(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> GraphModule:
    """Make this call, and return it as a `torch.fx.GraphModule` of ATen operators that needs no stoker.

    The module is called as `target` was, with the same sizes and plain values, and shares its weights. Its `in_spec`
    and `out_spec` are the pytree specs of `(args, kwargs)` and of the result. A graph break raises `Unsupported`.
    """
    if not callable(target):
        raise TypeError(f"stoker.export needs a function, method or module, not {type(target).__name__}")
    from stoker._export import export_call

    return export_call(target, args, kwargs)


def reset() -> None:
    """Forget installed plans and cancel pending ones. The cache on disk and the counters stay."""
    _native.reset()


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counters for this process. Subtract two to see what happened in between."""

    calls_compiled: int
    calls_eager: int
    traces: int
    graph_breaks: int
    recompiles: int
    graphs: int
    kernels: int
    cache_hits: int
    cache_misses: int
    local_builds: int
    remote_builds: int
    failures: int

    def __sub__(self, earlier: Stats) -> Stats:
        return Stats(**{name: count - getattr(earlier, name) for name, count in vars(self).items()})


def stats() -> Stats:
    return Stats(**_native.counters())
