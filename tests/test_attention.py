"""Attention in each of its spellings runs as one step each way, and gives eager's results and gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import assert_same, check, observe
from torch import Tensor
from torch.utils.checkpoint import checkpoint

sdpa = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


def operands(queries: int = 19, keys: int = 37) -> list[Tensor]:
    """Query, key and value with heads inside positions, as a projection leaves them, and a mask."""
    made = [torch.randn(2, length, 4, 12).transpose(1, 2).requires_grad_() for length in (queries, keys, keys)]
    return [*made, (torch.rand(2, 1, queries, keys) > 0.3).index_fill(3, torch.tensor([0]), True)]


def schedule(function: Callable[..., Any], *args: Any, dynamic: bool = False) -> str:
    return "\n".join(stoker.explain(stoker.compile(function, dynamic=dynamic))(*args).schedules)


def check_fused(function: Callable[..., Any], *args: Any, dynamic: bool = False) -> str:
    check(function, *args, dynamic=dynamic, tolerance=2e-5)
    text = schedule(function, *args, dynamic=dynamic)
    assert "attention(" in text and " @ " not in text and "flash" not in text, text
    return text


def in_place(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    scores = q @ k.mT
    scores /= torch.sqrt(torch.tensor(12.0))
    scores += mask.float()
    scores.masked_fill_(~mask, -1e9)
    return F.dropout(scores.softmax(-1), 0.2) @ v


def two_masks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    scores = q @ k.mT / torch.full([], 3.0)
    causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    scores = torch.where(causal, scores, torch.full([], LOWEST)) + mask[:, :, :1] * 2.0
    return (scores.masked_fill(~mask, -1e4) * 0.5).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def merged_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
    scores = torch.baddbmm(mask[0].float(), q, k.mT, alpha=0.3).unflatten(0, (2, 4)).masked_fill(~mask, -math.inf)
    return torch.bmm(scores.flatten(0, 1).softmax(-1), v)


def repeated_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    k, v = (tensor[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for tensor in (k, v))
    return (q @ k.mT + torch.where(mask, 0.0, LOWEST)).softmax(-1) @ v


def keys_first(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    scores = torch.einsum("bhjd,bhid->bijh", k, q).masked_fill(~mask.permute(0, 2, 3, 1), -1e9)
    return torch.einsum("bhjd,bijh->bihd", v, F.dropout(scores.softmax(2), 0.1))


SPELLINGS: dict[str, Callable[..., Tensor]] = {
    "flash": lambda q, k, v, mask: sdpa(q, k, v),
    "flash masked": lambda q, k, v, mask: sdpa(q, k, v, mask, scale=0.2),
    "flash grouped": lambda q, k, v, mask: sdpa(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
    "math": lambda q, k, v, mask: sdpa(q, k, v, dropout_p=0.2, is_causal=True),
    "math grouped": lambda q, k, v, mask: sdpa(q, k[:, :2], v[:, :2, :, :5], mask, enable_gqa=True),
    "scaled query": lambda q, k, v, mask: ((0.3 * q) @ k.mT).softmax(-1) @ v,
    "einsum": lambda q, k, v, mask: (torch.einsum("bhid,bhjd->bhij", q, k) * q.shape[-1] ** -0.5).softmax(-1) @ v,
    "one head": lambda q, k, v, mask: (q[0, 0] @ k[0, 0].T - 1e9 * ~mask[0, 0]).softmax(1) @ v[0, 0],
    "fixed weights": lambda q, k, v, mask: (q @ k.mT).softmax(-1).detach() @ v,
    "fixed values": lambda q, k, v, mask: (q @ k.detach().mT).softmax(-1) @ v.detach(),
    "checkpoint": lambda *args: checkpoint(in_place, *args, use_reentrant=False).sin(),
    **{spelling.__name__: spelling for spelling in (in_place, two_masks, merged_heads, repeated_heads, keys_first)},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name: str) -> None:
    assert "attention_backward(" in check_fused(SPELLINGS[name], *operands())


@pytest.mark.parametrize("name", ["flash masked", "math", "einsum", "repeated_heads"])
def test_one_plan_serves_all_lengths(name: str, counted: Callable[[], stoker.Stats]) -> None:
    compiled = stoker.compile(SPELLINGS[name], dynamic=True, fullgraph=True, background=False)
    for lengths in [(19, 37), (130, 70), (3, 9)]:
        args = operands(*lengths)
        assert_same(observe(compiled, *args), observe(SPELLINGS[name], *args), 2e-5)
    assert (counted().calls_compiled, counted().recompiles) == (3, 0)
    assert "attention_backward(" in schedule(SPELLINGS[name], *operands(), dynamic=True)


@pytest.mark.parametrize("name", ["flash masked", "repeated_heads", "einsum"])
def test_one_query(name: str) -> None:
    with torch.no_grad():
        check_fused(SPELLINGS[name], *operands(1, 70))


@pytest.mark.parametrize("name", ["flash", "einsum"])
def test_heads_are_read_and_written_where_they_lie(name: str) -> None:
    def layer(x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (4, 8)).transpose(1, 2) for part in x.chunk(3, -1))
        return SPELLINGS[name](q, k, v, None).transpose(1, 2).flatten(2)

    assert "kernel" not in check_fused(layer, torch.randn(2, 20, 96))


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_rows_that_are_masked_whole(fill: float) -> None:
    def all_ways(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *others: Tensor) -> list[Tensor]:
        bias = torch.where(mask, 0.0, fill)
        filled = (others[0] @ others[1].mT).masked_fill(~mask, fill).softmax(-1) @ others[2]
        added = (others[3] @ others[4].mT + bias).softmax(-1) @ others[5]
        return [sdpa(q, k, v, bias), sdpa(q, k, v[..., :5], bias), filled, added]

    args = operands()
    args[3][0, 0, 5] = False
    check_fused(all_ways, *args, *operands()[:3], *operands()[:3])


@pytest.mark.parametrize("name", ["flash masked", "math", "merged_heads"])
def test_nan_behind_a_mask_spreads_as_in_eager(name: str) -> None:
    for poisoned in range(3):
        args = operands()
        args[3][..., 20:] = False
        args[poisoned].data[0, 1, -1, 3] = math.nan
        check(SPELLINGS[name], *args, dynamic=False)


def returned(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.mean(1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return 2 * gradient


@pytest.mark.parametrize(
    "function",
    [
        returned,
        lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v,
        lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, bias: (q @ k.mT).softmax(1) @ v,
        lambda q, k, v, bias: Doubled.apply((q @ k.mT).softmax(-1)) @ v,
    ],
    ids=["weights used elsewhere", "learned bias", "softmax over queries", "softmax over heads", "another backward"],
)
def test_what_is_not_plain_attention_is_left_alone(function: Callable[..., Any]) -> None:
    args = [*operands(19, 19)[:3], torch.randn(4, 19, 19, requires_grad=True)]
    check(function, *args, dynamic=False)
    assert "attention" not in schedule(function, *args)


def test_what_eager_does_not_save_may_change_before_the_backward() -> None:
    def run(function: Callable[..., Tensor]) -> Any:
        torch.manual_seed(0)
        (q, k, v, _), bias = operands(), torch.randn(19, 37)
        inputs = [q * 1, k * 1, v * 1, bias]
        output = function(*inputs)
        for tensor in [*inputs, output]:
            tensor.mul_(2)
        return torch.autograd.grad(output.square().sum(), [q, k, v])

    def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return (q * 0.3 @ k.mT + bias).softmax(-1) @ v

    assert_same(run(stoker.compile(biased, fullgraph=True, background=False)), run(biased))


def test_a_backward_for_some_of_the_results() -> None:
    def both(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> list[Tensor]:
        return [keys_first(q, k, v, mask) + SPELLINGS["flash grouped"](q, k, v, mask).transpose(1, 2), q.sin()]

    compiled, args = stoker.compile(both, fullgraph=True, background=False), operands()
    assert_same(observe(lambda *args: compiled(*args)[0], *args), observe(lambda *args: both(*args)[0], *args))
