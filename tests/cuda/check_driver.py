"""The calls that reach the stand-in for the driver. It refuses a wrong context, stream, argument or launch size."""

from __future__ import annotations

import functools
import json
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import stand_in
import stoker
import torch
from conftest import assert_same, observe
from torch import nn

stand_in.attach()
pytestmark = pytest.mark.skipif(not stand_in.is_active(), reason="it needs the stand-in: see run.py")

UNVERIFIED = {"background": False, "options": {"verify": 0}}


def calls(action):
    """What `action` asks of the driver and the runtime."""
    stand_in.take_log()
    action()
    log = stand_in.take_log()
    assert not of_kind(log, "refused")
    return log


def of_kind(log, *kinds):
    return [call for call in log if call["kind"] in kinds]


def kinds(log):
    return {call["kind"] for call in log}


def places(log):
    return [(int(call["device"]), int(call["stream"])) for call in of_kind(log, "launch")]


def wave(x):
    return (x.sin() * 2).softmax(-1)


def test_launches_go_to_the_tensors_device_and_the_current_stream():
    compiled = stoker.compile(wave, **UNVERIFIED)
    for device in (0, 1):
        x, side = torch.randn(4, 50, device=device, requires_grad=True), torch.cuda.Stream(device)
        assert places(calls(lambda x=x: compiled(x))) == [(device, 0)]
        assert torch.cuda.current_device() == 0
        with torch.cuda.stream(side):
            y = compiled(x).sum()
        # Autograd's own thread runs this, on the forward's stream.
        assert places(calls(y.backward)) == [(device, side.cuda_stream)]


def test_a_new_thread_has_no_context_of_its_own():
    compiled, x, results = stoker.compile(wave, **UNVERIFIED), torch.randn(4, 50, device="cuda"), []
    compiled(x)
    thread = threading.Thread(target=lambda: results.append(compiled(x)))
    assert places(calls(lambda: (thread.start(), thread.join()))) == [(0, 0)]
    assert_same(results, [wave(x)])


def test_only_the_verified_calls_wait_for_the_gpu():
    compiled, x = stoker.compile(wave, background=False), torch.randn(4, 50, device="cuda", requires_grad=True)
    waited = ["synchronise" in kinds(calls(lambda: compiled(x).sum().backward())) for _ in range(4)]
    assert waited == [True, True, False, False]


def test_a_wrong_kernel_is_caught_before_it_is_used(counted, monkeypatch):
    from stand_in.gpu_only import GPU_ONLY

    x = torch.randn(4, 50, device="cuda")
    monkeypatch.setitem(GPU_ONLY, "sin", torch.cos)
    with pytest.warns(stoker.StokerWarning, match="differs from ATen"):
        assert_same(stoker.compile(wave, background=False)(x), wave(x))
    assert (counted().calls_compiled, counted().failures) == (0, 1)


def test_a_wrong_gradient_is_caught_though_it_is_small(counted, monkeypatch):
    from stand_in.gpu_only import GPU_ONLY

    def function(x, y):
        return x * 1000 + y.tanh() / 4

    args = [torch.randn(4, 50, device="cuda", requires_grad=True) for _ in range(2)]
    monkeypatch.setitem(GPU_ONLY, "tanh_backward", lambda gradient, y: -gradient * (1 - y * y))
    with pytest.warns(stoker.StokerWarning, match="differs from ATen: in gradient"):
        stoker.compile(function, background=False)(*args)


@pytest.mark.parametrize("draws_as_known", [True, False])
def test_dropout_is_drawn_in_kernels_only_if_eager_agrees(draws_as_known, monkeypatch):
    from stand_in.gpu_only import GPU_ONLY
    from stoker import _dropout

    if not draws_as_known:
        monkeypatch.setitem(GPU_ONLY, "native_dropout", torch.native_dropout)
    monkeypatch.setattr(_dropout, "offset_step", functools.cache(_dropout.offset_step.__wrapped__))

    def function(x):
        return nn.functional.dropout(x, 0.25) + 1

    compiled, x, saved = stoker.compile(function, **UNVERIFIED), torch.randn(40, 64, device="cuda").requires_grad_(), []
    with torch.device("cuda"):
        assert_same(observe(compiled, x), observe(function, x))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        compiled(x)
    assert saved == [1 if draws_as_known else x.numel()]


def test_a_list_of_tensors_is_one_launch():
    weights = [nn.Parameter(torch.randn(count, device="cuda")) for count in (5, 4099, 64, 2048, 300) * 14]
    optimizer = torch.optim.AdamW(weights)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    step = stoker.compile(lambda: optimizer.step(), **UNVERIFIED)
    step()
    # The arguments for so many fill more than one list.
    assert len(of_kind(calls(step), "launch")) == 2


def test_a_background_build_leaves_the_gpu_alone(counted):
    compiled, x = stoker.compile(lambda x: x.cos() * 3, options={"verify": 0}), torch.randn(77, device="cuda")
    assert kinds(calls(lambda: (compiled(x), stoker.wait()))) == set()
    assert counted().local_builds == 1
    assert [call["kind"] for call in of_kind(calls(lambda: compiled(x)), "load", "launch")] == ["load", "launch"]
    assert kinds(calls(lambda: compiled(x))) == {"launch"}


def network():
    return nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 3), nn.Tanh()).cuda()


def test_a_steady_step_is_two_replays():
    model, side, batches = network(), torch.cuda.Stream(), []
    compiled = stoker.compile(model, mode="reduce-overhead", background=False)

    def step():
        batches.append(torch.randn(6, 8, device="cuda"))
        compiled(batches[-1]).sum().backward()

    with torch.cuda.stream(side):
        assert len(of_kind(calls(lambda: [step() for _ in range(12)]), "capture")) <= 3
        steady = of_kind(calls(step), "launch", "replay", "capture", "synchronise")
    assert [(call["kind"], int(call["stream"])) for call in steady] == [("replay", side.cuda_stream)] * 2


def test_a_whole_step_with_a_scheduled_rate_is_one_replay():
    def train(wrap):
        torch.manual_seed(4)
        model, logs = network(), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @wrap
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for x in torch.randn(12, 6, 8, device="cuda"):
            logs.append(calls(functools.partial(step, x)))
            schedule.step()
        return optimizer.state_dict(), list(model.parameters()), logs[-1]

    *got, log = train(lambda step: stoker.compile(step, mode="reduce-overhead", **UNVERIFIED))
    assert_same(got, list(train(lambda step: step)[:2]), 1e-3)
    assert [call["kind"] for call in log] == ["upload", "replay"]


def test_each_plan_records_on_a_stream_of_its_own_in_order_with_the_callers():
    model, x = network().requires_grad_(False), torch.randn(6, 8, device="cuda")
    compiled = stoker.compile(model, mode="reduce-overhead", dynamic=False, **UNVERIFIED)
    log = of_kind(calls(lambda: [compiled(x[:rows]) for rows in (4, 6) for _ in range(6)]), "capture", "wait")
    first, second = (call["stream"] for call in of_kind(log, "capture"))
    assert first != second
    wanted = [event for own in (first, second) for event in (("wait", own), ("capture", own), ("wait", "0"))]
    assert [(call["kind"], call["stream"]) for call in log] == wanted


def test_recordings_share_a_pool_and_keep_off_what_is_on_loan():
    def pools():
        return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}

    model, before = network(), pools() | {(0, 0)}
    compiled = stoker.compile(model, mode="reduce-overhead", dynamic=True, **UNVERIFIED)

    def gradients(call, batches):
        """Every forward comes before the first backward."""
        losses = [call(x).square().sum() for x in batches]
        for loss in losses:
            loss.backward()
        found = [parameter.grad.clone() for parameter in model.parameters()]
        model.zero_grad()
        return found

    for sizes in [[9]] * 7 + [[5]] * 7 + [[5, 9], [9, 5]] * 4:
        batches = [torch.randn(rows, 8, device="cuda") for rows in sizes]
        assert_same(gradients(compiled, batches), gradients(model, batches))
    assert "replay" in kinds(calls(lambda: gradients(compiled, batches)))
    # One is for the forwards, and one for the backwards.
    assert len(pools() - before) == 2


def test_gradients_are_lent_and_never_overwritten():
    model, x = network(), torch.randn(6, 8, device="cuda")
    compiled, weight = stoker.compile(model, mode="reduce-overhead", **UNVERIFIED), model[0].weight

    def step(call, scale):
        model.zero_grad()
        (call(x) * scale).sum().backward()
        return weight.grad

    def is_in_a_pool(tensor):
        pooled = (segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] != (0, 0))
        return any(0 <= tensor.data_ptr() - segment["address"] < segment["total_size"] for segment in pooled)

    for _ in range(10):
        step(compiled, 1)
    kept = [step(compiled, scale) for scale in range(1, 9)]
    assert is_in_a_pool(kept[0]) and not is_in_a_pool(kept[-1])
    assert kinds(calls(lambda: step(compiled, 1))) == {"replay"}
    assert_same(kept, [step(model, scale) for scale in range(1, 9)])


def test_a_failed_capture_is_reported(monkeypatch):
    def refuse(_):
        raise RuntimeError("no capture today")

    monkeypatch.setattr("stoker._cuda.Recorder.begin", refuse)
    model, x = network().requires_grad_(False), torch.randn(6, 8, device="cuda")
    compiled = stoker.compile(model, mode="reduce-overhead", **UNVERIFIED)
    with pytest.warns(stoker.StokerWarning, match="no capture today") as caught:
        assert_same([compiled(x) for _ in range(9)], [model(x)] * 9)
    assert len(caught) == 1


def test_a_graph_follows_a_parameter_that_moves_and_writes_in_place():
    model, state = network().requires_grad_(False), torch.zeros(6, 3, device="cuda")
    compiled, total = stoker.compile(lambda x: state.add_(model(x)) * 2, mode="reduce-overhead", **UNVERIFIED), 0
    x, replays, old = torch.randn(6, 8, device="cuda"), [], model[0].weight.data
    for step in range(12):
        if step == 6:
            model[0].weight.data = old + 1
        replays.append("replay" in kinds(calls(lambda: compiled(x))))
        total = total + model(x)
        assert_same(state, total)
    assert replays[5] and not replays[6] and replays[-1]


@pytest.mark.parametrize("middle", [lambda y: y[y[:, 0] > -2], lambda y: y.cpu().cumsum(0).cuda()])
def test_the_stretches_around_a_step_that_waits_are_replayed(middle):
    first, second = network(), nn.Sequential(nn.Linear(3, 8), network()).cuda()
    parameters = [*first.parameters(), *second.parameters()]

    def function(x):
        y = first(x)
        return y, second(middle(y)) + y.sum()

    def step(call, x):
        results = call(x)
        results[1].square().sum().backward()
        gradients = [parameter.grad.clone() for parameter in parameters]
        first.zero_grad(), second.zero_grad()
        return [result.detach() for result in results], gradients

    compiled = stoker.compile(function, mode="reduce-overhead", fullgraph=True, **UNVERIFIED)
    batches = torch.randn(12, 6, 8, device="cuda")
    assert_same([step(compiled, x) for x in batches], [step(function, x) for x in batches])
    log = of_kind(calls(lambda: compiled(batches[0])), "replay", "capture")
    assert [call["kind"] for call in log] == ["replay", "replay"]


def test_products_are_called_without_python():
    from stand_in.operators import native_products

    def function(x, weight, bias):
        y = nn.functional.linear(x[1:], weight, bias).tanh() @ weight
        return torch.addmm(bias, y, weight.t(), beta=2), y.view(2, 3, 8) @ y.view(2, 8, 3)

    args = [torch.randn(shape, device="cuda") for shape in ((7, 8), (5, 8), (5,))]
    native_products.clear()
    assert_same(stoker.compile(function, **UNVERIFIED)(*args), function(*args))
    assert native_products == {"addmm": 1, "mm": 1, "bmm": 1}


TRAINER = """
    import json, os, stand_in, stoker, torch
    stand_in.attach()
    compiled = stoker.compile(lambda x: x.exp() + 5, background=False)
    for device in os.environ["DEVICES"]:
        x = torch.randn(9, device=int(device))
        torch.testing.assert_close(compiled(x), x.exp() + 5)
    stoker.wait()
    stats = stoker.stats()
    print(json.dumps({"counts": [stats.calls_compiled, stats.traces, stats.local_builds, stats.remote_builds]}))
"""


def test_cubins_are_cached_by_architecture(processes):
    assert processes.run(TRAINER, DEVICES="0", **stand_in.importable())["counts"] == [1, 1, 1, 0]
    assert processes.run(TRAINER, DEVICES="01", **stand_in.importable())["counts"] == [2, 1, 1, 0]


def test_a_gpu_that_is_too_new_gets_one_plain_notice(processes):
    script = """
        import json, warnings, stand_in, stoker, torch
        stand_in.attach()
        x = torch.randn(9, device=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for function in (lambda x: x.exp() + 5, lambda x: x.sin() + 5):
                torch.testing.assert_close(stoker.compile(function, background=False)(x), function(x))
        print(json.dumps({"notices": [str(one.message) for one in caught if one.category is stoker.StokerWarning]}))
    """
    (notice,) = processes.run(script, STAND_IN_FUTURE="1", **stand_in.importable())["notices"]
    assert "no kernels for this GPU" in notice and "sm_250" in notice and "bug" not in notice


@pytest.mark.skipif(not shutil.which("valkey-server"), reason="it needs valkey-server")
def test_a_worker_builds_cubins(processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    fleet = {"STOKER_QUEUE_URL": f"redis://127.0.0.1:{port}", "STOKER_SECRET": "a secret for this test alone"}
    started = []
    try:
        for command, when_ready in (
            (["valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], "Ready to accept"),
            ([sys.executable, "-m", "stoker._cli", "worker"], "sm_90"),
        ):
            options = {"env": processes.environment | fleet, "cwd": processes.folder, "text": True}
            started.append(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
            assert any(when_ready in line for line in started[-1].stdout)
        assert processes.run(TRAINER, DEVICES="1", **fleet, **stand_in.importable())["counts"] == [1, 1, 0, 1]
    finally:
        for process in reversed(started):
            process.kill()
            process.wait()


def test_doctor_names_the_gpus(processes):
    command = [sys.executable, "-m", "stoker._cli", "doctor", "--json"]
    checks = json.loads(subprocess.run(command, env=processes.environment, capture_output=True, check=True).stdout)
    (cuda,) = (check for check in checks if check["subject"] == "cuda")
    assert cuda["status"] == "ok" and "sm_80, sm_90" in cuda["finding"]
