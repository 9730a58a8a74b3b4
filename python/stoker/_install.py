"""Routes `torch.compile` to stoker."""

from __future__ import annotations

import functools
from typing import Any

from stoker import _handover, _native
from stoker._api import compile, native_of, reset, wrap
from stoker._imports import when_imported
from stoker._notices import notice
from stoker._options import BACKEND_USES_KERNELS


@functools.cache
def _install_once() -> None:
    when_imported("torch", _route_compile)
    when_imported("torch._dynamo", _route_reset)


def install() -> None:
    """Make `torch.compile` and `Module.compile` use stoker from now on. This does not import torch."""
    _install_once()


def _route_compile(torch: Any) -> None:
    _handover.replaced_compile = torch.compile

    @functools.wraps(torch.compile)
    def routed(model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(routed, **keywords)
        if _handover.torch_is_calling():
            return _handover.original_compile(model, **keywords)
        if isinstance(backend := keywords.get("backend"), str) and backend not in BACKEND_USES_KERNELS:
            notice(f"stoker has no backend {backend!r}, so the original torch.compile handles it")
            return _handover.original_compile(model, **keywords)
        compiled = compile(model, **keywords)
        if compiled is model or (native := native_of(compiled)) is None:
            return compiled
        return wrap(model, _native.options_of(native)._replace(from_torch_compile=True))

    torch.compile = routed


def _route_reset(dynamo: Any) -> None:
    """`torch.compiler.reset` calls this one too."""
    original = dynamo.reset

    @functools.wraps(original)
    def reset_both() -> None:
        reset()
        original()

    dynamo.reset = reset_both
