"""Every form of the kernels of six benchmark workloads builds with the real NVRTC, and spills nothing. It needs no GPU.

The workloads are traced on the CPU, and their graphs are lowered as if they were on a GPU.
"""

from __future__ import annotations

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import stoker
import surveying
import torch

WORKLOADS = Path(__file__).resolve().parents[2] / "benchmarks/workloads.py"


def fill_cache(dtype: torch.dtype, names: list[str]) -> None:
    workloads = runpy.run_path(str(WORKLOADS))["WORKLOADS"]
    torch.set_default_dtype(dtype)
    try:
        for workload in map(workloads.get, names):
            step = workload.build(lambda target: stoker.compile(target, backend="aot_eager", background=False))
            for index in range(workload.period):
                step(index)
    finally:
        torch.set_default_dtype(torch.float32)
    stoker.wait()


@pytest.mark.skipif(not surveying.PROGRAM.exists(), reason="it needs `cargo build -p cuda-survey`")
def test_every_kernel_builds_without_spills(tmp_path):
    fill_cache(torch.float32, ["gpt2_train", "policy_train", "pairwise_energy"])
    fill_cache(torch.bfloat16, ["llama_ragged_train", "norm_swiglu", "capped_cross_entropy"])
    report = surveying.survey(Path(os.environ["STOKER_CACHE_DIR"]), tmp_path, [90])
    assert any("bfloat16" in text for text in report["kernels"].values())
    usages = surveying.usages(report, 90)
    assert {name[: len("kernel_") + 32] for name in usages} == set(report["kernels"])
    log = "".join(build["log"] for build in report["builds"])
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    registers = sorted(usage.registers for usage in usages.values())
    print(f"{len(usages)} functions, {registers[len(registers) // 2]} registers at the median, {registers[-1]} at most")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_doctor_says_what_is_missing(processes):
    command = [sys.executable, "-m", "stoker._cli", "doctor", "--json"]
    checks = json.loads(subprocess.run(command, env=processes.environment, capture_output=True, check=True).stdout)
    (cuda,) = (check for check in checks if check["subject"] == "cuda")
    assert cuda["status"] == "off" and cuda["finding"].startswith("no GPU can be used: ")
