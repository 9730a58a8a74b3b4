"""A linear layer into cross entropy runs in chunks of rows, unless the user can reach the logits."""

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import assert_same, check

ROWS, CLASSES, WIDTH = 1100, 32003, 16


def operands(dtype=torch.float32, rows=ROWS):
    sizes = (rows, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    targets = torch.randint(CLASSES, (rows,)).masked_fill(torch.rand(rows) < 0.2, -100)
    return *(torch.randn(size, dtype=dtype, requires_grad=True) for size in sizes), targets


def is_chunked(function, *args):
    return f"[{ROWS}, {CLASSES}]" not in "".join(stoker.explain(function)(*args).schedules)


def plain(x, weight, bias, targets):
    return F.cross_entropy(F.linear(x, weight, bias), targets)


def capped_sum(x, weight, bias, targets):
    logits = (x.view(2, -1, WIDTH) @ weight.T / 5).tanh() * 5
    return F.cross_entropy(logits.flatten(0, 1), targets, reduction="sum") * bias[0] / 100


def with_own_backward(x, weight, bias, targets):
    return torch.autograd.grad(3 * plain(x, weight, bias, targets), (x, weight, bias))


def with_clipped_slopes(x, weight, bias, targets):
    logits = F.linear(x, weight, bias)
    logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return torch.autograd.grad(F.cross_entropy(logits, targets), x)


def with_accuracy(x, weight, bias, targets):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits, targets), logits.argmax(1)


@pytest.mark.parametrize("function", [plain, capped_sum, with_own_backward])
def test_the_logits_never_exist_whole(function):
    check(function, *operands())
    assert is_chunked(function, *operands())


@pytest.mark.parametrize("function", [with_clipped_slopes, with_accuracy])
def test_logits_that_anything_else_reads_stay_whole(function):
    check(function, *operands(), fullgraph=False)


def test_gradients_are_zeros_when_every_target_is_ignored():
    check(plain, *operands()[:3], torch.full((ROWS,), -100))


def test_a_target_out_of_range_raises_as_in_eager():
    with pytest.raises(IndexError):
        stoker.compile(plain, background=False)(*operands()[:3], torch.full((ROWS,), CLASSES))


def test_the_number_of_rows_may_change(counted):
    compiled = stoker.compile(plain, background=False)
    for rows in ROWS, 1203, 777, 3:
        *floats, targets = operands(rows=rows)
        got, want = (torch.autograd.grad(call(*floats, targets), floats) for call in (compiled, plain))
        assert_same(got, want)
    assert (counted().graphs, counted().calls_compiled) == (2, 4)


def test_second_derivatives_get_the_logits_back():
    args = operands()

    def penalty(call):
        [slope] = torch.autograd.grad(call(*args), args[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum() * 1e3, args[:3])

    assert_same(penalty(stoker.compile(plain, background=False)), penalty(plain))


def test_bfloat16_is_no_less_accurate_than_eager():
    def function(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias).float(), targets)

    *floats, targets = operands(torch.bfloat16)
    exact = [tensor.detach().double().requires_grad_() for tensor in floats]
    want = torch.autograd.grad(plain(*exact, targets), exact)
    calls = stoker.compile(function, background=False), function
    ours, eagers = (torch.autograd.grad(call(*floats, targets), floats) for call in calls)
    for got, eager, reference in zip(ours, eagers, want, strict=True):
        assert (got - reference).norm() <= 1.05 * (eager - reference).norm()
