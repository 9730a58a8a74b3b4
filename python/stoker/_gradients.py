"""What a running plan calls between its graphs to give tensors the place in autograd that eager gives them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def require_grad(tensor: Tensor, wanted: bool) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.requires_grad_(wanted)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.others = [(other.shape, other.dtype, other.device) for other in tensors[count:]]
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.others]
        return None, *gradients, *zeros


def tie(results: tuple[Tensor, ...], taken: Any, if_taken: tuple[Tensor, ...], otherwise: tuple[Tensor, ...]) -> Any:
    """The results of a branch, through which what only its other side uses gets zero gradients."""
    others = if_taken if taken else otherwise
    with torch.enable_grad():
        return _Tied.apply(len(results), *results, *others) if others else results
