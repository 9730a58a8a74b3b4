"""Whole training and decoding steps: a backward inside the graph, optimizers, and inputs that are written in place."""

import copy

import pytest
import stoker
import torch
from conftest import assert_same, check
from torch import nn


def traced(function, **keywords):
    return stoker.compile(function, **{"fullgraph": True, "background": False, "backend": "eager", **keywords})


def assert_like_eager(program, **keywords):
    outcomes = []
    for wrap in (lambda function: traced(function, **keywords), lambda function: function):
        torch.manual_seed(0)
        outcomes.append(program(wrap))
    assert_same(*outcomes)


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.1),
    "foreach adam": lambda weights: torch.optim.Adam(weights, 0.1, foreach=True),
    "fused adamw": lambda weights: torch.optim.AdamW(weights, 0.1, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_training_step_is_one_graph_whatever_the_rate(name, counted):
    def train(wrap):
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return loss, norm

        results = [(step(torch.randn(5, 3)), schedule.step()) for _ in range(5)]
        with pytest.raises(RuntimeError, match="a second time"):
            results[-1][0][0].backward()
        return results, model.state_dict(), optimizer.state_dict()["state"]

    assert_like_eager(train)
    assert (counted().graphs, counted().calls_compiled) == (2, 5)


def test_backward_accumulates_and_runs_hooks_that_come_later():
    def program(wrap):
        weight, seen = torch.randn(3, requires_grad=True), []
        step = wrap(lambda x: (weight * x).sin().sum().backward() or weight.grad * 1)
        results = [step(torch.randn(3)), step(torch.randn(3))]
        weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        return results, step(torch.randn(3)), seen

    assert_like_eager(program, fullgraph=False)


@pytest.mark.parametrize("graph_is_alive", [False, True])
def test_backward_runs_the_hooks_of_a_weights_accumulator(graph_is_alive):
    def program(wrap):
        weight, seen = torch.randn(3, requires_grad=True), []
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        accumulator.register_hook(lambda *_: seen.append(weight.grad.clone()))
        earlier = weight * 2 if graph_is_alive else None
        wrap(lambda x: (weight * x).cos().sum().backward())(torch.randn(3))
        return seen, earlier

    assert_like_eager(program, fullgraph=False)


@pytest.mark.parametrize("method", ["register_hook", "register_prehook"])
def test_backward_runs_an_accumulators_hook_that_comes_after_the_trace(method):
    def program(wrap):
        weight, seen = torch.randn(3, requires_grad=True), []
        step = wrap(lambda x: (weight * x).cos().sum().backward())
        step(torch.randn(3)), step(torch.randn(3))
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        getattr(accumulator, method)(lambda *_: seen.append(weight.grad.clone()))
        step(torch.randn(3))
        return seen

    assert_like_eager(program, fullgraph=False)


def test_backward_goes_on_through_an_inputs_history():
    def program(wrap):
        step = wrap(lambda x: x.sin().sum().backward())
        leaves = [torch.randn(3, requires_grad=True) for _ in range(2)]
        step(leaves[0])
        step(leaves[1] * 2)
        return [leaf.grad for leaf in leaves]

    assert_like_eager(program, fullgraph=False)


def test_derivatives_with_respect_to_a_new_leaf():
    def residual(x, weight):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((x * weight).sin().sum(), x, create_graph=True)
        return slope * torch.autograd.grad(slope.sum(), x, create_graph=True)[0]

    check(residual, torch.randn(3), torch.randn(3, requires_grad=True), backend="eager")


def test_a_parameter_made_in_the_call_is_a_leaf():
    def function(x):
        weight = nn.Parameter(x * 2)
        weight.label = "made"
        return weight, weight.square().sum()

    weight, loss = traced(function)(torch.ones(3))
    loss.backward()
    assert (type(weight), weight.label, weight.grad.tolist()) == (nn.Parameter, "made", [4.0] * 3)


def test_copies_share_memory_as_eagers_do():
    def function(x):
        deep, shallow = copy.deepcopy([x, x]), copy.copy(x)
        deep[0].add_(1)
        return deep, shallow.mul_(2)

    check(function, torch.randn(3), backend="eager")


def schedules(function, *args):
    return "".join(stoker.explain(function)(*args).schedules)


def test_adamw_updates_a_weight_in_place_with_one_kernel():
    def program(wrap):
        weight = nn.Parameter(torch.randn(67, 301))
        optimizer, weight.grad = torch.optim.AdamW([weight], 0.1), torch.randn(67, 301)
        optimizer.step()
        wrap(optimizer.step)()
        return weight, optimizer.state[weight]

    def explained(step):
        def run():
            before, after = schedules(step).split("commit")
            assert ("addcdiv" not in before, after.count("addcdiv"), "sqrt" not in before) == (True, 1, True)

        return run

    outcomes = [(torch.manual_seed(0), program(wrap))[1] for wrap in (explained, lambda step: step)]
    assert_same(*outcomes)


def test_inputs_that_are_computed_from_each_other():
    def function(a, b, c):
        total = a * 2 + b
        b.copy_(a.sin() + b)
        a.copy_(total)
        c.mul_(a).add_(c.flip(0) * b)

    check(function, *torch.randn(3, 37, 301).clone().unbind(0))


WRITES = {
    "index_copy": lambda cache, at, row: cache.index_copy_(0, at, row),
    "index_put": lambda cache, at, row: cache.__setitem__(at, row),
    "slice": lambda cache, _, row: cache[5:6].copy_(row),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_cache_is_written_in_place_and_as_far_as_eager_gets(name):
    table = torch.randn(4, 64)

    def decode(cache, at, before, after):
        WRITES[name](cache, at, nn.functional.embedding(before, table))
        return cache.sum(0) + nn.functional.embedding(after, table)

    def program(wrap):
        step, cache, seen = wrap(decode), torch.zeros(256, 64), []
        for call in ([1, 0, 1], [2, 9, 1], [3, 2, 9]):
            try:
                seen.append(step(cache, *[torch.tensor([number]) for number in call]))
            except IndexError:
                seen.append("raised")
            seen.append(cache.clone())
        return seen

    assert_like_eager(program, backend=None)
    assert "commit" not in schedules(decode, torch.zeros(256, 64), *[torch.tensor([1]) for _ in range(3)])


def test_an_update_by_assigning_data():
    def program(wrap):
        weight = nn.Parameter(torch.randn(3))

        @wrap
        def step(x):
            old = weight.data
            weight.data = old - x
            weight.data.mul_(2)
            return (weight * x).sum(), old

        return step(torch.randn(3)), step(torch.randn(3)), weight

    assert_like_eager(program)


def test_one_hot_takes_its_width_from_the_data(counted):
    compiled = traced(nn.functional.one_hot)
    for classes in map(torch.tensor, ([0, 2], [5, 1])):
        assert_same(compiled(classes), nn.functional.one_hot(classes))
    with pytest.raises(RuntimeError, match="non-negative"):
        compiled(torch.tensor([-1, 1]))
    assert counted().traces == 1
