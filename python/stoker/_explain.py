"""`explain`: what became of one call."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker import _native
from stoker._api import bound_native
from stoker._breaks import Break
from stoker._options import Options
from stoker._report.steps import Program, programs_of


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for a summary, or `write_html` for all of it."""

    result: Any
    compiled: bool
    graphs: list[str]
    breaks: list[Break]
    guards: list[str]
    schedules: list[str]
    kernels: list[str]
    recompiles: list[str]
    eager_reasons: list[str]
    programs: list[Program] = dataclasses.field(default_factory=list)
    name: str = "call"

    def __repr__(self) -> str:
        counts = f"graphs: {len(self.graphs)}, breaks: {len(self.breaks)}, kernels: {len(self.kernels)}"
        return f"<{'Compiled' if self.compiled else 'Eager'} call. {counts}, guards: {len(self.guards)}>"

    def __str__(self) -> str:
        from stoker._report.text import summary

        return summary(self)

    def html(self) -> str:
        """One page that needs no other file, no network and no script."""
        from stoker._report.page import page

        return page(self)

    def write_html(self, path: str | os.PathLike[str]) -> Path:
        Path(path).write_text(self.html(), encoding="utf-8", errors="backslashreplace")
        return Path(path)


def explain(target: Callable[..., Any]) -> Callable[..., Explanation]:
    """`explain(f)(*args)` makes the call, waiting for every plan that it needs, and reports on it."""
    if not callable(target):
        raise TypeError(f"stoker.explain needs a function, method or module, not {type(target).__name__}")
    plain = _native.Compiled(target, Options())
    name = str(getattr(target, "__qualname__", type(target).__qualname__))

    def call(*args: Any, **kwargs: Any) -> Explanation:
        compiled, args = bound_native(target, args)
        fields = _native.explain(plain if compiled is None else compiled, args, kwargs)
        del fields["found"]
        return Explanation(**{**fields, "programs": programs_of(fields["programs"]), "name": name})

    return call
