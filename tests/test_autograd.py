"""The autograd node of a plan, against what eager's own nodes do."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import assert_same
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def compiled(function: Callable[..., Any]) -> Any:
    return stoker.compile(function, fullgraph=True, background=False)


def leaf(*sizes: int) -> Tensor:
    return torch.randn(sizes, requires_grad=True)


def agrees(function: Callable[..., Any], use: Callable[[Any], Any]) -> None:
    """`use` sees the same from the function as from its plan."""
    torch.manual_seed(0)
    want = use(function)
    torch.manual_seed(0)
    before = stoker.stats()
    assert_same(use(compiled(function)), want)
    change = stoker.stats() - before
    assert change.calls_compiled > 0 and (change.calls_eager, change.failures) == (0, 0)


def test_tangents_of_any_layout() -> None:
    def use(function: Any) -> Any:
        x = leaf(4, 6)
        conjugate_part = torch.randn(4, 6, dtype=torch.complex64).conj().imag
        seeds = [torch.ones(()).expand(4, 6), torch.randn(6, 4).T, torch.randn(9, 12)[1:5, ::2], conjugate_part]
        return [torch.autograd.grad(function(x), x, seed) for seed in seeds]

    agrees(lambda x: x.sin() * x, use)


def test_an_absent_gradient_is_not_zero() -> None:
    def use(function: Any) -> Any:
        x, other = torch.tensor([0.0, 4.0], requires_grad=True), leaf(2)
        patterns = [(1,), (0,), (1, 2), (2,), (0, 1, 2), (1,)]
        losses = [sum(y.sum() for at, y in enumerate(function(x, other)) if at in used) for used in patterns]
        return [torch.autograd.grad(loss, (x, other), allow_unused=True) for loss in losses]

    agrees(lambda x, other: (x.sqrt(), x.cos(), other.exp()), use)


def test_gradients_that_are_asked_for_change_between_steps() -> None:
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))

    def use(function: Any) -> Any:
        x = leaf(200, 256)
        choices = [[x], [model[2].bias], [x, model[0].weight], [x]]
        return [torch.autograd.grad(function(x).square().mean(0).sum(), chosen) for chosen in choices]

    agrees(model, use)


def test_separate_losses_go_backward_one_after_the_other() -> None:
    def use(function: Any) -> Any:
        x, y = leaf(5), leaf(5)
        for loss in function(x, y):
            loss.backward()
        return x.grad, y.grad

    agrees(lambda x, y: (x.exp().sin().sum(), (x * y).tanh().sum()), use)


def test_a_retained_graph_runs_again_and_a_freed_one_raises() -> None:
    x = leaf(40, 300)
    loss = compiled(lambda x: x.softmax(1).square().sum())(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=retain) for retain in (True, False))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("overwritten", ["input", "result"])
def test_saved_tensors_keep_their_version_checks(overwritten: str) -> None:
    weight, x = leaf(3, 3), torch.randn(3, 3)
    result = compiled(lambda weight, x: torch.linalg.inv(weight @ x))(weight, x)
    (x if overwritten == "input" else result).detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_unpack_hooks_may_change_the_layout() -> None:
    def use(function: Any) -> Any:
        a, b = leaf(3, 4), leaf(3, 4)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().t().round().contiguous(), torch.t):
            loss = function(a, b)
        return torch.autograd.grad(loss, (a, b))

    agrees(lambda a, b: (a * b).sum(), use)


def test_gradients_share_no_memory() -> None:
    parameters = [leaf(2, 3), leaf(2, 3), leaf(6)]
    seed = torch.ones(2, 3)
    compiled(lambda a, b, c: a + b * 1 + c.view(2, 3).clone())(*parameters).backward(seed)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    assert len({tensor.untyped_storage().data_ptr() for tensor in [seed, *gradients]}) == 4


def test_autograd_keeps_a_gradient_without_copying_it() -> None:
    layer, addresses = nn.Linear(8, 5), []
    layer.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    compiled(layer)(torch.randn(3, 8)).sum().backward()
    assert layer.weight.grad is not None and addresses == [layer.weight.grad.data_ptr()]


def second_derivative(function: Any) -> Any:
    source, weight = leaf(6, 4), leaf(4, 4)
    x = source * 2
    [slope] = torch.autograd.grad(function(x, weight).square().sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), (source, weight)), torch.rand(1)


def with_writes(x: Tensor, weight: Tensor) -> Tensor:
    hidden = x @ weight
    hidden[:, 0] = x[:, 1].sin()
    hidden[0].zero_()
    with torch.no_grad():
        scale = hidden.abs().max()
    return hidden / scale


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: F.layer_norm(x @ weight, (4,)).tanh(),
        lambda x, weight: (F.dropout(x + 1, 0.3) @ weight).softmax(1),
        lambda x, weight: (x * x.detach()).sin() @ weight,
        with_writes,
    ],
    ids=["norm", "dropout", "detach", "no_grad"],
)
def test_second_derivatives(function: Callable[..., Tensor]) -> None:
    agrees(function, second_derivative)


def test_second_derivative_inside_a_checkpoint() -> None:
    def use(function: Any) -> Any:
        return second_derivative(lambda *args: checkpoint(function, *args, use_reentrant=False))

    agrees(lambda x, weight: ((x + 1) @ weight).tanh(), use)


def test_a_second_derivative_that_cannot_be_right_raises() -> None:
    x, shift = leaf(3), torch.randn(3)
    loss = compiled(lambda x, shift: (x + shift).exp().sum())(x, shift)
    shift.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_an_lstm_keeps_the_workspace_of_its_backward() -> None:
    lstm = nn.LSTM(3, 5)

    def use(function: Any) -> Any:
        return torch.autograd.grad(function(torch.randn(4, 2, 3))[0].square().sum(), list(lstm.parameters()))

    agrees(lstm, use)


def test_batched_gradients() -> None:
    def use(function: Any) -> Any:
        x = leaf(4)
        return torch.autograd.grad(function(x), x, torch.eye(4), is_grads_batched=True)

    agrees(lambda x: x.softmax(0) * x, use)


def test_a_write_to_an_input_joins_its_history() -> None:
    def use(function: Any) -> Any:
        x = leaf(2, 3)
        hidden = x * 2
        (function(hidden).sum() + hidden.square().sum()).backward()
        return hidden, x.grad

    agrees(lambda hidden: hidden[0].mul_(3) + 1, use)


@pytest.mark.parametrize("backward", [False, True])
def test_the_node_keeps_no_input_alive(backward: bool) -> None:
    function, x = compiled(lambda x: (x + 1).exp()), leaf(3)
    hidden = x * 2
    storage = weakref.ref(hidden.untyped_storage())
    result = function(hidden)
    if backward:
        result.sum().backward()
    else:
        hidden += result
        del result
    del hidden
    gc.collect()
    assert storage() is None


def hidden_state_and_loss(x, watch=lambda hidden: None):
    hidden = x.sin()
    watch(hidden)
    return hidden, (hidden * 3).sum()


@pytest.mark.parametrize("watch", [Tensor.retain_grad, lambda hidden: hidden.register_hook(lambda gradient: None)])
def test_watching_a_result_that_feeds_another_from_outside_warns(watch, recwarn):
    compiled, x = stoker.compile(hidden_state_and_loss, background=False), torch.ones(2, requires_grad=True)
    hidden, loss = compiled(x)
    watch(hidden)
    hidden.sum().backward(retain_graph=True)
    assert not recwarn
    with pytest.warns(stoker.StokerWarning, match="inside the compiled code"):
        loss.backward()


def test_watching_it_from_inside_sees_all_of_its_gradient(recwarn):
    compiled = stoker.compile(hidden_state_and_loss, background=False)
    hidden, loss = compiled(torch.ones(2, requires_grad=True), lambda hidden: hidden.retain_grad())
    loss.backward()
    assert_same(hidden.grad, torch.full((2,), 3.0))
    assert not recwarn
