"""The cache across real processes. storage/tests and workers/tests hold the faults that need no torch."""

from __future__ import annotations

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conftest import Processes, QuickProcesses

LIBRARY = """
    import torch

    def activation(x):
        return torch.tanh(x * 2.0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)

        def forward(self, x):
            return (self.second(activation(self.first(x))).exp() + 1).log().sum()
"""
STEP = """
    import json, os, torch, library, stoker
    torch.manual_seed(os.getpid())
    model, x = library.Model(), torch.randn(5, 8)
    compiled = stoker.compile(model, fullgraph=True, background=False, on_miss=os.environ.get("ON_MISS", "compile"))
    got, want = compiled(x), model(x)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (got, want)]
    torch.testing.assert_close((got, gradients[0]), (want, gradients[1]))
    stoker.wait()
    stats = stoker.stats()
    assert (stats.calls_compiled, stats.failures) == (1, 0), stats
    print(json.dumps({"traces": stats.traces, "builds": stats.local_builds}))
"""
SILENT_HIT = {"traces": 0, "builds": 0, "stderr": ""}


def command(processes: Processes, *arguments: str, **environment: str) -> None:
    words = [sys.executable, "-m", "stoker._cli", *arguments]
    subprocess.run(words, cwd=processes.folder, env=processes.environment | environment, check=True)


def test_a_restart_hits_until_an_edit_which_rebuilds_only_its_kernels(quick: QuickProcesses) -> None:
    library = quick.write("library.py", LIBRARY)
    cold = quick.run(STEP)
    assert cold["traces"] == 1 and cold["builds"] > 0

    command(quick, "cache", "export", "plans.bundle")
    server = {"STOKER_CACHE_DIR": str(quick.folder / "server"), "CC": "/nonexistent"}
    command(quick, "cache", "import", "plans.bundle", **server)
    assert quick.run(STEP, ON_MISS="raise", **server) == SILENT_HIT

    date = library.stat().st_mtime_ns
    quick.write("library.py", LIBRARY.replace("torch.tanh(", "torch.sin( "))
    os.utime(library, ns=(date, date))
    edited = quick.run(STEP)
    assert edited["traces"] == 1 and 0 < edited["builds"] < cold["builds"]


def test_a_cache_with_every_file_damaged_heals_with_one_warning(quick: QuickProcesses) -> None:
    quick.write("library.py", LIBRARY)
    quick.run(STEP)
    chance = random.Random(0)
    for path in sorted((quick.folder / "cache").rglob("*")):
        if path.is_file() and (contents := bytearray(path.read_bytes())):
            contents[chance.randrange(len(contents))] ^= 0x10
            path.write_bytes(contents)
    assert quick.run(STEP)["stderr"].count("the cache is damaged") == 1
    assert quick.run(STEP) == SILENT_HIT
    command(quick, "cache", "verify")


def test_the_size_limit_holds_when_a_process_ends(quick: QuickProcesses) -> None:
    limit = 60_000
    script = """
        import json, torch, stoker
        for number in range(12):
            stoker.compile(eval(f"lambda x: x.sin() * {number}.5"), background=False)(torch.ones(4))
        stoker.wait()
        print(json.dumps({"builds": stoker.stats().local_builds}))
    """
    builds = quick.run(script, STOKER_CACHE_SIZE=str(limit))["builds"]
    folder = quick.folder / "cache" / "v1"
    records = [path for kind in ("plans", "libraries", "kernels") for path in (folder / kind).rglob("*")]
    assert sum(path.stat().st_size for path in records if path.is_file()) <= limit
    assert 0 < len(list((folder / "kernels").iterdir())) < builds


def test_ctrl_c_during_a_build_leaves_no_process_or_file(processes: Processes) -> None:
    processes.write("library.py", LIBRARY)
    marks, scratch = processes.folder / "marks", processes.folder / "scratch"
    marks.mkdir()
    scratch.mkdir()
    compiler = processes.write("hangs", f'#!/bin/sh\ntouch "{marks}/$$"\nexec sleep 300\n')
    compiler.chmod(0o755)
    environment = processes.environment | {"CC": str(compiler), "TMPDIR": str(scratch)}
    script = processes.write("script.py", "    import signal; signal.signal(2, signal.default_int_handler)" + STEP)
    with subprocess.Popen([sys.executable, script], env=environment, stderr=subprocess.PIPE, text=True) as training:
        while training.poll() is None and not any(marks.iterdir()):
            time.sleep(0.05)
        training.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in training.communicate(timeout=60)[1]
    assert not [mark for mark in marks.iterdir() if Path("/proc", mark.name).exists()]
    assert not [*scratch.iterdir(), *(processes.folder / "cache").glob("v1/leases/*")]
