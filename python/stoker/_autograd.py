"""The autograd node of a plan. PyTorch lets only a Python class be one; the work is done in Rust."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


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
