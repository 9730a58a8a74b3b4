"""Tensor programs that the fuzzer found to differ from eager. Each runs as the fuzzer runs its cases."""

from __future__ import annotations

import textwrap
import warnings

import pytest
import stoker
import torch
from conftest import check
from fuzz.case import Case
from fuzz.judge import judge


def assert_agrees(body, *arguments, backward="all", outcomes=("compiled",)):
    """`body` reads `x` and `y`, which each of `arguments` gives in turn."""
    source = f"def main(x, y):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    steps = [f"train({backward!r}, {each})" for each in arguments]
    verdict = judge(Case(source, steps, {"background": False}, prelude="tensors"))
    assert verdict.outcome in outcomes, verdict


LEAVES = "tensor(1, [4, 6], grad='leaf'), tensor(2, [4, 6], grad='inner')"


@pytest.mark.parametrize(
    "body",
    [
        "return [F.cosine_similarity(x, y)]",
        "z = x * y\nwith torch.no_grad(): z[1:, ::2].clamp_(min=0)\nreturn [z.sin()]",
        "z = x * y\nz.t().detach().mul_(2)\nreturn [z.t().sin()]",
        "with torch.no_grad(): y.add_(1)\nreturn [(x * y).sin()]",
        "return [(x + 0).logical_or_(y) * x]",
    ],
)
def test_second_derivatives_pass_through_a_write_that_autograd_does_not_see(body):
    assert_agrees(body, LEAVES, backward="second")


def test_second_derivatives_pass_through_a_write_into_a_half_type(counted):
    def f(x, y):
        return y.bfloat16().mul_(x)

    x, y, weight = torch.randn(3, 4, 6).unbind()
    x, y, weight = x.requires_grad_(), y.requires_grad_(), weight.bfloat16()
    result = stoker.compile(f, background=False)(x, y)
    (slope,) = torch.autograd.grad(result, x, weight, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), y)
    assert torch.equal(curvature, weight.float())
    assert counted().calls_compiled == 1


def test_a_view_under_no_grad_requires_grad_as_its_base_does():
    assert_agrees("with torch.no_grad(): return [x[0], x.detach()[0]]", LEAVES, backward="none")


def test_a_write_through_data_leaves_what_was_saved_usable():
    assert_agrees("z = y.sin()\npause()\ny.data.add_(1)\nreturn [z]", LEAVES)


@pytest.mark.parametrize(
    "value",
    [
        "F.one_hot((y > 0).long(), 3)",
        "x.slice_scatter(y[:, :1], 1, 0, 1)",
        "x.select_scatter(y[0], 0, 1)",
        "x.diagonal_scatter(y[:, 0])",
    ],
)
def test_a_result_has_eagers_strides(value):
    assert_agrees(f"return [{value}]", "tensor(1, [4, 6], gap=1, grad='leaf'), tensor(2, [4, 6], order=[1, 0])")


@pytest.mark.parametrize("rest", ["rows.flatten().add_(1)\nreturn [rows]", "return [rows, rows.contiguous()]"])
def test_a_reshape_is_a_view_if_the_data_leaves_one_row(rest):
    assert_agrees(
        f"rows = x.nonzero()\n{rest}", "torch.eye(2), None", "torch.eye(1), None", outcomes=("compiled", "eager")
    )


@pytest.mark.parametrize("use", [lambda kept, y: kept[y > 0].sum() + kept, lambda kept, y: kept[0] + y])
def test_no_kernel_reads_before_the_size_that_it_relies_on_is_checked(use):
    def function(x, y):
        kept = y[x > 0]
        return kept, use(kept, y)

    check(function, torch.ones(2), torch.ones(2))
    with pytest.raises(IndexError):
        stoker.compile(function, background=False)(-torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(
    ("result", "x", "y"),
    [
        ("x.roll(2, 0), x.roll(1, 1), x.roll((1, 0), (1, 2))", "[2, 3, 5, 5], order=[0, 2, 3, 1]", "[1]"),
        ("x[y]", "[6, 17, 1], order=[1, 0, 2]", "[6, 17, 1], 'int64', order=[1, 2, 0], below=6"),
        ("F.conv1d(x, y, padding=3)", "[1, 3, 1], order=[2, 0, 1]", "[6, 3, 3]"),
        ("F.conv1d(x, y)", "[2, 1, 17], order=[0, 2, 1]", "[2, 1, 1]"),
        ("F.batch_norm(x, None, None, y, y, True)", "[3, 4, 5, 1], order=[0, 2, 1, 3]", "[4]"),
    ],
)
def test_dims_that_are_empty_or_of_size_one_steer_strides_as_in_eager(result, x, y):
    assert_agrees(f"return [{result}]", f"tensor(1, {x}), tensor(2, {y})")


@pytest.mark.parametrize("grad", [None, "leaf", "inner"])
def test_second_derivatives_of_a_batch_norm_on_one_channels_last_image(grad):
    arguments = f"tensor(1, [1, 3, 4, 5], order=[0, 2, 3, 1], grad={grad!r}), tensor(2, [3], grad='leaf')"
    assert_agrees("return [F.batch_norm(x, None, None, y, y, True)]", arguments, backward="second")


def test_a_comparison_in_place_has_a_gradient_of_zeros_under_create_graph():
    assert_agrees("return [x.gt_(y)]", "tensor(1, [4]), tensor(2, [4], grad='leaf')", backward="second")


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("count", [3, 7, 1001])
def test_equal_values_have_no_deviation_at_all(count, dim, counted):
    def f(x):
        return x.var(dim), x.std(dim), *torch.std_mean(x, dim)

    x = torch.randn(1, 50).repeat(count, 1).movedim(0, dim).contiguous()
    torch.testing.assert_close(stoker.compile(f, background=False)(x), f(x), rtol=0, atol=0)
    assert counted().kernels > 0
    check(lambda x: x.std(dim), x.requires_grad_())


@pytest.mark.parametrize("chosen", [0, 1, 3])
@pytest.mark.parametrize("correction", [0, 1])
def test_a_variance_of_too_few_chosen_rows_has_eagers_gradient(chosen, correction):
    def f(x, mask):
        return x[mask].var(0, correction=correction).sum()

    x, mask = torch.randn(5, 3, requires_grad=True), torch.arange(5) < chosen
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "var.*degrees of freedom")
        got = torch.autograd.grad(stoker.compile(f, background=False, fullgraph=True)(x, mask), x)
        torch.testing.assert_close(got, torch.autograd.grad(f(x, mask), x), equal_nan=True)


@pytest.mark.parametrize("width", [3, 100, 768])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: torch.nn.functional.layer_norm(x, x.shape[2:], eps=1e-12),
        lambda x: torch.nn.functional.group_norm(x, x.shape[1], eps=1e-12),
    ],
    ids=["layer", "group"],
)
def test_a_norm_of_equal_values_is_zero(norm, width, counted):
    x = (torch.randn(1, 20, 1) * 3).repeat(5, 1, width)
    assert not stoker.compile(norm, background=False)(x).any()
    assert counted().kernels > 0


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_standard_deviation_is_found_where_its_square_is_out_of_range(scale, counted):
    def f(x):
        return x.std(1), *torch.std_mean(x, 0)

    x = (torch.rand(5, 19) + 1) * scale
    torch.testing.assert_close(stoker.compile(f, background=False)(x), f(x), rtol=1e-5, atol=0)
    assert counted().kernels > 0


def test_a_small_volume_is_told_by_its_first_four_dims():
    arguments = "tensor(1, [1, 31, 17, 13, 3], order=[0, 2, 3, 4, 1]), tensor(2, [31, 2, 3, 1, 3])"
    assert_agrees("return [F.conv_transpose3d(x, y)]", arguments)


def test_second_derivatives_reach_a_float64_scalar_through_float32():
    arguments = "tensor(261, [6, 4, 6], order=[2, 0, 1]), tensor(693, [], 'float64', grad='inner')"
    assert_agrees("return [0, torch.fmod(y, x)]", arguments, backward="second", outcomes=("compiled", "undecided"))


@pytest.mark.parametrize("write", ["z.sigmoid_()", "z[0].mul_(2)", "base.mul_(2)"])
def test_gradients_go_round_the_hook_of_a_view_that_was_written(write):
    assert_agrees(
        f"base = x * y\nz = base.flatten()\nz.register_hook(lambda g: g * 3)\n{write}\nreturn [z + 1]", LEAVES
    )


@pytest.mark.parametrize("prepare", [torch.flatten, torch.clone])
def test_a_hook_that_comes_with_a_written_input_runs_only_where_it_does_in_eager(prepare):
    def gradient(function, hooked):
        x = torch.ones(2, 3, requires_grad=True)
        z = prepare(x * 2)
        if hooked:
            z.register_hook(lambda g: g * 3)
        return torch.autograd.grad(function(z).sum(), x)

    def write(z):
        return z.sigmoid_() + 1

    compiled = stoker.compile(write, background=False)
    for hooked in False, True, False:
        torch.testing.assert_close(gradient(compiled, hooked), gradient(write, hooked))


@pytest.mark.parametrize("classes", [3, -1])
def test_one_hot_has_plain_strides_in_dims_of_length_one(classes):
    body = f"return [F.one_hot(x[..., ::2], {classes})]"
    assert_agrees(body, "tensor(1, [3, 1, 2], 'int64', order=[2, 0, 1], below=3), None", backward="none")


def test_batch_norm_has_the_true_gradient_where_eager_mistakes_the_layout():
    def norm(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    x, tangent = torch.empty_strided([3, 3, 33, 1], [99, 1, 3, 1]).normal_().requires_grad_(), torch.randn(3, 3, 33, 1)
    got = torch.autograd.grad(stoker.compile(norm, background=False)(x), x, tangent)
    torch.testing.assert_close(got, torch.autograd.grad(norm(x.contiguous()), x, tangent))


def test_rounding_across_a_threshold_is_the_same_under_create_graph():
    def clamped(x, weight):
        return torch.nn.functional.instance_norm(x, weight=weight, eps=0.01).clamp(-2.01, 2.01).exp()

    torch.manual_seed(0)
    x, weight = torch.randn(3, 32, 129).bfloat16().requires_grad_(), torch.randn(32).bfloat16()
    loss = stoker.compile(clamped, background=False)(x, weight).sum()
    got, want = (torch.autograd.grad(loss, x, retain_graph=True, create_graph=creates)[0] for creates in (True, False))
    # Both see the values of the same forward, so they differ by roundings and never by a side of the threshold.
    assert (got - want).abs().max() <= want.abs().max() / 64


@pytest.mark.parametrize("used", [lambda x: x * 2, torch.sign, lambda x: x.pow(0), lambda x: x.norm(0)])
def test_an_unused_result_adds_nothing_even_if_its_formula_adds_an_input(used):
    def both(x):
        return x.logcumsumexp(0), used(x).sum()

    x = torch.tensor([1.0, 100.0, 3.0], requires_grad=True)
    got, want = (
        torch.autograd.grad(f(x)[1], x, allow_unused=True) for f in (stoker.compile(both, background=False), both)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("watch", ["z.register_hook(lambda g: g * 3)", "z.retain_grad(); LOG.append(z)"])
@pytest.mark.parametrize(
    "use",
    [
        "w = z.sin()",
        "w = torch.cat([z, y])",
        "w = z[0] * 2",
        "w = y * 2; w[0] = z[1]",
        "w = y * 2; w[:] = z",
        "w = Doubled.apply(z)",
    ],
)
def test_a_watcher_sees_the_uses_that_came_before_it(use, watch):
    def run(wrap):
        x, y = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
        names = {"torch": torch, "LOG": [], "Doubled": Doubled}
        exec(f"def main(x, y):\n z = x * y\n {use}\n {watch}\n return w + z.sum()", names)
        wrap(names["main"])(x, y).sum().backward()
        return x.grad, [z.grad for z in names["LOG"]]

    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, value: value * 2)

    torch.testing.assert_close(
        run(lambda main: stoker.compile(main, background=False, fullgraph=True)), run(lambda main: main)
    )


@pytest.mark.parametrize(
    "use", ["w = z.detach() * 2", "w = z.t()", "w = (z > 0) * y", "z, w = z.unbind(); w = w.sin()"]
)
def test_a_use_that_passes_no_gradient_yet_makes_no_break_at_a_hook(use):
    names = {}
    exec(f"def main(x, y):\n z = x * y\n {use}\n z.register_hook(lambda g: g * 3)\n return w.sum() + z.sum()", names)
    check(names["main"], torch.randn(2, 3, requires_grad=True), torch.randn(2, 3), fullgraph=True)


@pytest.mark.parametrize("order", ["-1", "2", "torch.inf", "-torch.inf"])
def test_an_unused_norm_of_nothing_raises_where_eager_does(order):
    body = f"torch.linalg.vector_norm(x[x > 99], {order})\nreturn [x + y]"
    assert_agrees(body, LEAVES, outcomes=("compiled", "eager"))


def test_a_slice_that_had_one_element_in_the_trace_keeps_eagers_strides():
    compiled = stoker.compile(lambda x: x[..., 1::3] * 2, background=False, dynamic=True)
    for x in torch.randn(4, 4, 2), torch.randn(4, 4, 9):
        torch.testing.assert_close(compiled(x), x[..., 1::3] * 2, check_stride=True)


def test_an_input_that_is_refused_leaves_no_guard_on_its_sizes(counted):
    class Viewed(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, value: value.view_as(value))

    def main(x):
        view = Viewed.apply(x)
        x.add_(1)
        torch._dynamo.graph_break()
        return x.sin(), view + 1

    with pytest.raises(RuntimeError, match="is a view and its base"):
        stoker.compile(main, background=False, dynamic=True)(torch.randn(3, 3, requires_grad=True) * 1)
    assert counted().failures == 0


def test_a_sliced_weight_of_single_elements_leaves_a_convolution_contiguous():
    x, weight = torch.randn(2, 1, 9, 8), torch.randn(4, 9).as_strided([4, 1, 1, 1], [9, 1, 9, 3])
    got = stoker.compile(lambda: torch.conv2d(x, weight), background=False)()
    torch.testing.assert_close(got, torch.conv2d(x, weight), check_stride=True)
