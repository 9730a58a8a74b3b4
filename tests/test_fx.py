"""A callable `backend`, and `stoker.export`."""

import collections
import gc
import pickle
import weakref

import pytest
import stoker
import torch
import torch._dynamo
from conftest import assert_same, check, observe
from torch import nn
from torch.utils import _pytree as pytree


def as_it_is(module, example_inputs):
    return module.forward


def writes(x, y):
    z = x * 2
    z[1:, ::2] += y[1:, ::2].sin()
    y.mul_(3)
    return z, z.t()[0], y[1]


def writes_with_history(x, y):
    hidden = x + 0
    torch._dynamo.graph_break()
    return hidden.sin_() * y


def without_grad(x, y):
    with torch.no_grad():
        scale = x.abs().amax()
    return x * scale + x.detach() * y, scale


def writes_without_grad(x, y):
    z = x * y
    with torch.no_grad():
        z[1:].clamp_(min=0)
    return z.sin(), torch.cosine_similarity(x, y)


def depends_on_data(x, y):
    chosen = x[y > 0]
    return chosen * y.sum().item(), chosen.shape[0] + 1


def many_results(x, y):
    values, indices = x.sort(dim=1)
    return values, indices, *x.split(2), *torch.var_mean(x), torch._foreach_add([y, y + 1], 2.0)


PROGRAMS = [
    writes,
    writes_with_history,
    without_grad,
    writes_without_grad,
    depends_on_data,
    many_results,
    lambda x, y: torch.dropout(x, 0.5, True) + torch.rand_like(y),
    lambda x, y: x * torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.arange(6),
    lambda x, y: (torch.view_as_real(torch.complex(x, y).exp())[..., 1], y.view(torch.int32)[1], x.diagonal(1) + 1),
    lambda x, y: (x.clone(), y, x.expand(2, 4, 6), torch.empty_like(y).copy_(x)),
    lambda x, y: torch.autocast("cpu", torch.bfloat16)(torch.mm)(x, y.t()),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_graph_gives_eagers_results_writes_and_gradients(program, counted):
    check(program, torch.randn(4, 6, requires_grad=True), torch.randn(4, 6), backend=as_it_is, fullgraph=False)
    assert counted().kernels == 0


def test_buffers_are_updated():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)), torch.randn(4, 2, 5)
    twin = pickle.loads(pickle.dumps(stoker.compile(model, backend=as_it_is)))
    assert_same(observe(twin, x), observe(model, x))
    assert_same(dict(twin.state_dict()), dict(model.state_dict()))


def test_a_backend_is_asked_once_for_each_graph_and_its_answer_runs():
    seen = []

    def sine_to_cosine(module, example_inputs, *, options):
        seen.append((type(example_inputs), example_inputs[0].shape, options))
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
        module.recompile()
        return module

    compiled, x = stoker.compile(torch.sin, backend=sine_to_cosine, options={"own": 1}), torch.randn(3)
    assert_same([compiled(x), compiled(x), compiled(x[:2])], [x.cos(), x.cos(), x[:2].cos()])
    assert seen == [(list, (3,), {"own": 1}), (list, (2,), {"own": 1})]
    assert_same(stoker.compile(torch.sin, backend=as_it_is)(x), x.sin())


def test_a_dynamic_graph_serves_every_size(counted):
    def scaled(x, count):
        return x.reshape(-1)[: x.shape[0] // 2 + count] * x.shape[1] ** -0.5

    compiled = stoker.compile(scaled, backend=as_it_is, dynamic=True, fullgraph=True)
    for x, count in ((torch.randn(6, 5), 2), (torch.randn(9, 4), 3)):
        assert_same(compiled(x, count), scaled(x, count))
    assert counted().graphs == 1


def test_a_failed_assertion_is_eagers_own():
    def positive(x):
        if x.min() < 0:
            raise KeyError("negative")
        return x.sqrt()

    compiled = stoker.compile(positive, backend=as_it_is, fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(KeyError, match="negative"):
        compiled(-torch.ones(2))


@pytest.mark.parametrize(
    ("backend", "error", "named"),
    [
        (lambda module, inputs: 1 / 0, ZeroDivisionError, "zero"),
        (lambda module, inputs: None, TypeError, "must return a callable"),
        (lambda module, inputs: torch.sin, TypeError, "tuple of 1"),
    ],
)
def test_a_backends_mistake_is_not_hidden(backend, error, named):
    with pytest.raises(error, match=named):
        stoker.compile(torch.cos, backend=backend)(torch.ones(1))


def test_a_backend_that_holds_its_callable_is_collected():
    class Keeper:
        def __call__(self, module, example_inputs):
            return module

    keeper = Keeper()
    keeper.compiled = stoker.compile(torch.tanh, backend=keeper)
    keeper.compiled(torch.ones(2))
    watched = weakref.ref(keeper)
    del keeper
    gc.collect()
    assert watched() is None


Pair = collections.namedtuple("Pair", "scores kind")


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.Tanh())

    def forward(self, batch, *, scale):
        return Pair(self.layers(batch["x"] + batch["y"][0]) * scale + torch.tensor([1.0, 2, 3]), "scores")


def test_an_export_stands_alone_and_has_its_specs(counted):
    model = Scorer()
    first, second = ({"x": torch.randn(2, 4), "y": [torch.randn(4)]} for _ in range(2))
    module = stoker.export(stoker.compile(model), first, scale=2)
    assert isinstance(module, torch.fx.GraphModule)
    assert module.in_spec == pytree.tree_structure(((first,), {"scale": 2}))
    assert module.out_spec == pytree.tree_structure(Pair(0, 0))
    assert set(dict(model.named_parameters()).items()) == set(dict(module.named_parameters()).items())
    before = counted()
    assert_same(module(second, scale=2), model(second, scale=2))
    assert counted() == before
    with pytest.raises(AssertionError, match="exported for the argument 2"):
        module(second, scale=3)
    with pytest.raises(RuntimeError, match="sizes"):
        module({**second, "x": torch.randn(1, 4)}, scale=2)


@pytest.mark.parametrize("program", [writes, without_grad, many_results])
def test_an_export_gives_eagers_results_writes_and_gradients(program):
    module = stoker.export(program, torch.randn(4, 6, requires_grad=True), torch.randn(4, 6))
    args = torch.randn(4, 6, requires_grad=True), torch.randn(4, 6)
    assert_same(observe(module.forward, *args), observe(program, *args))


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (lambda x: x.sin() if x.sum() > 0 else x.cos(), r"(?s)B001.*test_fx\.py"),
        (lambda x: Straight.apply(x), "real calls"),
        (lambda x: x.sum().item(), "may depend on a tensor's data"),
        (lambda x: (x + 1, Scorer), "returns a type"),
    ],
)
def test_what_one_graph_cannot_hold_is_refused(program, named):
    with pytest.raises(stoker.Unsupported, match=named):
        stoker.export(program, torch.ones(3, requires_grad=True))


def test_arguments_that_an_export_could_not_follow_are_refused():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="one tensor twice"):
        stoker.export(torch.sub, x, x)
    with pytest.raises(TypeError, match="not a Scorer"):
        stoker.export(lambda x, model: x + 1, x, Scorer())
