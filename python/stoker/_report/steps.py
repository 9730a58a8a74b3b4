"""The steps that a call's plans are made of."""

from __future__ import annotations

import dataclasses
import linecache
import os
from collections.abc import Iterable
from typing import Any, NamedTuple


class Line(NamedTuple):
    file: str
    number: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


@dataclasses.dataclass(frozen=True)
class Step:
    """A kernel's launch, a prebuilt routine such as a matrix product, or a call to ATen."""

    name: str
    kind: str
    text: str
    # A kernel's number in this report, and its loops.
    kernel: int | None
    loops: str
    lines: list[Line]
    # The positions of the steps whose results it uses.
    after: list[int]
    # In all of its runs during the call. `None` if it did not run.
    seconds: float | None


@dataclasses.dataclass(frozen=True)
class Program:
    """A graph's forward, or one of its backwards."""

    title: str
    steps: list[Step]


@dataclasses.dataclass
class Total:
    """The launches of one kernel, or the calls of one routine or operator."""

    steps: list[Step]

    @property
    def label(self) -> str:
        first = self.steps[0]
        return first.name if first.kernel is None else f"k{first.kernel} {first.name}"

    @property
    def seconds(self) -> float | None:
        return time_of(self.steps)

    @property
    def lines(self) -> list[Line]:
        return sorted({line for step in self.steps for line in step.lines})


def programs_of(graphs: list[list[list[dict[str, Any]]]]) -> list[Program]:
    numbers: dict[str, int] = {}

    def step(fields: dict[str, Any]) -> Step:
        loops = fields["loops"]
        kernel = numbers.setdefault(loops, len(numbers) + 1) if loops else None
        lines, after = sorted(map(Line._make, fields["lines"])), sorted(fields["after"])
        return Step(**{**fields, "kernel": kernel, "lines": lines, "after": after})

    def title(position: int, count: int) -> str:
        return "forward" if position == 0 else "backward" if count == 2 else f"backward {position} of {count - 1}"

    return [
        Program(f"Graph {number}, {title(position, len(programs))}", list(map(step, steps)))
        for number, programs in enumerate(graphs, 1)
        for position, steps in enumerate(programs)
    ]


def totals(programs: list[Program]) -> list[Total]:
    """The slowest first."""
    grouped: dict[object, Total] = {}
    for step in (step for program in programs for step in program.steps):
        grouped.setdefault((step.kernel, step.name), Total([])).steps.append(step)
    return sorted(grouped.values(), key=lambda total: -(total.seconds or 0))


def time_of(steps: Iterable[Step]) -> float | None:
    times = [step.seconds for step in steps if step.seconds is not None]
    return sum(times) if times else None


def in_words(seconds: float | None) -> str:
    if seconds is None:
        return "not run"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def census(program: Program) -> str:
    kinds = {"kernel": "fused", "prebuilt": "prebuilt", "aten": "on ATen"}
    counts = (f"{sum(step.kind == kind for step in program.steps)} {words}" for kind, words in kinds.items())
    return f"{', '.join(counts)}; {in_words(time_of(program.steps))}"
