"""Installs the wheel, the sdist and the git URL of HEAD into new environments elsewhere, and runs the demo in each.

`MATURIN_PEP517_ARGS="--profile dev"` makes the three builds quicker.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Nothing may lead back to the checkout. The builds share only what they compile of other people's crates.
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYO3_", "STOKER_"))}
VARIABLES.setdefault("CARGO_TARGET_DIR", str(ROOT / "target/packaging"))

TYPED_USE = """
import stoker
def double(x: int) -> int: return 2 * x
count: int = stoker.compile(double)(stoker.stats().graphs)
"""


def run(folder: Path, *command: str | Path, **variables: str) -> str:
    done = subprocess.run(command, cwd=folder, env=VARIABLES | variables, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout


def check(source: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = folder / "venv/bin/python"
        run(folder, "uv", "venv", "--seed", "--python", sys.executable, "venv")
        # uv links torch's gigabytes from its cache, where pip would unpack them each time.
        demo_needs = ["torch", "transformers", "tqdm", "--constraint", ROOT / "requirements-dev.txt"]
        run(folder, "uv", "pip", "install", "--python", python, *demo_needs)
        run(folder, python, "-m", "pip", "install", "--no-cache-dir", source)

        run(folder, sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "-c", TYPED_USE)
        shutil.copy(ROOT / "examples/train_gpt2.py", folder)
        settings = {"STOKER_CACHE_DIR": str(folder / "cache"), "STOKER_BACKGROUND": "0"}
        report = run(folder, folder / "venv/bin/stoker", "run", "train_gpt2.py", "--steps", "3", **settings)
        if "compiled:    3 steps" not in report:
            sys.exit(f"{report}\nThe demo did not run compiled after installing {source}")
        print(f"{source}: {report.splitlines()[-1]}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        run(ROOT, "uv", "build", "--sdist", "--wheel", "--python", sys.executable, "--out-dir", name)
        (wheel,), (sdist,) = Path(name).glob("*.whl"), Path(name).glob("*.tar.gz")
        for source in wheel, sdist, f"git+{ROOT.as_uri()}":
            check(str(source))


if __name__ == "__main__":
    main()
