"""Runs the tests on other Pythons and other releases of torch, each in an environment of its own under target/matrix.

Interpreters come from conda-forge, through micromamba. The conformance cases run too.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
CONFORMANCE = ROOT / "tests/conformance/run.py"

# `make test` covers the pair of Python 3.11 and the newest torch, and each of these changes one of the two.
PYTHONS = [f"python-3.{minor}" for minor in range(12, 16)]
TORCHES = [f"torch-2.{minor}" for minor in range(11, 16)]
FREE_THREADED = "python-3.14t"

QUICK_TESTS = [
    f"tests/test_{name}.py" for name in ("pythons", "torches", "resume", "guards", "class_statements", "autograd")
]
PACKAGES_OF_CASES = ["torchvision", "timm"]

# Every interpreter's build writes the same file.
building = threading.Lock()


class Entry:
    def __init__(self, name: str) -> None:
        self.name, (self.kind, self.version) = name, name.split("-")
        self.folder = TARGET / "matrix" / name
        self.python = self.folder / "venv/bin/python"
        self.log = self.folder / "log.txt"

    def run(self, *command: str | Path, **variables: str) -> None:
        environment = os.environ | {"PYTHONPATH": str(ROOT / "python"), "OMP_WAIT_POLICY": "passive"} | variables
        # uv installs no bytecode, and without it every process would compile torch's sources again.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with self.log.open("a") as log:
            subprocess.run(command, cwd=ROOT, env=environment, stdout=log, stderr=log, check=True)

    def install(self) -> None:
        base = Path(sys.executable)
        if self.kind == "python":
            prefix, base = self.folder / "conda", self.folder / "conda/bin/python"
            package = "python-freethreading" if self.name == FREE_THREADED else "python"
            if not base.exists():
                wanted = f"{package}={self.version.removesuffix('t')}"
                self.run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "-c", "conda-forge", wanted)
        self.run("uv", "venv", "--quiet", "--allow-existing", "--python", base, self.folder / "venv")
        lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
        packages = [line for line in lines if line and not line.startswith("#")] + PACKAGES_OF_CASES
        if self.kind == "torch":
            packages = [f"torch=={self.version}.*" if line.startswith("torch==") else line for line in packages]
        if self.name == FREE_THREADED:
            packages = [line for line in packages if line.startswith(("torch==", "pytest", "numpy"))]
        self.run("uv", "pip", "install", "--quiet", "--python", self.python, *packages)

    def build(self) -> None:
        """Puts a debug build beside the extension of `make build`, which serves every torch."""
        ask = [str(self.python), "-c", "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))"]
        extension = ROOT / "python/stoker" / f"_native{subprocess.check_output(ask, text=True).strip()}"
        with building:
            variables = {"PYO3_PYTHON": str(self.python), "PYO3_BUILD_EXTENSION_MODULE": "1"}
            self.run("cargo", "build", "--quiet", "--locked", "--package=stoker-python", "--features=tls", **variables)
            extension.unlink(missing_ok=True)
            shutil.copy(TARGET / "debug/lib_native.so", extension)

    def test(self, quick: bool) -> None:
        pytest = [self.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--disable-warnings"]
        if self.name == FREE_THREADED:
            self.run(*pytest, "tests/test_unknown_versions.py", "-k", "python")
            return
        self.run(*pytest, *(QUICK_TESTS if quick else []))
        self.run(self.python, CONFORMANCE)

    def passes(self, quick: bool) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        try:
            self.install()
            if self.name in PYTHONS:
                self.build()
            self.test(quick)
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            print(f"{self.log.read_text()}{self.name} failed: {error}", flush=True)
            return False
        print(f"{self.name} passed: {self.log.read_text().splitlines()[-1]}", flush=True)
        return True


def main() -> int:
    known = [*PYTHONS, FREE_THREADED, *TORCHES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument(
        "--quick", action="store_true", help="of the project's own tests, only those closest to the host"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(lambda name: Entry(name).passes(options.quick), options.names or known))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
