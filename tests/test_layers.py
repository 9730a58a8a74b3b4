"""Products and convolutions with epilogues, frozen weights and tuned methods."""

import copy
import gc
import weakref

import psutil
import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import assert_same, check
from torch import nn

FROZEN = {"options": {"freezing": True}, "background": False, "fullgraph": True}


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in [*norm.parameters(), norm.running_mean, norm.running_var]:
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.Hardswish())
        self.body = nn.Sequential(
            *(nn.Conv2d(24, 72, 1), nn.BatchNorm2d(72), nn.ReLU()),
            *(nn.Conv2d(72, 72, 5, padding=2, groups=72), nn.BatchNorm2d(72, affine=False), nn.SiLU()),
            *(nn.Conv2d(72, 24, 1, bias=False), nn.BatchNorm2d(24)),
        )
        self.head = nn.Sequential(nn.Linear(24, 40), nn.BatchNorm1d(40))

    def forward(self, images):
        x = self.stem(images)
        return self.head((x + self.body(x)).mean((2, 3)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_epilogues_of_products_give_eagers_values_and_gradients(dynamic):
    def function(x, first, second, bias):
        gate, value = F.linear(x, first, bias).chunk(2, -1)
        return F.layer_norm(x + (F.gelu(gate) * value) @ second, (40,))

    shapes = (3, 251, 40), (154, 40), (77, 40), (154,)
    tensors = [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]
    check(function, *tensors, dynamic=dynamic, tolerance=3e-4)
    with torch.no_grad():
        check(function, *(tensor.detach() for tensor in tensors), dynamic=dynamic)


def test_an_epilogue_gives_the_same_bits_on_any_number_of_threads():
    compiled, images = stoker.compile(with_statistics(Bottleneck()), background=False), torch.randn(3, 3, 61, 53)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3, 16):
            torch.set_num_threads(threads)
            with torch.no_grad():
                results.append(compiled(images))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    with torch.no_grad():
        assert_same(results[0], compiled._orig_mod(images))


def test_a_failed_check_in_an_epilogue_raises_eagers_error():
    compiled = stoker.compile(lambda x, w, table, ids: x @ w + table[ids], background=False)
    x, w, table, ids = torch.randn(600, 16), torch.randn(16, 64), torch.randn(9, 64), torch.randint(9, (600,))
    assert_same(compiled(x, w, table, ids), x @ w + table[ids])
    ids[401] = 9
    with pytest.raises(IndexError):
        compiled(x, w, table, ids)


@torch.no_grad()
def test_frozen_models_share_a_plan_but_not_their_weights(counted):
    models, images = [with_statistics(Bottleneck()) for _ in range(2)], torch.randn(3, 3, 61, 53)
    compiled = [stoker.compile(model, **FROZEN) for model in models]
    for which in (0, 1, 0, 1):
        assert_same(compiled[which](images), models[which](images))
    assert (counted().traces, counted().calls_compiled) == (1, 4)

    models[0].load_state_dict(models[1].state_dict())
    assert_same(compiled[0](images), models[1](images))
    models[0].stem[0].weight.data = torch.randn(24, 3, 3, 3)
    assert_same(compiled[0](images), models[0](images))


@torch.no_grad()
def test_only_freezing_keeps_a_copy_of_the_weights():
    model, x = nn.Linear(64, 64, bias=False), torch.randn(16, 64)
    frozen, plain = stoker.compile(model, **FROZEN), stoker.compile(model, background=False)
    first = frozen(x)
    assert_same(plain(x), first)
    model.weight.data.numpy()[:] *= 2
    assert_same(frozen(x), first)
    assert_same(plain(x), 2 * first)


@torch.no_grad()
def test_what_was_derived_goes_with_its_model():
    x, sizes = torch.randn(8, 2048), []
    for _ in range(12):
        model = nn.Linear(2048, 2048)
        assert_same(stoker.compile(model, **FROZEN)(x), model(x))
        gone = weakref.ref(model.weight)
        del model
        gc.collect(0)
        sizes.append(psutil.Process().memory_info().rss)
    gc.collect()
    assert gone() is None
    assert sizes[-1] - sizes[2] < 6 * 2048 * 2048 * 4


def test_freezing_leaves_training_and_written_buffers_alone():
    model, images = Bottleneck(), torch.randn(3, 3, 20, 20)
    twin = copy.deepcopy(model)
    compiled = stoker.compile(model, **FROZEN)
    for grad in (True, False, False):
        with torch.set_grad_enabled(grad):
            assert_same(compiled(images), twin(images), 1e-3)
    assert_same(model.state_dict(), twin.state_dict())


def test_tuned_products_give_eagers_values():
    def function(x, w, v):
        return (x @ w.T).tanh() @ v

    shapes = (20, 96), (130, 96), (130, 7)
    check(function, *((torch.randn(shape) / 4).requires_grad_() for shape in shapes), mode="max-autotune")


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"options": {"freezing": True}}])
@pytest.mark.parametrize(
    ("first_taps", "taps", "stride", "padding", "dilation"),
    [(1, 3, 1, 1, 1), (1, 3, 2, 0, 1), (3, 5, 2, 2, 1), (1, 2, 3, 4, 2), (1, 1, 3, 0, 1)],
)
@torch.no_grad()
def test_a_depthwise_layer_that_is_fed_row_by_row_gives_the_same_bits(
    first_taps, taps, stride, padding, dilation, options
):
    model = nn.Sequential(
        *(nn.Conv2d(5, 42, first_taps), nn.BatchNorm2d(42), nn.ReLU()),
        *(nn.Conv2d(42, 42, taps, stride, padding, dilation, groups=42), nn.BatchNorm2d(42), nn.Hardswish()),
    )
    images = torch.randn(3, 5, 75, 61).contiguous(memory_format=torch.channels_last)
    compiled = stoker.compile(with_statistics(model), background=False, fullgraph=True, **options)
    assert_same(compiled(images), model(images))
    # Under the profiler each step runs alone.
    with torch.profiler.profile():
        apart = compiled(images)
    before = torch.get_num_threads()
    try:
        for threads in (1, 3, 16):
            torch.set_num_threads(threads)
            assert torch.equal(compiled(images), apart)
    finally:
        torch.set_num_threads(before)
