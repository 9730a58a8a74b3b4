"""Every kernel of the benchmark workloads builds with the real NVRTC, and spills nothing. It needs no GPU.

The workloads are traced on the CPU, and their graphs are lowered as if they were on a GPU.
"""

from __future__ import annotations

import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import stoker
import torch
from stoker import _native

WORKLOADS = Path(__file__).resolve().parents[2] / "benchmarks/workloads.py"
BATCH = 48
USAGE = re.compile(r"Function properties for (kernel_\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads", re.S)


def traced(target):
    return stoker.compile(target, backend="eager", background=False)


def workloads():
    """By name, a function that traces it."""

    def run(workload):
        step = workload.build(traced)
        for index in range(workload.period):
            step(index)

    standard = runpy.run_path(str(WORKLOADS))["WORKLOADS"]
    return {name: lambda workload=workload: run(workload) for name, workload in standard.items()}


@pytest.fixture(scope="module")
def sources():
    functions = {}
    for dtype in (torch.float32, torch.bfloat16):
        for name, trace in workloads().items():
            stoker.reset()
            torch.set_default_dtype(dtype)
            try:
                trace()
            finally:
                torch.set_default_dtype(torch.float32)
            prelude, own = _native.cuda_source()
            assert own, name
            assert dtype == torch.float32 or any("bf16" in function for function in own.values()), name
            functions |= own
    return prelude, functions


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_kernel_builds_without_spills(sources, architecture):
    prelude, functions = sources
    texts = list(functions.values())
    batches = [prelude + "".join(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        report = "".join(pool.map(lambda source: _native.cuda_build_report(source, architecture), batches))
    spilled = {name: int(stores) + int(loads) for name, stores, loads in USAGE.findall(report)}
    assert spilled == dict.fromkeys(functions, 0)
    registers = sorted(map(int, re.findall(r"Used (\d+) registers", report)))
    middle, most = registers[len(registers) // 2], registers[-1]
    print(f"sm_{architecture}: {len(spilled)} kernels, no spills, {middle} registers at the median and {most} at most")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_doctor_says_what_is_missing(processes):
    command = [sys.executable, "-m", "stoker._cli", "doctor", "--json"]
    checks = json.loads(subprocess.run(command, env=processes.environment, capture_output=True, check=True).stdout)
    (cuda,) = (check for check in checks if check["subject"] == "cuda")
    assert cuda["status"] == "off" and cuda["finding"].startswith("no GPU can be used: ")
