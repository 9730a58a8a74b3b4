"""Sparse tensors and gradients. No graph can hold one, so ATen is called for them between two graphs."""

from __future__ import annotations

from typing import Any

from stoker._models.base import call_for_real, model, native, refuse
from stoker._models.optimizers import as_written


def _is_tracked(torch: Any, *tensors: Any) -> bool:
    return bool(torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors))


def _dense_result(function: Any, sizes: Any, like: Any, is_tracked: bool, *args: Any) -> Any:
    return call_for_real(function, [(sizes, list(range(len(sizes))))], like, is_tracked, *args)[0]


def sparse_product(function: Any, left: Any, right: Any) -> Any:
    import torch

    fits = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]
    if not fits or (left.dtype, left.device) != (right.dtype, right.device):
        refuse("a sparse product of other operands than two matrices that fit")
    if torch.is_autocast_enabled(right.device.type):
        refuse("a sparse product under autocast")
    return _dense_result(function, (left.shape[0], right.shape[1]), right, _is_tracked(torch, left, right), left, right)


@model("torch._C._VariableFunctionsClass.embedding")
def embedding(
    weight: Any, indices: Any, padding_idx: Any = -1, scale_grad_by_freq: Any = False, sparse: Any = False
) -> Any:
    import torch

    given = weight, indices, padding_idx, scale_grad_by_freq
    if sparse is not True or type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return native(torch.embedding, *given, sparse)
    if not _is_tracked(torch, weight):
        return native(torch.embedding, *given, False)
    return _dense_result(torch.embedding, (*indices.shape, weight.shape[1]), weight, True, *given, True)


def sparse_bags(
    torch: Any,
    function: Any,
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: Any = False,
    mode: Any = "mean",
    sparse: Any = False,
    per_sample_weights: Any = None,
    include_last_offset: Any = False,
    padding_idx: Any = None,
) -> Any:
    before = input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode
    after = per_sample_weights, include_last_offset, padding_idx
    if sparse is not True or max_norm is not None or mode == "max":
        return as_written(function, *before, sparse, *after)
    dense = as_written(function, *before, False, *after)
    if not _is_tracked(torch, weight):
        return dense
    return _dense_result(function, dense.shape, dense, True, *before, True, *after)
