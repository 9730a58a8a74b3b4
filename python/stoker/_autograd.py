"""The autograd node of a plan. PyTorch lets only a Python class be one; the work is done in Rust."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from stoker._native import StokerWarning


class Stoker(torch.autograd.Function):
    """Gives results that are already computed their place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, tuple[Tensor, ...], tuple[Tensor, ...]], *_inputs: Tensor) -> Any:
        ctx.node, saved, results = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return ctx.node.backward(ctx, tangents)


# `Function.apply` only prepares for functorch, under which no plan runs.
attach = super(torch.autograd.Function, Stoker).apply


def is_watched(result: Tensor) -> bool:
    """Sharded modules hook their results only to learn that the backward has begun."""
    homes = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in (result._backward_hooks or {}).values()]
    return result.retains_grad or not all(str(home).startswith("torch.distributed") for home in homes)


def warn_of_hidden_gradient() -> None:
    warnings.warn(
        "retain_grad() or a hook on a result of compiled code misses the gradient that comes from the other results "
        "of that call. Attach it inside the compiled code, or from a forward hook, to see all of it.",
        StokerWarning,
        stacklevel=1,
    )
