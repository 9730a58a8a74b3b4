"""Results that share memory are related for autograd as eager's are, which a later write with gradients shows."""

import pytest
import stoker
import torch
from conftest import assert_same


def detached_and_its_view(x):
    whole = x.detach()
    return whole, whole.select(1, 1)


def views_of_a_hidden_detached(x):
    hidden = x.detach()
    return hidden[1:], hidden[:2].t()


def detached_part_and_its_views(x):
    part = x[1:].detach()
    return part, part[1], part.t()[2:]


def detached_twice(x):
    first, second = x.detach(), x.detach()
    return x, first, second, first[0], second[0], x[0]


def data_and_its_views(x):
    data = x.data
    return x, data, data[0], data[:, 1]


def detached_beside_a_view(x):
    return x[0].detach(), x[:2], x[:, 1]


FUNCTIONS = [
    detached_and_its_view,
    views_of_a_hidden_detached,
    detached_part_and_its_views,
    detached_twice,
    data_and_its_views,
    detached_beside_a_view,
]


def after_a_write(function, requires_grad, written):
    torch.manual_seed(0)
    source = torch.randn(3, 4, requires_grad=requires_grad)
    x = source.clone()
    results = function(x)
    weight = torch.randn(results[written].shape, requires_grad=True)
    results[written].add_(weight)
    seen = [x, *results]
    sum(tensor.square().sum() for tensor in seen).backward()
    return [(tensor.requires_grad, tensor.detach()) for tensor in seen], weight.grad, source.grad


@pytest.mark.parametrize("backend", ["inductor", lambda module, _: module], ids=["kernels", "fx"])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("aliases", FUNCTIONS)
def test_a_later_write_gives_a_history_to_the_same_tensors(aliases, of_input, requires_grad, backend):
    def function(x):
        return aliases(x if of_input else x + 1)

    compiled = stoker.compile(function, fullgraph=True, background=False, backend=backend)
    count = len(function(torch.ones(3, 4)))
    before = stoker.stats()
    for written in range(count):
        assert_same(after_a_write(compiled, requires_grad, written), after_a_write(function, requires_grad, written))
    change = stoker.stats() - before
    assert (change.calls_compiled, change.calls_eager, change.failures) == (count, 0, 0)


@pytest.mark.parametrize("of_input", [False, True])
def test_only_a_view_from_before_a_write_follows_a_base_that_is_made_to_require_grad(of_input):
    def function(x):
        base = x if of_input else x + 1
        early = base[:2]
        early.mul_(2)
        return base, early, base[1:]

    def gradient(function):
        base, early, late = function(torch.ones(3, 4))
        base.requires_grad_()
        (base.sum() + early.sum() * 10 + late.sum() * 100).backward()
        return base.grad

    assert_same(gradient(stoker.compile(function, fullgraph=True, background=False)), gradient(function))


def test_a_view_of_all_of_a_hidden_tensor_is_not_the_base_of_another():
    def function(x):
        hidden = x + 1
        return hidden.view_as(hidden), hidden.t()

    whole, other = stoker.compile(function, fullgraph=True, background=False)(torch.ones(3, 4))
    whole.requires_grad_()
    assert not other.requires_grad


@pytest.mark.parametrize("change", [torch.Tensor.t_, torch.Tensor.neg_])
def test_one_of_several_views_cannot_be_used_after_a_write_even_for_nothing(change):
    def function(view):
        change(view.detach())
        view.sin()

    compiled = stoker.compile(function, background=False)
    compiled(torch.ones(3, 3, requires_grad=True).clone())
    with pytest.raises(RuntimeError, match="returns multiple views"):
        compiled(torch.ones(6, 3, requires_grad=True).clone().split(3)[0])


def outcome_of_a_write(view):
    try:
        view.add_(torch.ones(view.shape, requires_grad=True))
    except RuntimeError as error:
        return str(error).split(" is being modified")[-1]
    return "allowed"


@pytest.mark.parametrize("backend", ["inductor", lambda module, _: module], ids=["kernels", "fx"])
@pytest.mark.parametrize("of_input", [False, True])
def test_one_of_several_views_refuses_a_later_write_with_gradients(of_input, backend):
    def function(x):
        base = x if of_input else x + 1
        return base.split(2)[0], base[1:], (x + 2).unbind(0)[1]

    def outcomes(function):
        return [outcome_of_a_write(function(torch.ones(3, 4))[position]) for position in range(3)]

    assert outcomes(stoker.compile(function, fullgraph=True, background=False, backend=backend)) == outcomes(function)


def written_through_another_view(x):
    return x.t().tanh_()


def used_from_before_a_write(x):
    early = x[:]
    x.tanh_()
    return early * 2


def used_before_a_write_without_gradients(x):
    early = x + 1
    x.detach().sigmoid_()
    return early


def written_in_part(x):
    x[0] += 1
    return x * 2


@pytest.mark.parametrize(
    ("function", "is_one_graph"),
    [
        (written_through_another_view, False),
        (used_from_before_a_write, False),
        (used_before_a_write_without_gradients, False),
        (written_in_part, True),
    ],
)
def test_gradients_go_round_a_written_input_that_is_a_view(function, is_one_graph):
    def gradients(function, part):
        source = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
        x = part(source.clone())
        return torch.autograd.grad(function(x).sum(), [source, x], allow_unused=True)

    def whole(base):
        return base

    def view(base):
        return base[:]

    compiled = stoker.compile(function, background=False, fullgraph=is_one_graph)
    before = stoker.stats()
    assert_same(gradients(compiled, whole), gradients(function, whole))
    assert (stoker.stats() - before).calls_compiled == 1
    assert_same(gradients(compiled, view), gradients(function, view))


@pytest.mark.parametrize("part", [lambda base: base[:], lambda base: base.split(3)[0]], ids=["slice", "split"])
def test_a_break_for_a_view_does_not_hold_for_its_clone(part):
    compiled = stoker.compile(lambda x: x.tanh_() * 2, background=False, fullgraph=True)
    x = part(torch.ones(3, 4, requires_grad=True).clone())
    with pytest.raises(stoker.Unsupported, match="view"):
        compiled(x)
    assert_same(compiled(x.clone()), x.tanh() * 2)


def test_a_slice_of_a_cache_is_written_by_index_in_one_graph():
    def function(cache, key):
        cache[torch.arange(2)] = key
        return cache.sum(0)

    def gradient(function):
        key = torch.ones(2, 4, requires_grad=True)
        return torch.autograd.grad(function(torch.zeros(2, 8, 4)[1], key).square().sum(), key)

    assert_same(gradient(stoker.compile(function, background=False, fullgraph=True)), gradient(function))


def test_pooling_a_sequence_without_gradients_gives_no_view():
    x, pool = torch.randn(2, 6, 3).mT, torch.nn.MaxPool1d(2)
    got = stoker.compile(pool, background=False, fullgraph=True)(x)
    assert_same(got.detach_(), pool(x))
    assert got.stride() == pool(x).stride()


def test_a_trace_does_not_renew_the_node_of_a_written_view():
    """Torch does so under a lock that the training thread may hold while it waits for the GIL. It drops the hooks."""
    view = torch.ones(3, requires_grad=True).clone()[:]
    view.register_hook(print)
    view.detach().zero_()
    compiled = stoker.compile(lambda x: x.detach() + x.requires_grad, fullgraph=True, background=False)
    assert_same(compiled(view), torch.ones(3))
    assert view._backward_hooks


def test_a_view_gets_the_history_that_a_write_gives_to_its_base():
    def function(base, view, weight):
        base.add_(weight)
        return view * 2

    def gradient(function):
        base, weight = torch.ones(3, 4), torch.ones(3, 4, requires_grad=True)
        return torch.autograd.grad(function(base, base[1:], weight).sum(), weight)

    assert_same(gradient(stoker.compile(function, background=False)), gradient(function))


def test_a_separate_part_of_a_base_gets_the_history_that_a_write_gives_to_another():
    def function(first, second, weight):
        first.add_(weight)
        return second * 2

    def gradient(function):
        weight = torch.ones(4, requires_grad=True)
        return torch.autograd.grad(function(*parts(), weight).sum(), weight)

    def parts():
        base = torch.zeros(2, 4)
        return base[0], base[1]

    compiled = stoker.compile(function, background=False)
    compiled(torch.zeros(4), torch.zeros(4), torch.ones(4, requires_grad=True))
    assert_same(gradient(compiled), gradient(function))


def test_a_lone_view_is_still_a_view():
    def function(x):
        return (x + 1).view(-1)

    def gradients(function):
        flat, weight = function(torch.ones(3, 4)), torch.ones(4, requires_grad=True)
        part = flat[:4].add_(weight)
        return torch.autograd.grad(part.sum(), [flat, weight], allow_unused=True)

    assert_same(gradients(stoker.compile(function, fullgraph=True, background=False)), gradients(function))


def gives_the_view(x):
    base = x.sin()
    return base, base.view(-1).tanh_()


def uses_the_view(x):
    base = x.sin()
    return base, base[1:].tanh_() * 2


def drops_the_view(x):
    base = x.sin()
    base[1:].tanh_()
    return base, base * 2


@pytest.mark.parametrize("function", [gives_the_view, uses_the_view, drops_the_view])
def test_a_second_derivative_goes_back_through_a_written_view_while_that_lives(function):
    def gradients(function):
        x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
        results = function(x)
        (first,) = torch.autograd.grad(results[1].sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), [x, *results], allow_unused=True)

    assert_same(gradients(stoker.compile(function, fullgraph=True, background=False)), gradients(function))
