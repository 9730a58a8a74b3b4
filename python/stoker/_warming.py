"""The calls that `stoker.warm` adds for sizes of 1, which broadcast and so are never symbolic."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree

# With the call itself, three sizes in every combination just fit the default `recompile_limit`.
MOST_CALLS = 7


def calls_with_ones(call: Any, open_sizes: list[tuple[torch.Tensor, int, int]]) -> Iterator[Any]:
    """`open_sizes` has tensors, each with a dim and its symbol."""
    given = {id(leaf) for leaf in _pytree.tree_leaves(call)}
    dims = sorted((found for found in open_sizes if id(found[0]) in given), key=lambda found: found[1])
    symbols = list(dict.fromkeys(symbol for _, _, symbol in dims))
    choices = itertools.chain(*(itertools.combinations(symbols, count + 1) for count in range(len(symbols))))
    for chosen in itertools.islice(choices, MOST_CALLS):
        smaller: dict[int, torch.Tensor] = {}
        for tensor, dim, symbol in dims:
            if symbol in chosen:
                smaller[id(tensor)] = _narrowed(smaller.get(id(tensor), tensor), dim)
        yield _pytree.tree_map(lambda leaf, smaller=smaller: smaller.get(id(leaf), leaf), call)


def _narrowed(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    piece = tensor.detach().narrow(dim, 0, 1)
    layout = torch.contiguous_format if tensor.is_contiguous() else torch.preserve_format
    return piece.clone(memory_format=layout).requires_grad_(tensor.requires_grad)
