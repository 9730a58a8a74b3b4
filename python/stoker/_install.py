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
        vars(torch.compiler)["set_stance"] = _Stance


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


class _Stance:
    """`torch.compiler.set_stance`: it takes effect at once, and is undone if used with `with` or as a decorator."""

    def __init__(self, stance: str = "default", *, skip_guard_eval_unsafe: bool = False) -> None:
        self.stance, self.previous = stance, _native.set_stance(stance)

    def __enter__(self) -> None:
        _native.set_stance(self.stance)

    def __exit__(self, *_: object) -> None:
        _native.set_stance(self.previous)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()

        @functools.wraps(function)
        def with_stance(*args: Any, **kwargs: Any) -> Any:
            with _Stance(self.stance):
                return function(*args, **kwargs)

        return with_stance
