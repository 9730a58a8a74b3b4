"""What printing an `Explanation` shows: about a screen, however large the model."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker._report.steps import Total, census, in_words, totals

if TYPE_CHECKING:
    from stoker._explain import Explanation

MOST_ENTRIES = 10
MOST_LINES = 3
WIDTH = 110


def summary(report: Explanation) -> str:
    # Most guards are on classes and functions. Those on tensors are the ones that calls fail.
    guards = sorted(dict.fromkeys(report.guards), key=lambda guard: "tensor" not in guard.partition(" is ")[2])
    sections: dict[str, Sequence[object]] = {
        "Left to eager": report.eager_reasons,
        "Breaks": report.breaks,
        "Recompiles": list(dict.fromkeys(report.recompiles)),
        "Graphs": [f"{program.title}: {census(program)}" for program in report.programs],
        "Kernels and other steps, slowest first": [_row(total) for total in totals(report.programs)],
        "Guards": [_clipped(guard) for guard in guards],
    }
    lines = [repr(report)[1:-1]]
    for title, entries in sections.items():
        if entries:
            lines += ["", title, *(textwrap.indent(str(entry), "  ") for entry in entries[:MOST_ENTRIES])]
        if len(entries) > MOST_ENTRIES:
            lines.append(f"  ... and {len(entries) - MOST_ENTRIES} more, which write_html(path) shows")
    return "\n".join(lines)


def _row(total: Total) -> str:
    rows = [f"{in_words(total.seconds):>10} {len(total.steps):>4}x  {total.label}"]
    rows += [f"{'':20}{line}  {line.source}" for line in total.lines[:MOST_LINES]]
    if len(total.lines) > MOST_LINES:
        rows.append(f"{'':20}... and {len(total.lines) - MOST_LINES} more lines")
    return "\n".join(map(_clipped, rows))


def _clipped(line: str) -> str:
    return line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..."
