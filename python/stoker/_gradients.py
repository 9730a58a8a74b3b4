"""What a running plan calls between its graphs to give tensors the place in autograd that eager gives them."""

from __future__ import annotations

import gc
import sys
from typing import Any

import torch
from torch import Tensor

_SPENT = "Trying to backward through the graph a second time: a backward inside the compiled function has used it up."


def require_grad(tensor: Tensor, wanted: bool) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.requires_grad_(wanted)


def accumulator_may_have_hooks(leaf: Tensor) -> bool:
    """Whether the node that fills a leaf's grad is watched, as some libraries for data parallelism watch it.

    Its hooks show only while no graph shares it. But they last only as long as the node, so someone must hold that.
    """

    def look_at(tensor: Tensor) -> tuple[bool, int]:
        view: Any = tensor.view_as(tensor)
        node = view.grad_fn.next_functions[0][0]
        del view
        return any(isinstance(held, dict) and held for held in gc.get_referents(node)), sys.getrefcount(node)

    unwatched = torch.zeros((), requires_grad=True)
    _graph = unwatched.view_as(unwatched)
    shows_hooks, references = look_at(leaf)
    return shows_hooks or references > look_at(unwatched)[1]


def spend(tensor: Tensor) -> Tensor:
    """The same memory, with a history that raises."""
    with torch.enable_grad(), torch._C.DisableTorchFunction():
        spent: Tensor = torch._C._functions.DelayedError(_SPENT, 1)(tensor.detach().requires_grad_())
    return spent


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
