"""With `STAND_IN_HOLLOW` set, nothing large is computed and no memory is touched, so that a step of any size runs.

Its values mean nothing. Its launches are real, and so are the counts of torch's allocator.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

IS_ON = "STAND_IN_HOLLOW" in os.environ
LARGEST_COMPUTED = 1 << 17


def on_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_cuda:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return None if isinstance(value, torch.Generator) else value


def is_small(leaves: list[Any]) -> bool:
    return all(leaf.numel() <= LARGEST_COMPUTED for leaf in leaves if isinstance(leaf, Tensor))


def run(operator: Any, leaves: list[Any], tree: Any, device: torch.device) -> Any:
    """Results of the right types, or `NotImplemented` for a call that is small enough to be computed."""
    schema = operator._schema
    if schema.is_mutable and all(result.alias_info for result in schema.returns) and schema.name.endswith("_"):
        # An index that a kernel should have made could be anything.
        has_index = any(isinstance(leaf, Tensor) and leaf.dtype == torch.int64 for leaf in leaves[1:])
        return NotImplemented if is_small(leaves) and not has_index else leaves[0] if schema.returns else None
    given = [on_meta(leaf) for leaf in leaves]
    args, kwargs = pytree.tree_unflatten(given, tree)
    try:
        results, shape = pytree.tree_flatten(operator(*args, **kwargs))
    except (NotImplementedError, RuntimeError):
        return NotImplemented
    if is_small(leaves + results):
        return NotImplemented

    def on_gpu(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        for leaf, alias in zip(leaves, given, strict=True):
            if alias is result:
                return leaf if leaf.shape == result.shape else leaf.resize_(result.shape)
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)

    return pytree.tree_unflatten([on_gpu(result) for result in results], shape)
