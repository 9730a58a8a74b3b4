"""A job that runs in eager runs, whatever limits, compilers and tools the process has."""

import subprocess
import sys

import pytest
import stoker
import torch
from conftest import assert_same
from torch import nn

CALLS = """
        compiled, x = stoker.compile(lambda x: x.sin() + x.double() ** 2.5, background=False), torch.linspace(0, 3, 64)
        error = max((compiled(x) - x.sin() - x.double() ** 2.5).abs().max().item() for _ in range(2))
        stoker.wait()
        print(json.dumps({"is_right": error < 1e-6, **vars(stoker.stats())}))
"""


@pytest.mark.parametrize(
    ("limit", "used", "flag"),
    [
        ("RLIMIT_AS", "int(open('/proc/self/statm').read().split()[0]) * 4096 + (300 << 20)", "ulimit -v"),
        ("RLIMIT_NOFILE", "len(os.listdir('/proc/self/fd')) + 7", "ulimit -n"),
    ],
)
def test_near_a_limit_calls_run_eagerly_and_say_why(quick, limit, used, flag):
    report = quick.run(f"""
        import json, os, resource, torch, stoker
        resource.setrlimit(resource.{limit}, ({used},) * 2)
        {CALLS}
    """)
    assert report["is_right"] and report["calls_eager"] == 2 and report["stderr"].count(flag) == 1


@pytest.mark.parametrize(
    ("command", "complaint"),
    [('cc -Ofast "$@"', None), ('cc "$@" -ffast-math', "what arithmetic means"), ('cc -x c++ "$@"', None)],
)
def test_the_users_compiler_cannot_change_a_result(quick, command, complaint):
    quick.write("own-cc", f"#!/bin/sh\nexec {command}\n").chmod(0o755)
    report = quick.run(f"\n        import json, torch, stoker{CALLS}", CC=str(quick.folder / "own-cc"))
    assert report["is_right"] and (report["calls_compiled"], report["failures"]) == (2, 0)
    assert complaint in report["stderr"] if complaint else report["stderr"] == ""


def test_kernels_need_no_version_of_libm_and_are_built_again_if_they_do_not_load(quick):
    # The cache takes both for one compiler. The first links to a function that no process has.
    quick.write("lacking.c", "void lacking(void); void (*needed)(void) = lacking;")
    script = f'#!/bin/sh\ncc "$@" $EXTRA && cp kernels.so {quick.folder}\n'
    quick.write("own-cc", script).chmod(0o755)
    source, compiler = f"\n        import json, torch, stoker{CALLS}", str(quick.folder / "own-cc")
    assert "interpreter" in quick.run(source, CC=compiler, EXTRA=str(quick.folder / "lacking.c"))["stderr"]
    report = quick.run(source, CC=compiler)
    assert report["is_right"] and (report["traces"], report["stderr"]) == (0, "") and report["local_builds"]
    needed = subprocess.check_output(["nm", "-Du", quick.folder / "kernels.so"], text=True)
    assert "pow" in needed and "GLIBC" not in needed


@pytest.mark.parametrize("early", ["import stoker", "pass"])
def test_a_child_forked_before_the_first_call_does_not_wait_for_its_parents_threads(processes, early):
    report = processes.run(f"""
        import json, os, signal, torch
        {early}
        torch.ones(1 << 22).add(1).sum()
        def chain(x):
            for _ in range(40):
                x = x * 1.0001 + 0.5
            return x
        if not (child := os.fork()):
            import stoker
            signal.alarm(60)
            stoker.compile(chain, background=False)(torch.ones(30_000))
            os._exit(0)
        print(json.dumps({{"status": os.waitpid(child, 0)[1]}}))
    """)
    assert report["status"] == 0


def test_explaining_a_call_keeps_the_handlers_of_signals(processes):
    report = processes.run("""
        import faulthandler, json, signal, torch, stoker
        signal.signal(signal.SIGUSR1, lambda *_: None)
        faulthandler.register(signal.SIGUSR1)
        stoker.explain(lambda x: x.sin())(torch.ones(1))
        signal.raise_signal(signal.SIGUSR1)
        print(json.dumps({}))
    """)
    assert "most recent call first" in report["stderr"]


def test_anomaly_detection_and_tracers_see_the_users_code(counted):
    def forward(x):
        return x.cos()

    compiled, x, entered = stoker.compile(forward, background=False), torch.ones(2, requires_grad=True), []
    compiled(x)
    with torch.autograd.set_detect_anomaly(True):
        report = stoker.explain(compiled)(x)
    assert "anomaly detection" in report.eager_reasons[0] and report.result.grad_fn.name() == "CosBackward0"
    sys.settrace(lambda frame, *_: entered.append(frame.f_code))
    try:
        compiled(x)
    finally:
        sys.settrace(None)
    assert forward.__code__ in entered and counted().calls_compiled == 1


def test_the_memory_profiler_sees_what_a_plan_allocates():
    compiled, x = stoker.compile(lambda x: (x @ x).sin() @ x, background=False), torch.ones(256, 256)
    compiled(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(x)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert sum(size for size in sizes if size > 0) >= 2 * x.nbytes and sum(sizes) == 0


@pytest.mark.parametrize("first_part_only", [False, True])
def test_a_profiler_range_may_span_a_break(first_part_only):
    def forward(x):
        with torch.profiler.record_function("spanning"):
            y = x.sin()
            if y.sum() > 0:
                y = y * 2
        return y

    compiled, x = stoker.compile(forward, background=first_part_only), torch.ones(2)
    stoker.warm(compiled, x), stoker.wait()
    with torch.profiler.profile() as profile:
        assert_same(compiled(x), x.sin() * 2)
    assert [event.name for event in profile.events()].count("spanning") == 1


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_an_evaluated_encoder_pads_as_eager_does(needs_gradients):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    compiled, x = stoker.compile(model, background=False, fullgraph=needs_gradients), torch.randn(2, 5, 8)
    on_the_right = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(needs_gradients):
        for padding in (on_the_right, on_the_right.flip(1)):
            assert_same(compiled(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


def test_a_plan_that_breaks_does_not_serve_a_call_that_would_not(counted):
    class Doubling:
        def __mul__(self, x):
            return x * 2 if self.gate is None else x * self.gate(x)

    plain, gated = Doubling(), Doubling()
    plain.gate, gated.gate = None, torch.compiler.disable(lambda x: 3)
    compiled = stoker.compile(lambda x, factor: (factor * x.sin()).cos(), background=False)
    assert stoker.explain(compiled)(torch.ones(1), gated).breaks
    assert not stoker.explain(compiled)(torch.ones(1), plain).breaks
