"""`stoker run`: becomes `python`, with `torch.compile` routed to stoker there and in every Python that it starts."""

from __future__ import annotations

import os
import sys
from pathlib import Path

USAGE = "usage: stoker run SCRIPT [ARGS...]\n       stoker run -m MODULE [ARGS...]"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"]:
            print(USAGE)
            return
        case ["-m", _, *_]:
            pass
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                raise SystemExit(f"stoker run: there is no file {script}")
        case _:
            raise SystemExit(USAGE)
    startup = str(Path(__file__).with_name("_startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    # torchrun starts Python with -u, so that each rank's output comes in time.
    flags = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    os.execv(sys.executable, [sys.executable, *flags, *arguments])
