"""Starts processes cheaply, by forking one that has imported torch and has not touched stoker."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

LONGEST_LIFE = 120


@dataclasses.dataclass
class Child:
    nursery: Nursery
    pid: int
    script: Path

    def wait(self) -> int:
        """Its exit code, which is negative for a signal."""
        self.nursery.children.remove(self.pid)
        return self.nursery.ask({"wait": self.pid})

    def report(self) -> dict[str, Any]:
        """The JSON object on its last line of output, with its `stderr` added."""
        code, errors = self.wait(), self.script.with_suffix(".err").read_text()
        assert code == 0, errors
        return {**json.loads(self.script.with_suffix(".out").read_text().splitlines()[-1]), "stderr": errors}


class Nursery(contextlib.AbstractContextManager["Nursery"]):
    def __init__(self, folder: Path) -> None:
        self.folder, self.started, self.children = folder, 0, set[int]()
        self.faults = folder / "faults.so"
        source = Path(__file__).with_name("faults.c")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", self.faults, "-ldl"], check=True)
        environment = {**os.environ, "LD_PRELOAD": str(self.faults)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, __file__], env=environment, text=True, **pipes)

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def ask(self, request: dict[str, Any]) -> int:
        assert self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def start(self, source: str, folder: Path, environment: dict[str, str]) -> Child:
        self.started += 1
        script = self.folder / f"{self.started}.py"
        script.write_text(source)
        environment = {**environment, "LD_PRELOAD": str(self.faults)}
        pid = self.ask({"script": str(script), "folder": str(folder), "environment": environment})
        self.children.add(pid)
        return Child(self, pid, script)

    def kill_children(self) -> None:
        while self.children:
            os.kill(pid := self.children.pop(), signal.SIGKILL)
            self.ask({"wait": pid})


def become(script: str, folder: str, environment: dict[str, str]) -> None:
    for descriptor, suffix in (1, ".out"), (2, ".err"):
        with Path(script).with_suffix(suffix).open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[0], sys.dont_write_bytecode = folder, True
    # A child that hangs is ended by this signal, and first shows where it was.
    faulthandler.register(signal.SIGUSR1, chain=True)
    runpy.run_path(script, run_name="__main__")


def serve() -> None:
    import torch.utils.checkpoint

    # Its first use takes seconds to import more of torch.
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
    # Exit then skips collecting torch's objects, which would copy every page that holds one.
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        if pid := request.get("wait"):
            deadline = time.monotonic() + LONGEST_LIFE
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                time.sleep(0.01)
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGUSR1)
            print(os.waitstatus_to_exitcode(ended[1]), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            return become(**request)


if __name__ == "__main__":
    serve()
