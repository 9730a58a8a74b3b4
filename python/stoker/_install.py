"""Routes `torch.compile` to stoker."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from stoker import _native
from stoker._api import compile, native_of, reset, wrap

# torch builds these operators by compiling them for itself, and only its own compiler knows them.
TORCHS_OWN = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")


def install() -> None:
    """Make `torch.compile` and `Module.compile` use stoker from now on."""
    import torch

    if not getattr(torch.compile, "_routes_to_stoker", False):
        torch.compile = _routed(torch.compile)
        torch.compiler.reset = _also_resetting_stoker(torch.compiler.reset)


def _routed(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def routed(model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(routed, **keywords)
        if callable(keywords.get("backend")) or (getattr(model, "__module__", None) or "").startswith(TORCHS_OWN):
            notice = "stoker leaves flex_attention, cond and callable back ends to the original torch.compile"
            warnings.warn(notice, _native.StokerWarning, stacklevel=1)
            return original(model, **keywords)
        native = native_of(compile(model, **keywords))
        return model if native is None else wrap(model, _native.options_of(native)._replace(from_torch_compile=True))

    vars(routed)["_routes_to_stoker"] = True
    return routed


def _also_resetting_stoker(original: Callable[[], None]) -> Any:
    @functools.wraps(original)
    def reset_both() -> None:
        reset()
        original()

    return reset_both
