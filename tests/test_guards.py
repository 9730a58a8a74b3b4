"""A plan is used only while all that its trace read is still so, and it keeps nothing of the user's alive."""

from __future__ import annotations

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import stoker
import torch
from conftest import assert_same
from torch import nn

Counted = Callable[[], stoker.Stats]

# Enough calls for the guards to settle on comparing version numbers.
WARM_CALLS = 5


def compiled(function: Callable[..., Any]) -> Any:
    return stoker.compile(function, backend="eager", background=False)


def build() -> Any:
    shift = 1.0

    def activation(x: torch.Tensor, slope: float = 2.0, *, floor: float = -9.0) -> torch.Tensor:
        return (x * slope + shift).clamp(min=floor)

    class Model(nn.Module):
        gain = 2

        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
            self.steps = OrderedDict(double=lambda x: x * 2, bump=lambda x: x + 1)
            self.weights = [1, 2]
            self.activation = activation

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for step in self.steps.values():
                x = step(x)
            return self.activation(self.layers(x)) * self.gain * sum(self.weights)

    return Model()


CHANGES: dict[str, Callable[[Any], object]] = {
    "class attribute": lambda model: setattr(type(model), "gain", 3),
    "shadowing attribute": lambda model: setattr(model, "gain", 3),
    "list item": lambda model: model.weights.__setitem__(0, 7),
    "list length": lambda model: model.weights.append(4),
    "order of a dict": lambda model: model.steps.move_to_end("double"),
    "cell": lambda model: setattr(model.activation.__closure__[0], "cell_contents", 5.0),
    "defaults": lambda model: setattr(model.activation, "__defaults__", (3.0,)),
    "keyword defaults": lambda model: model.activation.__kwdefaults__.update(floor=9.0),
    "code": lambda model: setattr(model.steps["bump"], "__code__", (lambda x: x - 1).__code__),
    "class of a layer": lambda model: setattr(model.layers[1], "__class__", nn.Sigmoid),
    "layer": lambda model: model.layers.__setitem__(0, nn.Linear(3, 3)),
    "hook": lambda model: model.layers[0].register_forward_hook(lambda module, args, y: -y),
    "bias": lambda model: setattr(model.layers[0], "bias", None),
    "data of another shape": lambda model: [setattr(p, "data", p.data[:2]) for p in model.parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(change: str, counted: Counted) -> None:
    model, x = build(), torch.randn(2, 3) / 4
    fast = compiled(model)
    before = [fast(x) for _ in range(WARM_CALLS)][-1]
    assert counted().graphs == 1

    CHANGES[change](model)
    assert not torch.equal(model(x), before)
    assert_same(fast(x), model(x))
    assert (counted().calls_compiled, counted().failures) == (WARM_CALLS + 1, 0)


def test_what_the_trace_did_not_read_costs_no_recompile(counted: Counted) -> None:
    model, x = build(), torch.randn(2, 3)
    fast = compiled(model)
    for step in range(WARM_CALLS):
        model.step, model.weights = step, [1, 2]
        model.layers[0] = nn.Linear(3, 3)
        assert_same(fast(x.clone()), model(x))
    assert counted().graphs == 1


def test_arguments_that_come_to_alias_get_eagers_result() -> None:
    def bump(first: list[int], second: list[int], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        first.append(1)
        x.add_(1)
        return y * len(second)

    fast = compiled(bump)
    for _ in range(WARM_CALLS):
        assert fast([], [], torch.zeros(2), torch.zeros(2)).tolist() == [0, 0]
    shared: list[int] = []
    assert fast(shared, shared, torch.zeros(2), torch.ones(2)).tolist() == [1, 1]
    memory = torch.zeros(3)
    assert fast([], [], memory[:2], memory[1:]).tolist() == [0, 0]
    shared, memory = [], torch.zeros(3)
    assert fast(shared, shared, memory[:2], memory[1:]).tolist() == [1, 0]


def test_a_dropped_model_is_freed_while_its_plan_lives() -> None:
    fast, model = compiled(lambda model, x: model(x)), build()
    for _ in range(WARM_CALLS):
        fast(model, torch.ones(3))
    stoker.wait()
    references = [weakref.ref(part) for part in (model, type(model), model.layers[0].weight, model.activation)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_threads_with_models_of_their_own_share_a_plan(counted: Counted) -> None:
    fast, x = compiled(lambda model, x: model(x)), torch.randn(3)
    models = [nn.Linear(3, 3) for _ in range(4)]
    fast(models[0], x)
    with ThreadPoolExecutor(len(models)) as pool:
        results = list(pool.map(lambda model: [fast(model, x) for _ in range(50)], models))
    assert_same(results, [[model(x)] * 50 for model in models])
    assert counted().graphs == 1
