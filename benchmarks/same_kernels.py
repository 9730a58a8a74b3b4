"""Compares the workloads' schedules and kernels between two builds, to show that a move of code changed nothing.

Each build is a commit, or a folder that holds a built `stoker` package. The second is by default the installed one.
Exit status 1 if anything differs.
"""

from __future__ import annotations

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LINES_SHOWN = 20


def lowered(name: str) -> list[str]:
    import stoker
    import torch
    from workloads import WORKLOADS

    texts: dict[str, None] = {}

    def compile(target: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            report = stoker.explain(target)(*args, **kwargs)
            texts.update(dict.fromkeys(report.schedules + report.kernels))
            return report.result

        return call

    torch.manual_seed(0)
    step = WORKLOADS[name].build(compile)
    for index in range(min(2, WORKLOADS[name].period)):
        step(index)
    return "\n".join(texts).splitlines()


def describe(pattern: str) -> None:
    warnings.simplefilter("ignore")
    import more_workloads  # noqa: F401
    import wide  # noqa: F401
    from workloads import WORKLOADS

    print(json.dumps({name: lowered(name) for name in WORKLOADS if re.search(pattern, name)}))


def package_of(build: str) -> Path:
    if Path(build, "stoker").is_dir():
        return Path(build).resolve()
    commit = subprocess.check_output(["git", "rev-parse", "--short", build], cwd=ROOT, text=True).strip()
    folder = ROOT / "target/commits" / commit
    if not (folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT), cwd=folder)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "built", "."]
        shared_target = {**os.environ, "CARGO_TARGET_DIR": str(folder.parent / "target")}
        subprocess.run(install, cwd=folder, env=shared_target, check=True)
    return folder / "built"


def described(build: str | None, pattern: str) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = {**os.environ, "STOKER_CACHE_DIR": cache, "TRANSFORMERS_VERBOSITY": "error"}
        environment["PYTHONPATH"] = str(package_of(build)) if build else ""
        output = subprocess.check_output([sys.executable, __file__, "--describe", "-k", pattern], env=environment)
    return json.loads(output.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", nargs="?", default="HEAD")
    parser.add_argument("after", nargs="?")
    parser.add_argument("-k", dest="pattern", default="", help="only workloads whose name matches")
    parser.add_argument("--describe", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.describe:
        describe(options.pattern)
        return 0
    before, after = (described(build, options.pattern) for build in (options.before, options.after))
    for name, lines in before.items():
        changes = list(difflib.unified_diff(lines, after[name], lineterm="", n=0))
        print(f"{name:28}{'differs' if changes else 'same':8}{len(lines):>7} lines", *changes[:LINES_SHOWN], sep="\n  ")
    return int(before != after)


if __name__ == "__main__":
    sys.exit(main())
