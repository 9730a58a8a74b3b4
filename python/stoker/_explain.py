"""`explain`: what became of one call."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from stoker import _native
from stoker._api import bound_native
from stoker._breaks import Break
from stoker._options import Options


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Print it to read it."""

    result: Any
    compiled: bool
    graphs: list[str]
    breaks: list[Break]
    guards: list[str]
    schedules: list[str]
    kernels: list[str]
    recompiles: list[str]
    eager_reasons: list[str]

    def __repr__(self) -> str:
        counts = f"graphs: {len(self.graphs)}, breaks: {len(self.breaks)}, kernels: {len(self.kernels)}"
        return f"<{'Compiled' if self.compiled else 'Eager'} call. {counts}, guards: {len(self.guards)}>"

    def __str__(self) -> str:
        sections: dict[str, Iterable[object]] = {
            "Left to eager": self.eager_reasons,
            "Breaks": self.breaks,
            "Recompiles": self.recompiles,
            "Graphs": self.graphs,
            "Schedules": self.schedules,
            "Kernels": self.kernels,
            "Guards": self.guards,
        }
        lines = [repr(self)[1:-1]]
        for title, entries in sections.items():
            if entries:
                lines += ["", title, *(textwrap.indent(str(entry), "  ") for entry in entries)]
        return "\n".join(lines)


def explain(target: Callable[..., Any]) -> Callable[..., Explanation]:
    """`explain(f)(*args)` makes the call, waiting for every plan that it needs, and reports on it."""
    if not callable(target):
        raise TypeError(f"stoker.explain needs a function, method or module, not {type(target).__name__}")
    plain = _native.Compiled(target, Options())

    def call(*args: Any, **kwargs: Any) -> Explanation:
        compiled, args = bound_native(target, args)
        return Explanation(**_native.explain(plain if compiled is None else compiled, args, kwargs))

    return call
