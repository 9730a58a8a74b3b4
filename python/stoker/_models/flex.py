"""`flex_attention`. On the CPU it is a loop over blocks of queries, each of which meets only the keys that it sees.

As in eager, `mask_mod` alone decides what is seen. A block mask's tables are not read, so stale ones change nothing.
"""

from __future__ import annotations

from typing import Any

from stoker._models.base import call_for_real, primitive, refuse, repeat

BLOCK_ROWS = 128
# Keys are kept or skipped in runs of this many.
RUN = 32
LOG2_E = 1.4426950408889634


@primitive
def real_result(function: Any, /, *args: Any) -> Any:
    """Calls a function between two graphs. It changes nothing of the program's, and only real calls take its result."""


@primitive
def portable(value: Any) -> Any:
    """What `stoker._replay.with_closure` rebuilds the value from, or None if a real call could not be given it yet."""


def is_on_cpu(query: Any = None, *_: Any, **__: Any) -> Any:
    return getattr(query, "is_cpu", False)


def _as_autocast(torch: Any, tensors: Any) -> Any:
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return [it if it.dtype == torch.float64 else it.to(torch.get_autocast_dtype(device)) for it in tensors]


def _dims_outermost_first(query: Any) -> Any:
    """The result is laid out as the query is."""
    return sorted(range(4), key=query.stride)[::-1]


def _for_each_score(torch: Any, function: Any, takes_score: bool) -> Any:
    """Makes a function of one batch, head, query and key into one of four vectors of them."""
    for dim in (3, 2, 1, 0):
        dims = [0 if position == dim else None for position in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * takes_score, *dims))
    return function


def flex_on_cpu(
    torch: Any, query: Any, key: Any, value: Any, score_mod: Any, mask: Any, scale: Any, options: Any, *buffers: Any
) -> Any:
    if not query.is_cpu or any(buffers):
        refuse("flex_attention's own operator is called by hand")
    if query.numel() == 0 or key.numel() == 0:
        refuse("flex_attention is called on empty tensors")
    if key.shape[0] != query.shape[0] and key.shape[0] != 1:
        refuse("the batches of flex_attention do not broadcast")
    query, key, value = _as_autocast(torch, (query, key, value))
    batches, heads, queries, keys = (torch.arange(size, device="cpu") for size in (*query.shape[:3], key.shape[2]))
    shown, changed = _for_each_score(torch, mask[-1], False), _for_each_score(torch, score_mod, True)
    precision = torch.promote_types(query.dtype, torch.float32)
    wants_totals = options["OUTPUT_LOGSUMEXP"]

    def for_each_head(tensor: Any) -> Any:
        return tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1).expand(query.shape[0], -1, -1, -1)

    def attend(rows: Any, columns: Any, query: Any, key: Any, value: Any, exists: Any = True) -> Any:
        scores = query.to(precision) @ for_each_head(key).to(precision).mT * scale
        places = batches, heads, rows, columns
        hidden = torch.full((), -torch.inf, dtype=precision, device="cpu")
        scores = torch.where(shown(*places) & exists, changed(scores, *places), hidden)
        output = torch._safe_softmax(scores, -1).to(query.dtype) @ for_each_head(value).to(query.dtype)
        return [output, scores.logsumexp(-1, keepdim=True) * LOG2_E] if wants_totals else [output]

    def attend_to_seen(rows: Any, spoilt: Any) -> Any:
        every = shown(batches, heads, rows, keys)
        # Most masks are the same for each batch or head.
        distinct = every[tuple(slice(1 if every.stride(dim) == 0 else None) for dim in (0, 1))]
        seen = torch.nn.functional.pad(distinct.any((0, 1, 2)) | spoilt, (0, -key.shape[2] % RUN))
        runs = seen.view(-1, RUN).any(1)
        # Indexing asks whether a size is 0 or 1, which must not depend on the data.
        starts = (runs | (keys[: runs.shape[0]] < 2) & (runs.sum() < 2)).nonzero() * RUN
        torch._check(starts.shape[0] > 1)
        spread = (starts + torch.arange(RUN, device="cpu")).flatten()
        columns = spread.clamp(max=key.shape[2] - 1)
        return attend(rows, columns, query[:, :, rows], key[:, :, columns], value[:, :, columns], spread == columns)

    with torch.autocast("cpu", enabled=False):
        if query.shape[2] <= BLOCK_ROWS or key.shape[2] <= BLOCK_ROWS:
            output, *totals = attend(queries, keys, query, key, value)
        else:
            # In eager a NaN or an infinity among the values spreads through a weight of zero.
            spoilt = ~value.isfinite().all((0, 1, 3))
            output, *totals = _by_blocks(torch, lambda rows: attend_to_seen(rows, spoilt), query.shape[2])
    order, absent = _dims_outermost_first(query), torch.empty(0, device="cpu")
    output = output.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    return output, totals[0][..., 0] if totals else absent, absent


def _by_blocks(torch: Any, attend: Any, length: Any) -> Any:
    """Each block is computed again in the backward, so no scores are kept."""
    pieces = real_result(list)
    kinds: list[Any] = []

    def turn(carried: Any) -> Any:
        # The last block repeats the last query, so that all blocks are one graph.
        rows = (carried[0] + torch.arange(BLOCK_ROWS, device="cpu")).clamp(max=length - 1)
        results = torch.utils.checkpoint.checkpoint(attend, rows, use_reentrant=False)
        kinds[:] = [(it.shape, it.dtype, it.requires_grad) for it in results]
        real_result(list.append, pieces, tuple(results))
        return [carried[0] + BLOCK_ROWS]

    repeat(lambda carried: carried[0] < length, turn, [torch.zeros((), dtype=torch.int64, device="cpu")])
    return [_joined(torch, pieces, position, length, *kind) for position, kind in enumerate(kinds)]


def _joined(torch: Any, pieces: Any, position: int, length: Any, shape: Any, dtype: Any, is_tracked: bool) -> Any:
    from stoker._replay import join_blocks

    sizes, like = (*shape[:2], length, shape[3]), torch.empty(0, dtype=dtype, device="cpu")
    return call_for_real(join_blocks, [(sizes, (0, 1, 2, 3))], like, is_tracked, pieces, position, length)[0]


def flex_between_graphs(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    enable_gqa: Any = False,
    return_lse: Any = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Gives None where the call must break the graph."""
    import torch

    from stoker._handover import attend_between_graphs

    if return_lse or return_aux is not None or any(getattr(it, "ndim", 0) != 4 for it in (query, key, value)):
        return None
    is_tracked = torch.is_grad_enabled() and any(it.requires_grad for it in (query, key, value))
    mask = None if block_mask is None else (type(block_mask), tuple(vars(block_mask).items()))
    rest = portable((score_mod, mask, scale, enable_gqa, tuple((kernel_options or {}).items())))
    # Only running `score_mod` would tell whether a tensor that it holds needs a gradient.
    if rest is None or is_tracked != torch.is_grad_enabled():
        return None
    query, key, value = _as_autocast(torch, (query, key, value))
    layout = (*query.shape[:3], value.shape[3]), _dims_outermost_first(query)
    return call_for_real(attend_between_graphs, [layout], query, is_tracked, query, key, value, rest)[0]
