"""Runs the checks of the CUDA back end that need only an installed stoker, two at a time."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import stand_in

HERE = Path(__file__).parent
#: The emulation takes minutes over tensors of millions of elements.
SMALL_CASES = "^(?!.*(offsets_past_two_billion|history_shifted_in_place))"


def pytest(*files: str) -> list[str | Path]:
    return ["-m", "pytest", "-q", "-rsP", "-p", "no:cacheprovider", *sys.argv[1:], *(HERE / file for file in files)]


def run(arguments: list[str | Path], environment: dict[str, str]) -> int:
    command, output = [sys.executable, *arguments], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=os.environ | environment, text=True, **output)
    print(done.stdout, flush=True)
    return abs(done.returncode)


def main() -> int:
    cases = [HERE / "run_cases.py", HERE.parent / "conformance/gpu", "--jobs", "1", "--timeout", "180"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        checks = [pool.submit(run, pytest("check_builds.py", "check_results.py"), {})]
        machine = stand_in.build(Path(folder))
        for arguments in (pytest("check_results.py"), pytest("check_driver.py"), [*cases, "-k", SMALL_CASES]):
            checks.append(pool.submit(run, arguments, machine))
        return max(check.result() for check in checks)


if __name__ == "__main__":
    sys.exit(main())
