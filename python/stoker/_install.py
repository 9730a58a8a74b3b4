"""Routes `torch.compile` to stoker."""

from __future__ import annotations

import functools
from typing import Any

from stoker._api import compile
from stoker._options import BACKEND_USES_KERNELS


def install() -> None:
    """Make `torch.compile` and `Module.compile` use stoker from now on."""
    import torch

    original = torch.compile
    if getattr(original, "_routes_to_stoker", False):
        return

    @functools.wraps(original)
    def routed(model: Any = None, **keywords: Any) -> Any:
        backend = keywords.get("backend")
        # torch compiles `cond` and `flex_attention` for itself, with back ends that only it has.
        if callable(backend) or backend not in BACKEND_USES_KERNELS:
            return original(model, **keywords)
        return compile(model, **keywords)

    vars(routed)["_routes_to_stoker"] = True
    torch.compile = routed
