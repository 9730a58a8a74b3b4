"""Compiled calls on a GPU against eager on that GPU. These run on real hardware, and on the stand-in."""

from __future__ import annotations

import copy

import pytest
import stand_in
import stoker
import torch
import torch.nn.functional as F
from conftest import assert_same, check, observe
from models import PROGRAMS, language_model, leaves
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

stand_in.attach()
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_hardware = pytest.mark.skipif(stand_in.is_active(), reason="it needs a real GPU")


@pytest.fixture(autouse=True)
def full_precision():
    """TF32 would need a wider tolerance. The default device is the benchmarks' way to choose one."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.device("cuda"):
        yield


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_eagers_results(name, counted):
    function, args = PROGRAMS[name]("cuda")
    check(function, *args, tolerance=1e-3)
    assert counted().kernels > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model, tokens = language_model("gpt2", "cuda"), torch.randint(97, (2, 16))

    def step(tokens):
        with torch.autocast("cuda", dtype):
            return model(tokens)

    want = torch.autograd.grad(observed := seeded(step, tokens), list(model.parameters()))
    loss = seeded(stoker.compile(step, fullgraph=True, background=False), tokens)
    assert_same((loss, torch.autograd.grad(loss, list(model.parameters()))), (observed, want), 2e-2)


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


def test_half_types_round_as_eager_does():
    x = torch.cat([torch.randn(4000) * 100, torch.tensor([torch.nan, torch.inf, 1e-7, 65520.0, -0.0])])
    check(lambda x: [(x.to(dtype) * 3).float() for dtype in (torch.float16, torch.bfloat16)], x, tolerance=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_rms_norm_is_fused_at_any_size(dtype, tolerance, counted):
    def function(x, weight):
        # The last is so small that the default epsilon counts.
        return (
            F.rms_norm(x, (24,), weight, 1e-2),
            F.rms_norm(x.mT, (24, 3)),
            F.rms_norm(x.detach() / 4096, (24,), weight),
        )

    compiled, traces = stoker.compile(function, fullgraph=True, background=False), []
    for rows in (5, 7, 2):
        args = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((rows, 3, 24), (24,))]
        assert_same(observe(compiled, *args), observe(function, *args), tolerance)
        traces.append(counted().traces)
    assert (traces[2] - traces[1], counted().calls_compiled, counted().failures) == (0, 3, 0)
    assert "aten._fused_rms_norm" not in "".join(stoker.explain(compiled)(*args).schedules)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_group_norm_in_half_types(dtype):
    check(nn.GroupNorm(2, 6, dtype=dtype), torch.randn(3, 6, 5, 5, dtype=dtype, requires_grad=True), tolerance=1e-1)


def test_entering_the_current_gpu_is_no_break():
    def function(x):
        with torch.cuda.device(x.device):
            return x.sin() + torch.ones(4, device="cuda")

    check(function, *leaves("cuda:0", (4,)))
    last = torch.cuda.device_count() - 1
    check(function, torch.randn(4, device=f"cuda:{last}"), fullgraph=False)
    compiled, x = stoker.compile(function, background=False), torch.randn(4, device="cuda:0")
    for current in (0, last):
        with torch.cuda.device(current):
            assert_same((compiled(x), torch.cuda.current_device()), (function(x), current))


def test_integers_and_bools():
    def function(a, b):
        return a // 3, a % -5, a.to(torch.int8) * 7, (a > b).any(0), (a ^ b).sum(1), a.amin(), a // (b | 1)

    check(function, torch.randint(-999, 999, (37, 41)), torch.randint(-9, 9, (41,)))


def test_gradients_of_halves():
    def function(x, scale):
        x = x.transpose(1, 2)
        return x * scale + torch.cat([-x[..., 32:], x[..., :32]], -1), x[1:].sin(), x[0].cos(), x[..., 16:48] * 2

    check(function, *leaves("cuda", (2, 5, 3, 64), (5, 64)))


def test_sizes_become_symbols(counted):
    model = language_model("llama", "cuda")
    compiled = stoker.compile(model, fullgraph=True, background=False)
    for length in (9, 21, 35, 12):
        tokens = torch.randint(97, (2, length))
        assert_same(observe(compiled, tokens), observe(model, tokens), 1e-3)
    assert (counted().traces, counted().calls_compiled, counted().failures) == (2, 4, 0)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_stays_in_the_graph(backend, counted):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q * 0.5, k, v, dropout_p=0.25, is_causal=True).tanh()

    compiled = stoker.compile(function, fullgraph=True, background=False, dynamic=True)
    traces = []
    with sdpa_kernel(getattr(SDPBackend, backend)):
        for length in (24, 40):
            args = [torch.randn(2, 3, length, 16, dtype=torch.float16, requires_grad=True) for _ in range(3)]
            try:
                want = observe(function, *args)
            except RuntimeError as error:
                pytest.skip(f"eager cannot use it here: {error}")
            assert_same(observe(compiled, *args), want, 1e-2)
            traces.append(counted().traces)
    assert (traces[1] - traces[0], counted().calls_compiled, counted().failures) == (0, 2, 0)


def dropped(x):
    return F.dropout(x, 0.3) + F.dropout(x * 2, 0.9), torch.rand(3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_eagers_masks(dtype, counted):
    compiled = stoker.compile(dropped, background=False, dynamic=True, options={"verify": 0})
    # With the second, each of eager's threads draws several times. The last two are ragged, and misaligned.
    most = 12_000 if stand_in.is_active() else 900_000
    for rows, columns, skipped in ((5, 24, 0), (most, 8, 0), (5, 7, 0), (5, 24, 1)):
        x = torch.ones(rows * columns + skipped, dtype=dtype)[skipped:].view(rows, columns).requires_grad_()
        (got, after), (want, then) = seeded(compiled, x), seeded(dropped, x)
        assert_same([got, after], [want, then], 0)
        assert_same(*(torch.autograd.grad(y, x, torch.ones_like(y)) for y in (got, want)), 0)
    assert (counted().calls_compiled, counted().failures) == (4, 0)


def test_dropout_under_a_second_derivative():
    def penalty(function):
        x = torch.linspace(-1, 1, 96).requires_grad_()
        (slope,) = torch.autograd.grad(seeded(function, x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    def function(x):
        return F.dropout(x.sin(), 0.4).square()

    assert_same(penalty(stoker.compile(function, background=False, fullgraph=True)), penalty(function))


def test_dropout_inside_the_users_own_graph(counted):
    compiled, x = stoker.compile(lambda x: F.dropout(x, 0.5) * 3, background=False), torch.ones(8, 16)
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_same(y, F.dropout(x, 0.5) * 3, 0)
    assert (counted().calls_compiled, counted().failures) == (2, 0)


def test_running_statistics_are_updated_once():
    # The second reaches cuDNN's operator from C++.
    eager = nn.Sequential(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True))
    ours, x = copy.deepcopy(eager), torch.randn(3, 4, 6, 6) + 2
    assert_same(stoker.compile(ours, background=False, fullgraph=True)(x), eager(x), 1e-3)
    assert_same(ours.state_dict(), eager.state_dict(), 1e-3)


def test_an_optimizer_steps_lists_of_tensors(counted):
    def train(wrap):
        torch.manual_seed(3)
        # One starts in the middle of its storage.
        weights = [torch.randn(shape) for shape in ((), (5,), (41, 100), (64,), (2048,), (30, 10)) * 5]
        weights = [nn.Parameter(weight) for weight in (*weights, torch.randn(301)[1:])]
        optimizer = torch.optim.AdamW(weights, lr=0.1)
        step = wrap(lambda: optimizer.step())
        for index in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            (step if index else optimizer.step)()
        return weights, [(state["exp_avg"], state["exp_avg_sq"]) for state in optimizer.state.values()]

    assert_same(train(lambda step: stoker.compile(step, background=False)), train(lambda step: step))
    assert (counted().calls_compiled, counted().failures) == (3, 0)


def test_a_gradient_that_cancels_is_no_mismatch():
    model = nn.Sequential(nn.Linear(8, 40), nn.BatchNorm1d(40, track_running_stats=False), nn.Tanh())
    check(model, torch.randn(200, 8) * 30, tolerance=1e-3)


def test_tensors_on_the_cpu_and_on_other_gpus():
    last = torch.device("cuda", torch.cuda.device_count() - 1)

    def function(x, scale, offsets):
        y = (x * scale + offsets.exp().to(x.device)).sin()
        return (y.cpu() * 2).cuda(), y.detach().to("cuda:0").cos(), torch.ones(2, device="cuda") + 1

    args = *leaves(last, (5, 40)), torch.tensor(2.0, device="cpu"), torch.randn(40, device="cpu")
    check(function, *args)
    with torch.cuda.device(last):
        check(function, *args)


def test_streams_and_events_keep_their_order(counted):
    side = torch.cuda.Stream()

    def function(x):
        y = x.exp() + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = (y * 2).sin()
            done = side.record_event()
        done.wait()
        return z + y

    x = torch.randn(1 << (10 if stand_in.is_active() else 24))
    assert_same(stoker.compile(function, background=False)(x), function(x))
    assert counted().kernels >= 3 and (counted().calls_compiled, counted().failures) == (1, 0)


def small_network():
    return nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.Dropout(0.3), nn.LayerNorm(40), nn.Linear(40, 3), nn.Tanh())


def test_training_under_cuda_graphs_is_eagers(counted):
    def train(model, call):
        torch.manual_seed(2)
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
        for step in range(14):
            # Late on, two forwards are alive at once.
            outputs = [call(torch.randn(6, 8)) for _ in range(1 + (step > 10))]
            sum(output.square().mean() for output in outputs).backward()
            kept += [*outputs, model[0].weight.grad]
            optimizer.step()
            optimizer.zero_grad()
        return kept, torch.rand(3)

    eager = small_network()
    ours = copy.deepcopy(eager)
    assert_same(train(ours, stoker.compile(ours, mode="reduce-overhead", background=False)), train(eager, eager), 1e-3)
    assert (counted().calls_eager, counted().failures) == (0, 0)


def test_a_call_inside_the_users_own_graph(counted):
    model, x = small_network().eval().requires_grad_(False), torch.randn(6, 8)
    compiled, graph = stoker.compile(model, background=False, mode="reduce-overhead"), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.normal_()
    graph.replay()
    assert_same(y, model(x))
    assert (counted().calls_compiled, counted().failures) == (2, 0)


def test_attention_with_gradients_inside_the_users_own_graph(counted):
    def function(x):
        with_heads = x.sin().view(2, 3, 8, 16)
        return F.scaled_dot_product_attention(with_heads, with_heads, with_heads)

    compiled, graph = stoker.compile(function, background=False), torch.cuda.CUDAGraph()
    x = torch.randn(48, 16, requires_grad=True)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        graph.replay()
        assert_same([y, compiled(x)], [function(x)] * 2)
    assert (counted().calls_compiled, counted().failures) == (2, 0)


def test_a_bad_index_is_a_device_side_assert(processes):
    report = processes.run(
        """
        import json, os, stand_in, stoker, torch
        stand_in.attach()
        lookup = stoker.compile(lambda table, rows: table[rows] * 2, background=False, options={"verify": 0})
        table, rows = torch.ones(4, 3, device="cuda"), torch.tensor([1, 4], device="cuda")
        lookup(table, rows)
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(json.dumps({"error": str(error), "compiled": stoker.stats().calls_compiled}), flush=True)
        os._exit(0)
        """,
        **stand_in.importable(),
    )
    assert "device-side assert" in report["error"] and report["compiled"] == 1


@on_hardware
def test_a_step_does_not_wait_for_the_gpu(counted):
    model, tokens = language_model("gpt2", "cuda"), torch.randint(97, (2, 16))
    compiled = stoker.compile(model, background=False, options={"verify": 0})
    compiled(tokens).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        compiled(tokens).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (counted().calls_compiled, counted().failures) == (2, 0)


@on_hardware
def test_more_elements_than_32_bits_count(counted):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("it needs 12 GiB")
    x = torch.ones(3, 1 << 30, dtype=torch.uint8)
    x[-1, -1] = 9
    y, most = stoker.compile(lambda x: (x + 1, x.amax(1)), background=False, options={"verify": 0})(x)
    assert (y[-1, -2:].tolist(), y.min().item(), most.tolist()) == ([2, 10], 2, [1, 1, 9])
    assert counted().kernels > 0 and counted().calls_compiled == 1


def test_a_triton_launch_stays_in_the_graph(processes):
    pytest.importorskip("triton")
    report = processes.run(
        """
        import json, stoker, torch, triton, triton.language as tl

        @triton.jit
        def double(source, target, count, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)

        def doubled(x):
            y = torch.zeros_like(x)
            double[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](x, y, x.numel(), BLOCK=64)
            return y

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda context, x: doubled(x))
            backward = staticmethod(lambda context, gradient: doubled(gradient.contiguous()))

        def function(x):
            return Double.apply(x.sin()).cos() + doubled(x.detach() + 1)

        compiled = stoker.compile(function, background=False, fullgraph=True)
        for count in (100, 150, 70):
            x = torch.randn(count, device="cpu" if triton.knobs.runtime.interpret else "cuda", requires_grad=True)
            got, want = compiled(x), function(x)
            torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in (got, want)))
        print(json.dumps({"compiled": stoker.stats().calls_compiled}))
        """,
        TRITON_INTERPRET=str(int(stand_in.is_active())),
    )
    assert report["compiled"] == 3
