"""Puts a graph break into words."""

from __future__ import annotations

import dataclasses
import linecache
import os
import sys


@dataclasses.dataclass(frozen=True)
class Break:
    """A place where tracing stopped. `file` and `line` are those of the user's innermost frame."""

    code: str
    explanation: str
    hint: str
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return self.text


def describe(code: str, explanation: str, hint: str, stack: list[tuple[str, int, str]]) -> Break:
    """`stack` is outermost first."""
    own = [frame for frame in stack if not _is_plumbing(frame[0])] or stack
    file, line, _ = own[-1] if own else ("", 0, "")
    lines = [f"{code}: {explanation}"]
    # torch's frames between the user's say nothing, but the one that stopped the trace does.
    for frame in own + [frame for frame in stack[-1:] if frame not in own]:
        lines.append('  File "{}", line {}, in {}'.format(*frame))
        if source := linecache.getline(frame[0], frame[1]).strip():
            lines.append(f"    {source}")
    if hint:
        lines.append(f"  Hint: {hint}")
    return Break(code, explanation, hint, file, line, "\n".join(lines))


def _is_plumbing(file: str) -> bool:
    folders = tuple(os.path.join(sys.modules[name].__path__[0], "") for name in ("torch", "stoker"))
    in_standard_library = file.startswith(os.path.dirname(os.__file__)) and "-packages" not in file
    return in_standard_library or file.startswith((*folders, "<frozen "))
