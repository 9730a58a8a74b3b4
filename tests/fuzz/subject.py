"""A process under test, which answers each line with a line. It is started again after a crash or a hang."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import Any

from fuzz.case import Case, Verdict

# Far more than any case needs, even on a loaded machine.
PATIENCE_SECONDS = 180


class LostError(Exception):
    def __init__(self, outcome: str, detail: str) -> None:
        self.verdict = Verdict(outcome, detail)


class Subject:
    def __init__(self, command: list[str], folder: Path, **environment: str) -> None:
        self.command, self.folder = command, folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("STOKER_", "OTEL_"))}
        self.environment = {**inherited, **environment}
        self.process: subprocess.Popen[bytes] | None = None
        self.log = folder / "stderr"
        self.unread = b""

    def ask(self, request: Any) -> Any:
        if self.process is None:
            self.folder.mkdir(exist_ok=True)
            with self.log.open("w") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
                self.process = subprocess.Popen(
                    self.command, cwd=self.folder, env=self.environment, start_new_session=True, **pipes
                )
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        return self.answer()

    def answer(self) -> Any:
        while b"\n" not in self.unread:
            if not select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]:
                # Python's faulthandler then writes where each thread stands.
                self.process.send_signal(signal.SIGABRT)
                raise self.lost("hang")
            if not (more := self.process.stdout.read(1 << 16)):
                raise self.lost("crash")
            self.unread += more
        line, self.unread = self.unread.split(b"\n", 1)
        return json.loads(line)

    def lost(self, outcome: str) -> LostError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        detail = f"status {self.process.returncode}\n{self.log.read_text(errors='replace')[-3000:]}"
        self.stop()
        return LostError(outcome, detail)

    def judge(self, case: Case, compiled_first: bool = True) -> Verdict:
        """The process answers `null` once eager has survived the case. Only what follows can be stoker's fault."""
        try:
            answer = self.ask({"judge": dataclasses.asdict(case), "compiled_first": compiled_first})
        except LostError as error:
            if compiled_first:
                again = self.judge(case, compiled_first=False)
                return again if again.outcome == "undecided" else error.verdict
            return Verdict("undecided", f"eager: {error.verdict.outcome}, {error.verdict.detail}")
        try:
            return Verdict(**(answer or self.answer()))
        except LostError as error:
            return error.verdict

    def stop(self) -> None:
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
        self.process, self.unread = None, b""
