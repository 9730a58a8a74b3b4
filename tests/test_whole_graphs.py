"""Changing numbers, optimizers that branch, and sparse operands, each over several steps with no break."""

import functools
import math

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import assert_same
from torch import nn
from torch.utils._pytree import tree_map_only

whole = functools.partial(stoker.compile, fullgraph=True, background=False)


def agrees(make_step, counted, traces):
    """`make_step` takes a compiler, and gives a function of the step's number."""
    runs = []
    for compile in (whole, lambda function: function):
        torch.manual_seed(0)
        step = make_step(compile)
        runs.append(
            [tree_map_only(torch.Tensor, lambda it: it.detach().clone(), step(count)) for count in range(1, 10)]
        )
    assert_same(*runs)
    assert (counted().traces, counted().calls_compiled, counted().failures) == (traces, 9, 0)


OF_A_COUNT = {
    "round": lambda x, count: x * round(count * 0.5),
    "ceil": lambda x, count: x[..., : math.ceil(count * 0.4) + 1] * 2,
    "math": lambda x, count: x * math.pow(count, 0.3) + math.cos(count) + math.log(count) + math.tanh(count),
}
OF_A_FLOAT = {
    "attention": lambda x, number: F.scaled_dot_product_attention(x, x, x, scale=number),
    "nearest": lambda x, number: F.interpolate(x, scale_factor=number),
    "bilinear": lambda x, number: F.interpolate(x, scale_factor=number, mode="bilinear"),
    "dropout": lambda x, number: F.dropout(x, number / 3),
    "momentum": lambda x, number: (
        F.batch_norm(x, mean := torch.zeros(3), torch.ones(3), training=True, momentum=number / 3),
        mean,
    ),
}


@pytest.mark.parametrize("name", [*OF_A_COUNT, *OF_A_FLOAT])
def test_a_changing_number_costs_one_recompile(name, counted):
    def make_step(compile):
        function = compile((OF_A_COUNT | OF_A_FLOAT)[name])

        def step(count):
            x = torch.randn(2, 3, 6, 6, requires_grad=True)
            results = function(x, count if name in OF_A_COUNT else 1 + count / 7)
            first = results[0] if isinstance(results, tuple) else results
            return results, torch.autograd.grad(first, x, torch.randn(first.shape))

        return step

    agrees(make_step, counted, traces=2)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("kind", "options"), [(torch.optim.RAdam, {"lr": 0.1}), (torch.optim.ASGD, {"t0": 3})])
def test_an_optimizer_that_branches_on_its_state(kind, options, foreach, counted):
    def make_step(compile):
        layer = nn.Linear(4, 4)
        optimizer = kind(layer.parameters(), weight_decay=0.1, foreach=foreach, **options)
        update = compile(optimizer.step)

        def step(_count):
            optimizer.zero_grad()
            layer(torch.randn(3, 4)).square().sum().backward()
            update()
            return layer.weight, dict(optimizer.state[layer.weight])

        return step

    agrees(make_step, counted, traces=2)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_stays_sparse(kind, counted):
    def make_step(compile):
        table = kind(10, 4, sparse=True)
        look_up = compile(lambda indices: table(indices + 1).tanh().sum())

        def step(_count):
            (gradient,) = torch.autograd.grad(look_up(torch.randint(9, (3, 2))), table.weight)
            return gradient.layout, gradient.to_dense()

        return step

    agrees(make_step, counted, traces=1)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm, lambda left, right: left @ right])
def test_a_sparse_product_is_a_call_between_graphs(product, layout, counted):
    def make_step(compile):
        layer = nn.Linear(4, 4)
        gather = compile(lambda edges, x: product(edges, layer(x)).relu().sum())

        def step(_count):
            loss = gather(torch.randn(5, 5).relu().to_sparse(layout=layout), torch.randn(5, 4))
            return loss, torch.autograd.grad(loss, layer.weight)

        return step

    agrees(make_step, counted, traces=1)


@pytest.mark.parametrize("lengths", [list, torch.tensor])
def test_ctc_loss(lengths, counted):
    def make_step(compile):
        loss_of = compile(lambda x, *rest: F.ctc_loss(x.log_softmax(-1), *rest))

        def step(_count):
            x = torch.randn(12, 2, 5, requires_grad=True)
            loss = loss_of(x, torch.randint(1, 5, (2, 4)), lengths([12, 10]), lengths([3, 2]))
            return loss, torch.autograd.grad(loss, x)

        return step

    agrees(make_step, counted, traces=1)


def test_optimizers_stay_whole_once_torchs_compiler_has_run(processes):
    source = """
        import json, stoker, torch

        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        weight = torch.ones(3, requires_grad=True)
        weight.grad = torch.ones(3)
        stoker.compile(torch.optim.Adam([weight], 0.5, fused=True).step, fullgraph=True, background=False)()
        print(json.dumps({"weight": weight.tolist()}))
    """
    assert processes.run(source)["weight"] == pytest.approx([0.5] * 3)


def test_a_backward_inside_follows_a_changing_float():
    def slope(x, number):
        mixed = F.interpolate(F.scaled_dot_product_attention(x, x * 2, x, scale=number), scale_factor=1 + number)
        return torch.autograd.grad(mixed.square().sum(), x)

    compiled, x = whole(slope), torch.randn(1, 2, 5, 4, requires_grad=True)
    for number in (0.5, 0.51, 0.52, 0.53):
        assert_same(compiled(x, number), slope(x, number))


def test_an_impossible_target_has_an_infinite_loss_at_any_smoothing():
    compiled = whole(lambda *args, share: F.cross_entropy(*args, label_smoothing=share))
    logits = torch.tensor([[-torch.inf, 0.0]])
    assert [compiled(logits, torch.tensor([0]), share=share).item() for share in (0.1, 0.2, 0.3)] == [torch.inf] * 3


def test_calls_between_graphs_heed_autocast_that_the_function_turns_off():
    layer, edges = nn.GRU(4, 4), torch.eye(3).to_sparse()

    @torch.autocast("cpu", enabled=False)
    def run(x):
        return layer(x)[0] * 2, torch.mm(edges, x[0]) * 2

    compiled = whole(run, dynamic=True)
    with torch.autocast("cpu"):
        assert_same(compiled(x := torch.randn(5, 3, 4)), run(x))


def writes_a_view(z, _base):
    z[0].add_(1)
    return z + 1


def reads_after_a_write(z, base):
    row = z[0]
    base.add_(1)
    return row * 1


def writes_after_a_break(_z, base):
    turned = base.conj()
    print(end="")
    turned[0].mul_(2)
    return base * 1


@pytest.mark.parametrize(
    "function",
    [
        writes_a_view,
        reads_after_a_write,
        writes_after_a_break,
        lambda z, _: z.T,
        lambda z, _: z.conj(),
        lambda _, base: (base + 0, base.conj()),
    ],
)
def test_a_conjugated_view_stays_a_view(function):
    def use(run):
        base = torch.arange(4.0).view(2, 2) * (1 + 2j)
        result = run(base.conj(), base)
        base.mul_(3)
        return result, base

    assert_same(use(stoker.compile(function, background=False)), use(function))
