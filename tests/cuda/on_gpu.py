"""Runs every check that needs a GPU, and then the benchmark, from an installed stoker and within ten minutes.

A part that reaches its limit is stopped, and counts as failed. Reports and the random numbers go to the given folder.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECK_SECONDS, BENCHMARK_SECONDS = 200, 370
CHECKS = {
    "results": "-m pytest -q -p no:cacheprovider tests/cuda/check_results.py",
    "cases": "tests/cuda/run_cases.py tests/conformance/gpu --jobs 2",
    "random": "tests/cuda/record_random.py",
}
BENCHMARK = "benchmarks/gpu/run.py kernel_.*,small_policy train_gpt2,infer_bert"


def start(name: str, arguments: list[str], folder: Path) -> subprocess.Popen[bytes]:
    with (folder / f"{name}.txt").open("w") as report:
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=ROOT, stdout=report, stderr=subprocess.STDOUT, start_new_session=True)


def finish(name: str, process: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        verdict = "failed" if process.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    print(f"{name}: {verdict}", flush=True)
    return verdict == "passed"


def main(folder: Path) -> int:
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        print("torch finds no GPU. `make test-cuda` needs none.")
        return 1
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + CHECK_SECONDS
    checks = {name: start(name, arguments.split(), folder) for name, arguments in CHECKS.items()}
    passed = [finish(name, process, deadline) for name, process in checks.items()]
    benchmark = start("benchmark", [*BENCHMARK.split(), "--json", str(folder / "benchmark.json")], folder)
    passed.append(finish("benchmark", benchmark, time.monotonic() + BENCHMARK_SECONDS))
    print((folder / "benchmark.txt").read_text(), f"The reports are in {folder}.", sep="\n")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
