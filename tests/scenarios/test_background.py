"""Compiling beside a running job."""

import json

import pytest


def test_training_starts_eagerly_and_ends_compiled(lab, eager_losses):
    report = lab.job()
    assert report["losses"] == eager_losses
    assert report["calls_eager"] >= 1 and report["calls_compiled"] >= 6
    assert report["graphs"] == 1 and report["kernels"] > 0 and report["failures"] == 0


def test_swap_after_repeats_bit_for_bit_whatever_the_cache_holds(lab, eager_losses):
    cold, warm = (lab.job("--options", json.dumps({"swap_after": 3}), "--no-wait") for _ in range(2))
    assert cold["losses"] == eager_losses
    assert cold["losses"] == warm["losses"]
    assert cold["calls_eager"] == warm["calls_eager"] == 3


def test_loader_workers_fork_while_a_compile_is_in_flight(lab, eager_losses):
    report = lab.job("--loader-workers", "2")
    assert report["losses"] == eager_losses and report["calls_compiled"] >= 6


def test_the_peer_is_never_imported(lab):
    [report] = lab.script("""
        import json, sys, torch, stoker
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
        compiled = stoker.compile(model, background=False)
        for rows in (4, 6, 9):
            compiled(torch.randn(rows, 8)).square().sum().backward()
        peers = [name for name in ("torch._dynamo", "torch._inductor", "triton", "sympy") if name in sys.modules]
        print(json.dumps({"peers": peers, "compiled": stoker.stats().calls_compiled}))
    """)
    assert report["peers"] == [] and report["compiled"] == 3


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_train_as_eager_does(lab, parallel):
    wanted, reports = lab.ranks("--parallel", parallel, "--eager"), lab.ranks("--parallel", parallel)
    assert len(reports) == 2
    for want, report in zip(wanted, reports, strict=True):
        assert report["losses"] == pytest.approx(want["losses"], rel=1e-3)
        assert report["calls_compiled"] >= 6 and report["kernels"] > 0 and report["failures"] == 0


def test_memory_is_flat_over_a_long_run(lab):
    [report] = lab.script("""
        import json, psutil, torch, stoker
        model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
        compiled, sizes = stoker.compile(model, background=False), []
        for step in range(60_000):
            loss = compiled(torch.randn(2 + step % 97, 16)).sum()
            if step % 3:
                loss.backward()
            if step % 10_000 == 9_999:
                sizes.append(psutil.Process().memory_info().rss >> 20)
        print(json.dumps({"sizes": sizes, "eager": stoker.stats().calls_eager}))
    """)
    assert report["sizes"][-1] - report["sizes"][0] <= 4 and report["eager"] == 0
