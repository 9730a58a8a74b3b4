"""Runs the checks of the CUDA back end that need only an installed stoker, side by side."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import stand_in

HERE = Path(__file__).parent


def pytest(*files: str, **environment: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "pytest", "-q", "-rsP", "-p", "no:cacheprovider", *sys.argv[1:]]
    return subprocess.Popen([*command, *(HERE / file for file in files)], env={**os.environ, **environment})


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        for_real = pytest("check_builds.py", "check_results.py")
        on_stand_in = pytest("check_results.py", "check_driver.py", **stand_in.build(Path(folder)))
        return max(abs(for_real.wait()), abs(on_stand_in.wait()))


if __name__ == "__main__":
    sys.exit(main())
