"""The autograd nodes of a plan, against what eager's own nodes do."""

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


def test_a_second_derivative_needs_only_what_eager_saved() -> None:
    def use(function: Any) -> Any:
        x, shift = leaf(3), torch.randn(3)
        loss = function(x, shift)
        shift.zero_()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    agrees(lambda x, shift: (x + shift).exp().sum(), use)


def test_a_second_derivative_passes_through_fused_attention() -> None:
    def attend(x, mask):
        weights = (x @ x.mT * 0.3).masked_fill(mask, -1e9).softmax(-1)
        return F.dropout(weights, 0.2) @ x

    def use(function: Any) -> Any:
        x, mask = leaf(2, 4, 9, 8), torch.ones(9, 9, dtype=torch.bool).triu(1)
        (slope,) = torch.autograd.grad(function(x, mask).square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.mean(), x)

    agrees(attend, use)
    report = stoker.explain(attend)(leaf(2, 4, 9, 8), torch.ones(9, 9, dtype=torch.bool))
    assert "attention_backward" in report.schedules[1]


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


def hidden_state_and_loss(x):
    hidden = x.exp()
    return hidden, (hidden * 3).sum()


def test_a_result_that_feeds_another_has_all_of_its_gradient():
    def use(function):
        x, heard = leaf(3), []
        hidden, loss = function(x)
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: heard.append(gradient.clone()) or gradient * 0.5)
        (slope,) = torch.autograd.grad(loss + hidden.sum(), x, create_graph=True)
        slope.sum().backward()
        return heard, hidden.grad, x.grad

    agrees(hidden_state_and_loss, use)


def test_a_view_that_the_caller_gets_is_a_view_with_its_own_gradient():
    def parts(x):
        first, second = x.sin().chunk(2)
        return first.t(), second, (first * second).sum()

    def use(function):
        first, second, loss = function(leaf(4, 3))
        with pytest.raises(RuntimeError, match="multiple views"):
            second.add_(1)
        return first._base is second._base, torch.autograd.grad(loss, [first, second], allow_unused=True)

    agrees(parts, use)


def test_chosen_inputs_free_and_check_only_their_own_nodes():
    def use(function):
        a, b = leaf(3), leaf(3)
        loss = function(a, b)
        first = torch.autograd.grad(loss, a)
        a.detach().zero_()
        second = torch.autograd.grad(loss, b)
        with pytest.raises(RuntimeError, match="a second time"):
            torch.autograd.grad(loss, b)
        return first, second

    agrees(lambda a, b: (a.sin() + b.cos()).sum(), use)


def test_a_write_does_not_stop_a_backward_that_needs_no_saved_value():
    def use(function):
        a, b, c = leaf(3, 3), torch.randn(3, 3), leaf(3, 3)
        joined = function(a, b, c)
        b.mul_(2), c.detach().mul_(2)
        return torch.autograd.grad(joined, a, torch.ones(6, 3))

    agrees(lambda a, b, c: torch.cat([checkpoint(lambda x, y: y.tanh() * x, b, c, use_reentrant=False), a]), use)


def test_a_second_derivative_that_ends_at_a_functions_result_does_not_run_its_backward():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh(), x)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 - ctx.saved_tensors[0] ** 2)

    def use(function):
        x = leaf(3)
        y = function(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        x.detach().zero_()
        return torch.autograd.grad(slope.sum(), y)

    agrees(lambda x: Tanh.apply(x), use)


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[:, 1]])
def test_a_second_derivative_checks_a_result_that_was_made_in_place(part):
    def squashed(x):
        y = x + 1
        part(y).mul_(x[0]).tanh_()
        return y

    def use(function):
        return [derivatives(function, size) for size in (3, 4)]

    def derivatives(function, size):
        x, seed = leaf(size, size), leaf(size, size)
        y = function(x)
        (slope,) = torch.autograd.grad(y, x, seed, create_graph=True)
        before = torch.autograd.grad(slope.sum(), seed, retain_graph=True)
        y.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(slope.sum(), seed)
        return before

    agrees(squashed, use)


class First(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, y):
        return x + y

    @staticmethod
    def backward(_ctx, gradient):
        return gradient, None


def test_a_write_through_a_view_that_gets_no_gradient_checks_nothing():
    def scaled(x, y):
        z = y + 1
        z[:, 1].mul_(y[0])
        return First.apply(x, z)

    def use(function):
        x, y = leaf(3, 3), leaf(3, 3)
        result = function(x, y)
        y.detach().zero_()
        return [torch.autograd.grad(result.sum(), [x, y], allow_unused=True) for _ in range(2)]

    agrees(scaled, use)


def squashed_column(x):
    y = x + 1
    y[:, 1].tanh_()
    return y


def test_a_write_through_a_view_that_gets_no_gradient_does_not_check_its_own_result():
    def use(function):
        x, other = leaf(3, 3), leaf(3, 3)
        y = function(x)
        y.detach().zero_()
        loss = First.apply(other, y).sum()
        return [torch.autograd.grad(loss, [x, other], retain_graph=keeps, allow_unused=True) for keeps in (True, False)]

    agrees(squashed_column, use)


def test_a_second_derivative_checks_a_written_result_only_if_it_goes_past_it():
    def use(function):
        x = leaf(3, 3)
        values = function(x)
        (slope,) = torch.autograd.grad(values, x, torch.arange(3.0), create_graph=True)
        values.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(slope.square().sum(), x, retain_graph=True)
        return torch.autograd.grad(slope.square().sum(), values, allow_unused=True)

    agrees(lambda x: torch.linalg.eigh(x + x.T)[0], use)


def test_a_written_input_of_a_checkpoint_stops_only_the_derivatives_that_enter_it():
    def use(function):
        x, y = leaf(4, 4), leaf(4, 4)
        result = function(x, y)
        x.detach().zero_()
        (slope,) = torch.autograd.grad(result.sum(), y, create_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(slope.sum(), x)
        return slope.detach()

    agrees(lambda x, y: y @ checkpoint(lambda x: (x + 1).sin() * 2, x, use_reentrant=False), use)


def test_a_node_that_gets_no_gradient_still_checks_what_it_saved():
    function = stoker.compile(lambda x: First.apply(x, x.softmax(0).mul_(2)).sum(), background=False)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        function(leaf(3)).backward()


def steps_that_ran(function):
    report = stoker.explain(function)()
    backwards = [program for program in report.programs if "backward" in program.title]
    return [(step.kind, step.name) for program in backwards for step in program.steps if step.seconds], report


def test_any_subset_of_results_and_gradients_runs_on_kernels():
    layers, x = [nn.Linear(16, 16) for _ in range(3)], leaf(8, 16)

    def heads():
        hidden = layers[0](x).tanh()
        return layers[1](hidden).sum(), layers[2](hidden).sum()

    def step(differentiate):
        losses = heads()
        torch._dynamo.graph_break()
        torch.compiler.disable(differentiate)(*losses)

    for differentiate, products in [
        (lambda first, second: (first + second).backward(), 6),
        (lambda first, _: first.backward(), 4),
        (lambda _, second: torch.autograd.grad(second, x), 2),
    ]:
        steps, report = steps_that_ran(lambda: step(differentiate))  # noqa: B023
        assert sum(name.startswith("matmul") for _, name in steps) == products
        assert "aten" not in dict(steps) and not any("backward ran" in why for why in report.eager_reasons)
    steps, report = steps_that_ran(lambda: step(lambda first, _: torch.autograd.grad(first, x, create_graph=True)))
    assert not steps and any("create_graph=True" in why for why in report.eager_reasons)


def test_a_weight_has_its_gradient_before_earlier_layers_run():
    model, order = nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(5)]), []
    model[4].weight.register_post_accumulate_grad_hook(lambda _: order.append(model[0].weight.grad is None))
    loss = compiled(model)(torch.randn(2, 2048)).sum()
    nodes, node = 0, loss.grad_fn.next_functions[0][0]
    while node is not None:
        nodes += 1
        node = next((next for next, _ in node.next_functions if "Stoker" in next.name()), None)
    loss.backward()
    assert (nodes, order) == (3, [True])


def test_a_long_chain_of_calls_is_freed_without_running_out_of_stack():
    step, state = compiled(lambda state: state.sin()), leaf(2) * 1
    for _ in range(100_000):
        state = step(state)
    last = weakref.ref(state)
    del state
    assert last() is None


def test_the_backward_hooks_of_modules_stay_in_one_plan():
    def use(wrap):
        torch.manual_seed(0)
        model, heard = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), []
        model[2].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 3,))
        model[1].register_full_backward_hook(lambda _, into, out: heard.append((into, out)) or (into[0] * 2,))
        x = leaf(3, 4)
        wrap(model)(x).square().sum().backward()
        return heard, x.grad

    assert_same(use(compiled), use(lambda model: model))


@pytest.mark.parametrize("update", ["buffer", "counter"])
def test_a_checkpoint_that_updates_state_does_so_twice_as_in_eager(update):
    def use(wrap):
        torch.manual_seed(0)
        norm, calls = nn.BatchNorm1d(4).train(update == "buffer"), {"count": 0}

        def block(x):
            if update == "counter":
                calls["count"] += 1
            return norm(x).sin()

        wrap(lambda x: checkpoint(block, x, use_reentrant=False).sum())(leaf(5, 4)).backward()
        return norm.running_mean, calls

    assert_same(use(lambda function: stoker.compile(function, background=False)), use(lambda function: function))


def test_a_traced_backward_computes_its_checkpoints_again():
    layers = [nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3)]

    def train(x, is_checkpointed=True):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        return torch.autograd.grad(x.square().sum(), [layer[0].weight for layer in layers])

    agrees(train, lambda function: function(torch.ones(4, 8)))
    products = [stoker.explain(train)(torch.ones(4, 8), flag).schedules[0].count(" @ ") for flag in (False, True)]
    assert products[1] == products[0] + len(layers)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_written_result_that_only_a_skipped_node_saved_is_not_read(create_graph):
    def scale(x, y):
        widened = y.float().double()
        return x * nn.functional.layer_norm(widened, (4,)), widened

    def use(function):
        x, y = (torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
        scaled, widened = function(x, y)
        with torch.no_grad():
            widened.mul_(0.5).add_(x)
        return torch.autograd.grad(scaled.sum(), x, create_graph=create_graph)

    agrees(scale, use)


def test_the_input_of_a_checkpoint_that_never_runs_again_may_be_written():
    def square(x):
        product = x * checkpoint(torch.matmul, x, x, use_reentrant=False).detach()
        return product * product

    def use(function):
        x = leaf(3, 3)
        result = function(x)
        with torch.no_grad():
            x.mul_(0.5)
        return torch.autograd.grad(result.sum(), x)

    agrees(square, use)


class Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def scaled_through_a_view(x, y):
    x = x + 1
    x[:, 1].mul_(y[0]).tanh_()
    return x


@pytest.mark.parametrize("weight_of", [scaled_through_a_view, lambda x, y: torch._foreach_sin([x * 2, y * 3])[1]])
def test_a_second_derivative_reaches_nodes_that_the_first_gives_no_gradient(weight_of):
    def weighted(x, y):
        return Weighted.apply(y, weight_of(x, y))

    def use(function):
        x, y = leaf(3, 3), leaf(3, 3)
        (first,) = torch.autograd.grad(function(x, y).sum(), y, create_graph=True)
        return torch.autograd.grad(first.sum(), [x, y], materialize_grads=True)

    agrees(weighted, use)


def test_a_written_input_matters_only_to_the_gradients_that_depend_on_it():
    def scale(x, y):
        return scaled_through_a_view(checkpoint(lambda x: x @ x * x, x, use_reentrant=False), y)

    def use(function):
        x, y = leaf(3, 3) * 1, leaf(3, 3)
        result = function(x, y).sum()
        with torch.no_grad():
            x.mul_(0.5)
        gradient = torch.autograd.grad(result, y, retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(result, x)
        return gradient

    agrees(scale, use)


def gated(x, y):
    return nn.functional.gelu(x) * y


def attended(x, y):
    return (x @ x.t() * 0.1).softmax(-1) @ y


def checkpointed_beside(x, y):
    return checkpoint(lambda x: (x + 1).sin() * 2, x, use_reentrant=False) + (x * 2).detach() * y


@pytest.mark.parametrize("function", [gated, attended, checkpointed_beside])
@pytest.mark.parametrize("size", [4, 256])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tensor_that_only_skipped_nodes_saved_may_be_written(function, size, create_graph):
    def use(function):
        x, y = leaf(size, size), leaf(size, size)
        result = function(x, y).sum()
        x.detach().neg_().add_(1)
        gradient = torch.autograd.grad(result, y, retain_graph=True, create_graph=create_graph)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(result, x)
        return gradient[0].detach()

    agrees(function, use)


def test_a_second_derivative_may_pass_by_the_only_node_that_saved_a_written_tensor():
    def use(function):
        x, y = leaf(256, 256), leaf(256, 256)
        result = function(x, y).sum()
        x.detach().zero_()
        (slope,) = torch.autograd.grad(result, y, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    agrees(lambda x, y: (x + 1).sin().flip(0).cumsum(0) * y + x.cos(), use)


def test_the_result_of_a_checkpoint_may_be_written():
    def use(function):
        x = leaf(5)
        return torch.autograd.grad(function(x).mul_(2).sum(), x)

    agrees(lambda x: checkpoint(lambda x: (x * 2).tanh(), x, use_reentrant=False), use)


def test_a_second_derivative_reaches_the_hooks_on_the_result_of_a_checkpoint():
    def use(function):
        x = leaf(5)
        result = function(x)
        (slope,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        result.register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(slope.sum(), [x, result])

    agrees(lambda x: checkpoint(lambda x: (x * 2).tanh(), x, use_reentrant=False), use)


@pytest.mark.parametrize("of_input", [False, True])
def test_a_write_to_data_that_the_caller_gets_is_not_counted(of_input):
    def with_data(x):
        y = x.exp()
        return y.sin(), y, (x if of_input else y).data[1:], y.detach()

    def use(function):
        x = leaf(5)
        results = function(x)
        results[2].mul_(1)
        gradient = torch.autograd.grad(results[0].sum(), x)
        results[3].mul_(1)
        return gradient, [each._version for each in (x, *results[1:])]

    agrees(with_data, use)


def with_a_view_of_data(x):
    y = x + 1
    return y @ x, y.data[1]


def with_a_view_of_what_a_checkpoint_reads(x):
    y = x.detach() * 2
    return checkpoint(lambda x: (x + y).sin(), x, use_reentrant=False), y[1]


@pytest.mark.parametrize("function", [with_a_view_of_data, with_a_view_of_what_a_checkpoint_reads])
def test_an_unchecked_write_through_a_view_reaches_the_backward(function):
    def gradient(function):
        torch.manual_seed(0)
        result, view = function(x := leaf(3, 3))
        view.mul_(0.5)
        return torch.autograd.grad(result.sum(), x)

    assert_same(gradient(stoker.compile(function, background=False)), gradient(function))


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_checkpoint_follows_a_later_write_to_an_input_that_the_call_wrote(is_tracked):
    def block(x, weight):
        with torch.set_grad_enabled(is_tracked):
            weight.mul_(2)
        return checkpoint(lambda x: (x + weight).tanh(), x, use_reentrant=False)

    def gradient(function):
        torch.manual_seed(0)
        result = function(x := leaf(3), weight := leaf(3) * 1)
        weight.detach().mul_(0.5)
        return torch.autograd.grad(result.sum(), x)

    assert_same(gradient(stoker.compile(block, background=False)), gradient(block))


def test_a_written_result_of_a_checkpoint_is_not_taken_for_a_freed_one():
    def block(x):
        y = checkpoint(torch.tanh, x, use_reentrant=False).add_(1)
        return y * torch.autograd.grad(y.sin().sum(), y, retain_graph=True)[0]

    x = leaf(3)
    assert_same(*(torch.autograd.grad(it(x).sum(), x) for it in (stoker.compile(block, background=False), block)))


def test_a_node_that_saved_data_reads_what_was_written_since():
    def use(function):
        x, y = leaf(256, 256), leaf(256, 256)
        result = function(x, y).sum()
        x.detach().mul_(2)
        return torch.autograd.grad(result, y)

    agrees(lambda x, y: (x.data * y).sin(), use)


def test_a_second_derivative_overlooks_a_write_to_what_was_saved_as_data():
    def use(function):
        x = leaf(3)
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        x.detach().mul_(2)
        return torch.autograd.grad(slope.sum(), x)

    agrees(lambda x: (x.data * x).square(), use)


def test_a_checkpoint_runs_again_on_the_weights_as_they_are_by_then():
    weight, bias = torch.empty(4, 4, requires_grad=True), torch.empty(4, requires_grad=True)

    def block(x):
        hidden = checkpoint(lambda x: (x @ weight).sin() * 2 + bias, x, use_reentrant=False)
        return hidden.masked_fill(weight > 0.5, 0) * (bias + 1).exp()

    def use(function):
        x = leaf(4, 4)
        weight.detach().normal_(), bias.detach().normal_()
        result = function(x).sum()
        weight.detach().mul_(2), bias.detach().mul_(2)
        return torch.autograd.grad(result, [x, weight, bias])

    agrees(block, use)


def test_a_write_is_noticed_when_the_caller_has_only_views_of_what_was_saved():
    def rows_too(x):
        factor = x.detach().cos()
        return factor * x, *factor

    def use(function):
        x = leaf(2, 3)
        product, _, row = function(x)
        row.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()
        return product.detach()

    agrees(rows_too, use)


@pytest.mark.parametrize("moved", range(3))
@pytest.mark.parametrize("is_early", [False, True])
def test_views_keep_a_transposition_that_autograd_did_not_see(moved, is_early):
    def views(x):
        made = [x * 2]
        for position in range(3):
            with torch.no_grad():
                if is_early and position == moved:
                    made[moved].t_()
            made.append(made[-1][1:, 1:])
        with torch.no_grad():
            if not is_early:
                made[moved].t_()
        return made[0], made[2]

    x = leaf(5, 5)
    assert_same(stoker.compile(views, background=False)(x), views(x))


def test_a_second_derivative_uses_up_a_write_through_a_view():
    def use(function):
        x = leaf(3, 3)
        result = function(x, x)
        (slope,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        second = torch.autograd.grad(slope.sum(), x)
        with pytest.raises(RuntimeError, match="a second time"):
            result.sum().backward(inputs=[result])
        return second

    agrees(scaled_through_a_view, use)


def test_a_backward_frees_a_write_through_a_view_but_not_the_operator_inside_it():
    def use(function):
        x = leaf(3, 3)
        result = function(x)
        (slope,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        return torch.autograd.grad(result.sum(), x), torch.autograd.grad(slope.sum(), x)

    agrees(squashed_column, use)


def test_an_input_may_be_saved_after_its_sizes_were_changed_in_place():
    def use(function):
        torch.manual_seed(0)
        mask, weight = torch.randn(3), leaf(3, 3)
        return torch.autograd.grad(function(mask, weight).sum(), weight), mask

    def masked(mask, weight):
        return (mask.unsqueeze_(1) * weight).sin()

    assert_same(use(stoker.compile(masked, background=False)), use(masked))


def test_a_write_after_a_change_of_sizes_outlasts_a_bad_index():
    x = torch.zeros(2, 3)
    with pytest.raises(IndexError):
        compiled(lambda x, index: x.t_().add_(2).flatten()[index])(x, torch.tensor([9]))
    assert torch.equal(x, torch.full((3, 2), 2.0))


def test_to_transpose_an_alias_of_an_input_in_place_counts_as_a_write():
    def use(function):
        x, weight = leaf(3, 3), leaf(3, 3)
        earlier = x.sin().sum()
        gradient = torch.autograd.grad(function(x, weight).sum(), weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            earlier.backward()
        return gradient, x._version

    agrees(lambda x, weight: x.detach().t_() * weight, use)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_saved_view_keeps_its_memory_when_the_data_of_its_base_is_assigned(is_traced):
    def halve(weights):
        for weight in weights:
            weight.data = weight.data * 0.5

    def block(x, viewed, whole):
        result = (F.linear(x, viewed) @ whole).tanh()
        halve([viewed, whole] if is_traced else [])
        return result

    def use(function):
        x, *weights = leaf(4, 4), leaf(4, 4), leaf(4, 4)
        loss = function(x, *weights).sum()
        halve([] if is_traced else weights)
        return torch.autograd.grad(loss, [x, *weights])

    agrees(block, use)


def with_a_hook_on_a_view(x, weight):
    (view := weight[None]).register_hook(lambda gradient: gradient * 2)
    return (x * view).sin()


def with_a_break_after_a_view(x, weight):
    view = weight[None]
    torch._dynamo.graph_break()
    return (x * view).sin()


@pytest.mark.parametrize(
    "block", [lambda x, weight: (x * weight).sin(), with_a_hook_on_a_view, with_a_break_after_a_view]
)
def test_a_weight_whose_data_is_swapped_for_the_forward_gives_eagers_gradients(block, counted):
    def use(function):
        torch.manual_seed(0)
        x, weight = leaf(256, 256), nn.Parameter(torch.randn(256))
        original = weight.data.clone()
        weight.data.sign_()
        result = function(x, weight)
        weight.data.copy_(original)
        return torch.autograd.grad(result, [x, weight], torch.ones_like(result))

    whole = block is not with_a_break_after_a_view
    assert_same(use(stoker.compile(block, background=False, fullgraph=whole)), use(block))
    assert (counted().calls_compiled, counted().calls_eager, counted().failures) == (1, 0, 0)


def written_out_gelu(x, _):
    return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    "block",
    [
        written_out_gelu,
        lambda x, y: F.silu(x) * y,
        lambda x, y: x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * y[0],
        lambda x, y: (x.t() * y).sin(),
        lambda x, y: ((y + 1) * x[:, 0]).sin(),
    ],
)
@pytest.mark.parametrize("write", [lambda x: x.data.mul_(0.5), lambda x: x.detach().numpy().fill(0.5)])
def test_an_uncounted_write_to_an_activation_gives_eagers_gradients(block, write):
    def use(function):
        torch.manual_seed(0)
        leaves = leaf(256, 256), leaf(256, 256)
        result = function(x := leaves[0] * 1, leaves[1])
        write(x)
        return torch.autograd.grad(result, leaves, torch.ones_like(result), allow_unused=True)

    agrees(block, use)


@pytest.mark.parametrize(
    ("block", "most"),
    [(written_out_gelu, 2), (lambda x, w: (x * w).sin() * w, 2), (lambda x, w: ((x + 1) * w[None]).sin(), 1)],
)
def test_one_copy_of_an_input_is_kept_in_place_of_all_that_follows_from_it(block, most):
    x, sizes = leaf(256, 256), {}

    def note(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    function, weight = compiled(block), leaf(256)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        assert function(x, weight).requires_grad
    assert 0 < sum(sizes.values()) < (most + 0.1) * x.nbytes


@pytest.mark.parametrize("shown", [lambda saved: saved[0], lambda saved: saved.view(-1), lambda saved: saved.data[1:]])
def test_an_uncounted_write_to_a_view_of_what_was_saved_reaches_the_backward(shown):
    def use(function):
        result, view = function(x := leaf(4, 4))
        view.data.mul_(0.5)
        return torch.autograd.grad(result.sum(), x)

    agrees(lambda x: ((saved := x.detach() + 1) * x, shown(saved)), use)


def test_an_uncounted_write_does_not_reach_the_scores_of_a_fused_attention():
    def attend(query, key, value):
        return (query @ key.mT * 0.25).softmax(-1) @ value

    def use(function, factor):
        torch.manual_seed(0)
        operands = [torch.randn(4, 64, 16, requires_grad=True) for _ in range(3)]
        result = function(*operands)
        operands[0].data.mul_(factor)
        return torch.autograd.grad(result.square().sum(), operands)

    torch.testing.assert_close(use(stoker.compile(attend, background=False, fullgraph=True), 2), use(attend, 1))


def test_an_attention_to_which_no_gradient_comes():
    def use(function):
        x = leaf(1, 1, 4, 4)
        return torch.autograd.grad(function(x).sum(), x)

    agrees(lambda x: First.apply(x.sin(), F.scaled_dot_product_attention(x, x, x)), use)


class Dirtied(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(_ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize("renew", [Tensor.squeeze_, Tensor.t_, Dirtied.apply])
def test_a_view_of_an_input_that_has_only_got_a_new_history(renew):
    def use(function):
        x = torch.arange(3.0, requires_grad=True)
        inner = x * 1
        view = function(inner)
        return view.detach().clone(), torch.autograd.grad(view.sum() + inner.sum(), x)

    def function(x):
        return renew(x)[1:]

    assert_same(use(stoker.compile(function, background=False)), use(function))


@pytest.mark.parametrize("is_second", [False, True])
@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[0], lambda y: y[:, 1], lambda y: y.t()])
def test_a_gradient_sees_a_write_through_data_to_a_result_that_was_made_in_place(part, is_second):
    def function(x):
        y = x + 1
        part(y).mul_(x[0]).tanh_()
        return y

    def use(function):
        x = leaf(3, 3)
        y = function(x)
        [root] = torch.autograd.grad(y.sum(), x, create_graph=True) if is_second else [y]
        y.data.mul_(0.75)
        return torch.autograd.grad(root.sum(), x)

    agrees(function, use)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:], lambda x: x[:, 1]])
def test_a_gradient_sees_a_write_through_data_to_an_input_that_was_written_with_gradients(part):
    def function(x):
        return part(x).exp_() * 2

    def use(function):
        source = leaf(3, 3)
        y = function(x := source * 0.5)
        x.data.mul_(0.75)
        return torch.autograd.grad(y.sum(), source), x

    agrees(function, use)
