"""`torch.func` and the higher-order operators inside a compiled function. These test tracing, so few build kernels."""

import pytest
import stoker
import torch
from conftest import assert_same, check, observe
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")


def traced(function, **keywords):
    return stoker.compile(function, **{"fullgraph": True, "background": False, "backend": "eager", **keywords})


def field(x):
    return x.sin() * x.flip(0)


TRANSFORMS = {
    "nested vmap": lambda x: vmap(vmap(torch.mul, (0, None)), (None, 0), out_dims=1)(x, x.exp()),
    "random vmap": lambda x: vmap(lambda row: row + torch.rand(()), randomness="different")(x),
    "grad of grad": lambda x: grad(grad(torch.sin))(x[0]),
    "aux": lambda x: grad_and_value(lambda t: (t.exp().sum(), {"same": t}), has_aux=True)(x),
    "vjp": lambda x: vjp(field, x)[1](x * 2),
    "jvp": lambda x: jvp(field, (x,), (x.cos(),)),
    "jacobians": lambda x: (jacrev(field)(x), jacfwd(field)(x)),
    "hessian": lambda x: hessian(lambda t: t.tanh().prod())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_one_graph(name, counted):
    check(TRANSFORMS[name], torch.randn(3, requires_grad=True), backend="eager")
    assert counted().graphs == 1


def test_gradients_per_sample_leave_the_module_alone():
    model = nn.Sequential(nn.Linear(3, 4), nn.SiLU(), nn.Linear(4, 1))
    before = list(model.parameters())
    each = vmap(grad(lambda weights, x: functional_call(model, weights, (x,)).sum()), (None, 0))
    check(each, {name: torch.randn_like(weight) for name, weight in model.named_parameters()}, torch.randn(5, 3))
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


def test_a_break_inside_a_transform_moves_to_before_it():
    def function(x):
        y, pull = vjp(field, x * 2)
        rows = vmap(lambda row: row * torch.compiler.disable(abs)(-2))(y)
        return pull(rows)[0] + 1

    check(function, torch.randn(3), fullgraph=False, backend="eager")
    assert not torch._C._are_functorch_transforms_active()


def test_grad_mode_does_not_stop_a_tangent():
    def function(x):
        return jvp(torch.no_grad()(torch.sin), (x * 2,), (x,))

    check(function, torch.randn(3), fullgraph=False, backend="eager")


def test_a_compiled_function_works_under_transforms():
    x, compiled = torch.randn(3), traced(field)
    compiled(x)
    for transform in (jacrev, jacfwd, lambda function: lambda x: vmap(function)(x.expand(2, 3))):
        assert_same(transform(compiled)(x), transform(field)(x))


def plain_cond(predicate, if_true, if_false, operands):
    return if_true(*operands) if predicate else if_false(*operands)


def plain_loop(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


def nested_branches(x, cond, _loop):
    return cond(x.sum() > 0, lambda t: cond(t[0] > t[1], torch.sin, torch.exp, (t,)), lambda t: t.cos() * x, (x * 2,))


def loop_that_gains_a_gradient(x, _cond, loop):
    start = (torch.zeros((), dtype=torch.int64), torch.ones(3))
    return loop(lambda _, t: t.abs().sum() < 30, lambda n, t: (n + 1, t * 3 + x), start)


def counted_loop(x, cond, loop):
    return loop(
        lambda i, _: i < 3, lambda i, t: (i + 1, cond(t > 0, lambda: t * x[i], lambda: t + x[i], ())), (0, x.sum())
    )


@pytest.mark.parametrize("program", [nested_branches, loop_that_gains_a_gradient, counted_loop])
def test_one_plan_follows_each_calls_values(program, counted):
    compiled = traced(lambda x: program(x, torch.cond, torch.while_loop))
    for values in ([1.0, 2.0, 3.0], [3.0, 2.0, 1.0], [-1.0, 0.5, -3.0]):
        x = torch.tensor(values, requires_grad=True)
        assert_same(observe(compiled, x), observe(lambda x: program(x, plain_cond, plain_loop), x))
    assert (counted().traces, counted().calls_eager) == (1, 0)


def test_the_side_not_taken_is_not_run_and_gets_zeros():
    table, weight = torch.randn(2, requires_grad=True), torch.randn((), requires_grad=True)
    compiled = traced(lambda index: torch.cond(index < 2, lambda: table[index.view(1)].sum(), lambda: weight * 2, ()))
    gradients = torch.autograd.grad(compiled(torch.tensor(7)), (table, weight))
    assert_same(gradients, (torch.zeros(2), torch.tensor(2.0)))


def test_scans_and_maps():
    def function(x):
        last, sums = scan(lambda total, row: (total + row, total + row), torch.zeros(3), x)
        return last, sums, associative_scan(torch.mul, x, 0), map_rows(torch.mul, x, last)

    x = torch.randn(5, 3)
    assert_same(traced(function)(x), (x.sum(0), x.cumsum(0), x.cumprod(0), x * x.sum(0)))


class Clipped(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 3)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: gradient.clamp(-0.1, 0.1))


def test_a_function_under_vmap_keeps_its_own_backward():
    check(lambda x: vmap(Clipped.apply)(x.sin()), torch.randn(3, requires_grad=True), fullgraph=False, backend="eager")
