"""The backward of an `autograd.Function`: joined to its graph where it can be, and compiled by itself otherwise."""

import math

import pytest
import stoker
import torch
from conftest import assert_same, check
from torch.autograd import Function

SCALE = 1.0


class Settings:
    scale = 1.0


def function_with(backward, forward=lambda ctx, x: x.tanh()):
    def saving(ctx, x):
        ctx.save_for_backward(x)
        ctx.factor, ctx.shape = 0.5, x.shape
        return forward(ctx, x)

    return type("Custom", (Function,), {"forward": staticmethod(saving), "backward": staticmethod(backward)})


def graphs_of(custom):
    x = torch.randn(3, 4, requires_grad=True)
    return len(stoker.explain(lambda x: custom.apply(x.sin()).cos())(x).graphs)


def helper(gradient, power=2):
    return gradient**power


FIXED = {
    "context": lambda ctx, g: (g * ctx.saved_tensors[0] * ctx.factor).reshape(ctx.shape),
    "constants": lambda ctx, g: torch.nn.functional.silu(g).to(torch.float32) * math.pi,
    "helper": lambda ctx, g: helper(g) if ctx.needs_input_grad[0] else None,
    "summed": lambda ctx, g: g.expand(2, 3, 4).double(),
    "nothing": lambda ctx, g: None,
    "once": torch.autograd.function.once_differentiable(lambda ctx, g: g * 2),
}


@pytest.mark.parametrize("backward", FIXED.values(), ids=FIXED)
def test_a_backward_that_reads_only_its_context_joins_the_graph(backward):
    custom = function_with(backward)
    check(lambda x: custom.apply(x.sin()).cos(), torch.randn(3, 4, requires_grad=True))
    assert graphs_of(custom) == 1


def test_a_backward_under_autocast_joins_the_graph():
    forward = torch.amp.custom_fwd(lambda ctx, x: x @ x.t(), device_type="cpu")
    custom = function_with(torch.amp.custom_bwd(lambda ctx, g: g @ ctx.saved_tensors[0], device_type="cpu"), forward)
    with torch.autocast("cpu"):
        check(lambda x: custom.apply(x.sin()).cos(), torch.randn(3, 4, requires_grad=True), tolerance=3e-2)
        assert graphs_of(custom) == 1


def late_backwards(box):
    def counted(ctx, g):
        box.append(len(box))
        return g * len(box)

    return {
        "global": lambda ctx, g: g * SCALE,
        "class": lambda ctx, g: g * Settings.scale,
        "getattr": lambda ctx, g: g * getattr(Settings, "scale"),  # noqa: B009
        "closure": lambda ctx, g: g * box[0],
        "default": lambda ctx, g, box=box: g * box[0],
        "effect": counted,
        "draw": lambda ctx, g: g * torch.rand_like(g),
    }


@pytest.mark.parametrize("name", late_backwards([]))
def test_a_backward_that_reads_state_sees_it_late_and_is_compiled(name, counted, monkeypatch):
    def use(wrap):
        torch.manual_seed(0)
        box, found = [1.0], []
        custom = function_with(late_backwards(box)[name])
        function = wrap(lambda x: custom.apply(x.sin()).cos().sum())
        for scale in (2.0, 3.0):
            loss = function(x := torch.ones(3, requires_grad=True))
            monkeypatch.setitem(globals(), "SCALE", scale)
            monkeypatch.setattr(Settings, "scale", scale)
            box[0] = scale
            found.append(torch.autograd.grad(loss, x))
        return found, box

    got = use(lambda function: stoker.compile(function, fullgraph=True, background=False))
    assert_same(got, use(lambda function: function))
    assert (counted().calls_compiled, counted().calls_eager, counted().failures) == (2, 0, 0)
    assert counted().graphs >= 3, "the backward has a graph of its own, beside those before and after the Function"


def test_a_joined_backward_has_second_derivatives():
    custom = function_with(lambda ctx, g: g * ctx.saved_tensors[0].cos() * ctx.factor)

    def use(function):
        x = torch.linspace(0, 1, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    def function(x):
        return custom.apply(x.exp()).square()

    assert_same(use(stoker.compile(function, fullgraph=True, background=False)), use(function))


def test_a_joined_backward_runs_in_a_traced_backward():
    custom = function_with(lambda ctx, g: -g, lambda ctx, x: x.view_as(x))
    x = torch.randn(3, requires_grad=True)
    check(lambda x: torch.autograd.grad(custom.apply(x.sin()).square().sum(), x), x)


def test_an_output_that_is_also_the_input_keeps_its_backward():
    custom = function_with(lambda ctx, g: -g, lambda ctx, x: x)
    check(lambda x: [custom.apply(x), custom.apply(x.sin())], torch.randn(3, requires_grad=True))


def test_apply_is_traced_under_another_name_and_guarded_by_its_class():
    names = {"apply": function_with(FIXED["context"]).apply}

    def activate(x):
        return names["apply"](x.sin())

    check(activate, torch.randn(3, 4, requires_grad=True))
    names["apply"] = function_with(FIXED["constants"], lambda ctx, x: x.exp()).apply
    check(activate, torch.randn(3, 4, requires_grad=True))
