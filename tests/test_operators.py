"""Operators whose meaning rests on more than their operands' values and sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
from conftest import assert_same, check
from torch import Tensor

Function = Callable[..., Any]
Counted = Callable[[], stoker.Stats]


def whole(function: Function, **keywords: Any) -> Any:
    return stoker.compile(function, fullgraph=True, background=False, **keywords)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2, 2), (1, 3), 4),
        lambda x: torch.as_strided_copy(x, (2, 2), (1, 3), storage_offset=4) + 1,
        lambda x: torch.as_strided_copy((x * 2)[3:], (2, 2), (1, 3), 1),
        lambda x: torch.as_strided_scatter((x * 2)[1:], x[:2] * 3, (2,), (3,), 5),
    ],
)
def test_an_explicit_offset_counts_from_the_start_of_the_storage(function: Function, counted: Counted) -> None:
    base, compiled = torch.randn(20), whole(function)
    for start in (0, 2, 0):
        assert_same(compiled(base[start : start + 12]), function(base[start : start + 12]))
    assert counted().calls_compiled == 3
    check(function, torch.randn(12, requires_grad=True))


@pytest.mark.parametrize("shape", [(5,), (1, 5), (3, 5)], ids=str)
def test_covariance(shape: tuple[int, ...]) -> None:
    def statistics(x: Tensor, counts: Tensor, weights: Tensor) -> list[Tensor]:
        weighted = [
            x.cov(fweights=counts),
            x.cov(aweights=weights),
            x.cov(correction=2, fweights=counts, aweights=weights),
        ]
        return [torch.cov(x), x.cov(correction=0), torch.corrcoef(x), (x * 9).long().cov(), *weighted]

    check(statistics, torch.randn(shape, requires_grad=True), torch.randint(1, 4, (5,)), torch.rand(5) + 0.5)


def test_a_negative_weight_raises_as_in_eager() -> None:
    with pytest.raises(RuntimeError, match="aweights cannot be negative"):
        whole(lambda x, weights: x.cov(aweights=weights))(torch.randn(2, 3), torch.tensor([1.0, -1.0, 2.0]))


def test_one_graph_splits_at_any_indices(counted: Counted) -> None:
    def pieces(x: Tensor, indices: Tensor) -> list[Tensor]:
        return [piece * 2 for piece in x.tensor_split(indices, dim=1)]

    x, compiled = torch.randn(2, 7), whole(pieces)
    for indices in torch.tensor([[2, 5], [0, 9], [4, 1]]):
        assert_same(compiled(x, indices), pieces(x, indices))
    assert (counted().graphs, counted().calls_compiled) == (1, 3)


def test_gradients_flow_between_real_and_complex_views_of_an_input() -> None:
    check(torch.view_as_complex, torch.randn(3, 2, requires_grad=True))
    check(lambda z: (torch.view_as_real(z), z.imag), torch.randn(3, dtype=torch.complex64, requires_grad=True))
    check(lambda x: (y := x * 2, torch.view_as_complex(y[1:])), torch.randn(3, 2, requires_grad=True))


def test_ldexp_has_eagers_strides() -> None:
    base, exponent = torch.randn(3, 1), torch.ones(4, 3).T
    assert whole(lambda a, b: torch.ldexp(a, b))(base, exponent).stride() == torch.ldexp(base, exponent).stride()


@pytest.mark.parametrize("flat", [torch.round, torch.sgn, lambda x: x**0, lambda x: x.div(2, rounding_mode="floor")])
def test_a_gradient_of_zeros_comes_only_from_a_result_that_is_used(flat: Function) -> None:
    x, y = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    zeros, doubled = whole(lambda x, y: (flat(x), y * 2))(x, y)
    assert torch.autograd.grad(doubled.sum(), [x, y], allow_unused=True, retain_graph=True)[0] is None
    assert torch.autograd.grad(zeros.sum(), x)[0].tolist() == [0.0] * 4


def test_a_result_whose_formula_gives_no_gradient_still_requires_one() -> None:
    x, y = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    check(lambda x: x.norm(0), x)
    check(lambda x, y: x.norm(0) * y, x, y)
    total = whole(lambda x, y: (x.norm(0) * y * y).sum())(x, y)
    unused, slope = torch.autograd.grad(total, [x, y], allow_unused=True, create_graph=True)
    assert unused is None
    assert_same(slope, 8 * y)


@pytest.mark.parametrize(
    "fill", [torch.full_like, lambda x, value: x.masked_fill(x > 0, value), lambda x, value: x.clone().fill_(value)]
)
def test_a_changing_float_that_overflows_raises_as_in_eager(fill: Function, counted: Counted) -> None:
    x, compiled = torch.ones(3).half(), stoker.compile(lambda x, value: fill(x, value), background=False)
    for value in (1.5, 2.5, -3.5, float("-inf")):
        assert_same(compiled(x, value), fill(x, value))
    assert counted().traces <= 2
    assert counted().calls_compiled == 4
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, -1e9)
