"""What the recorder makes of tensor code: layouts, writes, aliases, changing sizes and numbers read from tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import Processes, assert_same, check, observe
from torch import Tensor, nn

Counted = Callable[[], stoker.Stats]


def captured(function: Callable[..., Any], **keywords: Any) -> Any:
    """The graph alone, on ATen."""
    return stoker.compile(function, fullgraph=True, background=False, backend="eager", **keywords)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def agree(function: Callable[..., Any], calls: list[tuple[Any, ...]], **keywords: Any) -> None:
    compiled = captured(function, **keywords)
    for args in calls:
        assert_same(observe(compiled, *args), observe(function, *args))


def test_one_graph_serves_every_batch_after_the_second(counted: Counted) -> None:
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2))
    compiled = stoker.compile(model, fullgraph=True, background=False)
    for batch in (3, 5, 8, 2, 33):
        x = leaf(batch, 4)
        got, want = compiled(x), model(x)
        sources = [x, *model.parameters()]
        assert_same(got, want)
        assert_same(torch.autograd.grad(got.square().sum(), sources), torch.autograd.grad(want.square().sum(), sources))
    assert (counted().graphs, counted().calls_compiled) == (2, 5)


def test_a_write_through_a_view_reaches_the_base_and_its_gradient() -> None:
    def patch(x: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        canvas = x * 2
        row = canvas[0]
        canvas[:, 1].add_(column)
        canvas.diagonal().mul_(3)
        canvas.view(-1).relu_()
        return canvas, row + 1

    check(patch, leaf(3, 4), leaf(3))


def test_a_write_through_a_view_of_an_input_reaches_the_callers_tensor() -> None:
    def clear(window: Tensor) -> None:
        window.T[1].zero_()

    base = torch.ones(4, 4)
    stoker.compile(clear, fullgraph=True, background=False)(base[1:3, 1:])
    assert (base == 0).nonzero().tolist() == [[1, 2], [2, 2]]


OPERATORS: dict[str, Callable[[Tensor], Any]] = {
    "pointwise": lambda x: (x + 1, x * x.mT, 2 - x, x > 0, torch.where(x > 0, x, 0), x.int() / 2, x.half() + x[0, 0]),
    "copies": lambda x: (x.clone(), x.contiguous(), x.double(), torch.zeros_like(x), x.flip(1), x.roll(1, 2)),
    "reductions": lambda x: (x.sum((1, 3)), x.bool().sum(), x.mean(-1, True), *x.max(1), x.var(0), x.topk(2).indices),
    "views": lambda x: (x[:, 1::2], x[..., None, -1], x.flatten(2), x.reshape(-1, 2), x.expand(3, -1, -1, -1, -1)),
    "windows": lambda x: (x.unfold(2, 2, 3), x.diagonal(1, 1, 3), *x.chunk(4, 2), x.view(torch.int32)),
    "joins": lambda x: (
        torch.cat([x, x.double()], 1),
        torch.stack([x, x]),
        F.pad(x, (1, -1, 2, 0)),
        x.repeat(2, 1, 1, 1),
    ),
    "indexing": lambda x: (x[:, torch.arange(2)], x[torch.arange(2), :, [1, 0]], x.gather(1, x[:, :2].long() * 0)),
    "products": lambda x: (x @ x, F.linear(x, x[0, 0]), x[0, 0] @ x[0, 0, 0], F.scaled_dot_product_attention(x, x, x)),
    "norms": lambda x: (
        x.softmax(1),
        F.layer_norm(x, (6,)),
        F.group_norm(x, 2),
        F.batch_norm(x, None, None, training=True),
    ),
    "images": lambda x: (
        F.conv2d(x, x[:, :, :3, :3], stride=2),
        F.max_pool2d(x, 4, 4, ceil_mode=True),
        F.avg_pool2d(x, 2),
    ),
    "resampling": lambda x: (F.interpolate(x, scale_factor=1.5), F.pixel_shuffle(x, 2), F.adaptive_avg_pool2d(x, 4)),
    "without_a_rule": lambda x: (torch.fft.rfft(x), torch.linalg.qr(x).R, torch.cdist(x, x)),
}

LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
    "with_gaps": lambda x: torch.cat([x, x], 2)[:, :, ::2],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_traced_code_sees_eagers_sizes_strides_and_dtypes(name: str, dynamic: bool) -> None:
    operator = OPERATORS[name]

    def describe(x: Tensor) -> list[Any]:
        # The stride of a dim of size 1 means nothing.
        return [(y.dtype, [(n, step * (n != 1)) for n, step in zip(y.shape, y.stride())]) for y in operator(x)]

    for lay_out in LAYOUTS.values():
        x = lay_out(torch.randn(2, 4, 6, 6))
        assert captured(describe, dynamic=dynamic)(x) == describe(x)


@pytest.mark.parametrize("name", OPERATORS)
def test_graphs_give_eagers_values_and_gradients(name: str) -> None:
    agree(OPERATORS[name], [(leaf(2, 4, 6, 6),)])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x[:2],
        lambda x: x @ x,
        lambda x: x.sum(2),
        lambda x: x.T.view(-1),
        lambda x: x.int().add_(0.5),
        lambda x: x.half().masked_fill(x > 0, 1e9),
        lambda x: x.expand(2, 3, 4).add_(1),
        lambda x: x[1:].add_(x[:-1]),
    ],
)
def test_bad_arguments_raise_eagers_error(mistake: Callable[[Tensor], Tensor]) -> None:
    with pytest.raises((RuntimeError, IndexError)) as eager:
        mistake(torch.ones(3, 4))
    with pytest.raises(eager.type) as compiled:
        stoker.compile(mistake, background=False, backend="eager")(torch.ones(3, 4))
    assert str(compiled.value) == str(eager.value)


def test_one_hot_checks_its_classes() -> None:
    compiled = captured(lambda classes: F.one_hot(classes, 3))
    assert compiled(torch.tensor([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        compiled(torch.tensor([3, 0]))


def test_results_share_memory_as_eagers_do() -> None:
    def views(x: Tensor) -> tuple[Tensor, ...]:
        hidden = x + 1
        return x[1:], hidden.view(-1), hidden.T

    x = torch.zeros(2, 2)
    tail, flat, turned = captured(views)(x)
    x.add_(5)
    flat[1] = -1
    assert (tail.tolist(), turned.tolist()) == ([[5, 5]], [[1, 1], [-1, 1]])


def test_a_write_shows_in_an_input_that_overlaps(counted: Counted) -> None:
    def damp(target: Tensor, other: Tensor) -> Tensor:
        before = other + 0
        target.mul_(0.5)
        return before + other.cumsum(0)

    compiled = captured(damp)
    for start in (4, 2, 0, 4):
        got, want = torch.arange(8.0), torch.arange(8.0)
        assert_same((compiled(got[:4], got[start : start + 4]), got), (damp(want[:4], want[start : start + 4]), want))
    assert counted().calls_compiled == 4


def test_batch_norm_moves_its_statistics_though_its_schema_does_not_say_so() -> None:
    check(lambda x, mean, var: F.batch_norm(x, mean, var, training=True), leaf(5, 3), torch.zeros(3), torch.ones(3))


def test_sizes_that_are_equal_by_chance_are_not_tied(counted: Counted) -> None:
    calls = [(torch.randn(m), torch.randn(n)) for m, n in ((4, 4), (4, 6), (7, 3))]
    agree(lambda a, b: (a[:, None] * b).sum(0) / len(a), calls, dynamic=True)
    assert counted().traces == 1


def test_sizes_zero_and_one_broadcast_and_squeeze() -> None:
    calls = [(leaf(m, 3), leaf(n, 3)) for m, n in ((4, 4), (1, 4), (4, 1), (1, 1), (0, 1), (5, 5))]
    agree(lambda x, y: ((x + y).squeeze(0), x.sum(0)), calls, dynamic=True)


def test_arithmetic_on_changing_ints_is_pythons() -> None:
    def numbers(x: Tensor, n: int) -> tuple[Any, ...]:
        return x + 1, n // -3, n % 5, n * n * n, n / 4, int(n * 0.5), abs(n), max(n, 2.5), n >> 1

    agree(numbers, [(torch.ones(2), n) for n in (7, 9, -7, 0, 2**40, 11)])


def test_a_loop_over_changing_numbers_cannot_grow_an_expression_without_bound() -> None:
    def churn(x: Tensor, n: int, rate: float) -> tuple[Any, ...]:
        for _ in range(60):
            n, rate = (n * n + n + 3) % 50, rate * (1 - rate) + rate / 2
        return x + n, rate

    agree(churn, [(torch.ones(2), n, 1 / n) for n in (7, 9, 11)])


def test_sizes_and_numbers_read_from_tensors_stay_in_one_graph(counted: Counted) -> None:
    def select(x: Tensor, y: Tensor, threshold: Tensor) -> tuple[Any, ...]:
        keep = x > threshold
        count = keep.sum().item()
        return x[keep] * y[keep], keep.nonzero(), x.new_ones(count), torch.tensor([count, 1]), x.max().item()

    x = torch.arange(5.0, requires_grad=True)
    agree(select, [(x, leaf(5), torch.tensor(threshold)) for threshold in (1.5, 9.0, 3.5, -1.0)])
    assert (counted().traces, counted().calls_compiled) == (1, 4)


def test_tracing_draws_no_random_numbers_and_graphs_draw_eagers() -> None:
    def noise(x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return F.dropout(x, 0.5), torch.poisson(x.abs()), torch.multinomial(weights, 2), torch.rand(3)

    check(noise, leaf(4, 5), torch.ones(6))


def test_a_generator_argument_is_the_callers() -> None:
    def draw(x: Tensor, generator: torch.Generator) -> Tensor:
        return x + torch.randn(3, generator=generator)

    compiled, x = captured(draw), torch.ones(3)
    for seed in (1, 2):
        assert_same(compiled(x, torch.Generator().manual_seed(seed)), draw(x, torch.Generator().manual_seed(seed)))


def test_foreach_and_out_arguments_write_their_targets() -> None:
    def update(weights: list[Tensor], steps: list[Tensor], scratch: Tensor) -> None:
        torch._foreach_add_(weights, torch._foreach_mul(steps, 2), alpha=-0.1)
        torch.mul(weights[0], steps[0], out=scratch)

    check(update, [torch.randn(3), torch.randn(2, 2)], [torch.randn(3), torch.randn(2, 2)], torch.zeros(3))


def test_a_custom_operator_runs_once_for_each_call_and_never_while_tracing() -> None:
    seen = []

    @torch.library.custom_op("recorder_test::doubled", mutates_args=())
    def doubled(x: Tensor) -> Tensor:
        seen.append(len(x))
        return torch.cat([x, x])

    doubled.register_fake(lambda x: x.new_empty(2 * x.shape[0]))
    compiled = captured(lambda x: torch.ops.recorder_test.doubled(x + 1) * 2, dynamic=True)
    assert [compiled(torch.zeros(size)).tolist() for size in (2, 3)] == [[2] * 4, [2] * 6]
    assert seen == [2, 3]


def test_operators_without_a_rule_import_no_other_compiler(processes: Processes) -> None:
    report = processes.run("""
        import json, sys, stoker, torch

        def rare(x):
            return torch.linalg.inv(x).sum() + torch.fft.fft(x).abs().kthvalue(2).values

        compiled = stoker.compile(rare, fullgraph=True, background=False, backend="eager", dynamic=True)
        compiled(torch.eye(3, requires_grad=True))
        loaded = [name for name in ("sympy", "torch._dynamo") if name in sys.modules]
        print(json.dumps({"loaded": loaded, "compiled": stoker.stats().calls_compiled}))
    """)
    assert (report["loaded"], report["compiled"]) == ([], 1)
