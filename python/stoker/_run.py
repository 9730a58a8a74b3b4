"""`stoker run`: runs a script as `python` would, with `torch.compile` routed to stoker."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from stoker._install import install

USAGE = "usage: stoker run SCRIPT [ARGS...]\n       stoker run -m MODULE [ARGS...]"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-m", module, *rest]:
            sys.argv, sys.path[0] = [module, *rest], str(Path.cwd())
            install()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                raise SystemExit(f"stoker run: there is no file {script}")
            sys.argv, sys.path[0] = list(arguments), str(Path(script).resolve().parent)
            install()
            runpy.run_path(script, run_name="__main__")
        case _:
            raise SystemExit(USAGE)
