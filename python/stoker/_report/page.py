"""An `Explanation` as one HTML page."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stoker._report.markup import Content, Markup, tag
from stoker._report.picture import picture
from stoker._report.source import excerpt
from stoker._report.steps import Line, Step, census, in_words, totals

if TYPE_CHECKING:
    from stoker._explain import Explanation

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# Longer lists and pictures start folded.
MOST_UNFOLDED = 40


def page(report: Explanation) -> str:
    parts = _Parts(report)
    sections: dict[str, Content] = {
        "Left to eager": _entries(report.eager_reasons),
        "Breaks": parts.breaks(),
        "Recompiles": _entries(report.recompiles),
        "Source": list(parts.source()),
        "Graphs": parts.graphs(),
        "Kernels": parts.kernels(),
        "Guards": report.guards and _folded(f"{len(report.guards)} checked at each call", "\n".join(report.guards)),
    }
    shown = {title.lower().replace(" ", "-"): (title, content) for title, content in sections.items() if content}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"stoker: {report.name}"),
        tag("style", Markup(Path(__file__).with_name("page.css").read_text())),
    )
    body = tag(
        "body",
        tag("h1", report.name),
        tag("p", repr(report)[1:-1]),
        tag("nav", [tag("a", title, href=f"#{anchor}") for anchor, (title, _) in shown.items()]),
        [tag("section", tag("h2", title), content, id=anchor) for anchor, (title, content) in shown.items()],
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en').source}\n"


def _entries(entries: Sequence[str]) -> Content:
    return [tag("pre", entry, class_="entry") for entry in dict.fromkeys(entries)]


def _folded(summary: str, text: str) -> Markup:
    return tag("details", tag("summary", summary), tag("pre", text))


class _Parts:
    """The sections that link to one another."""

    def __init__(self, report: Explanation) -> None:
        self.report, self.totals = report, totals(report.programs)
        self.rows = {id(step): f"step-{row}" for row, total in enumerate(self.totals) for step in total.steps}
        # By file and line: links to what comes from there.
        self.marks: dict[str, dict[int, list[Markup]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for number, stop in enumerate(report.breaks):
            self.marks[stop.file][stop.line].append(tag("a", stop.code, href=f"#break-{number}", class_="tag break"))
        for total in self.totals:
            step = total.steps[0]
            name = step.name.removeprefix("aten.").partition(".")[0] if step.kernel is None else f"k{step.kernel}"
            for line in total.lines:
                self.marks[line.file][line.number].append(
                    tag("a", name, href=self.link(step), class_=f"tag {step.kind}")
                )

    def link(self, step: Step) -> str:
        return f"#{self.rows[id(step)]}"

    def anchor(self, file: str, line: int) -> str:
        return f"line-{list(self.marks).index(file)}-{line}"

    def breaks(self) -> Content:
        return [
            tag("pre", stop.text, id=f"break-{number}", class_="entry broken")
            for number, stop in enumerate(self.report.breaks)
        ]

    def source(self) -> Iterator[Markup]:
        for file, marks in self.marks.items():
            lines = excerpt(file, marks.keys())
            yield tag("h3", file or "Unknown file")
            rows = [self.source_row(file, number, lines) for number in lines]
            yield tag("div", tag("table", rows, class_="source"), class_="wide") if rows else tag("p", "No source.")

    def source_row(self, file: str, number: int, lines: dict[int, str]) -> Markup:
        reasons = [stop.explanation for stop in self.report.breaks if (stop.file, stop.line) == (file, number)]
        classes = ["broken"] * bool(reasons) + ["first"] * (number - 1 not in lines)
        return tag(
            "tr",
            tag("td", str(number), class_="number"),
            tag("td", tag("code", lines[number]), [tag("div", why, class_="why") for why in dict.fromkeys(reasons)]),
            tag("td", self.marks[file].get(number), class_="tags"),
            id=self.anchor(file, number),
            class_=" ".join(classes) or None,
        )

    def graphs(self) -> Content:
        kinds = {"kernel": "fused kernel", "prebuilt": "prebuilt routine", "aten": "call to ATen"}
        pictures = [
            tag(
                "details",
                tag("summary", tag("b", program.title), f": {census(program)}"),
                tag("div", picture(program.steps, self.link), class_="wide"),
                open="" if position == 0 or len(program.steps) <= MOST_UNFOLDED else None,
            )
            for position, program in enumerate(self.report.programs)
        ]
        texts = [_folded(f"Graph {number} as traced", text) for number, text in enumerate(self.report.graphs, 1)]
        legend = tag("p", [tag("span", words, class_=f"tag {kind}") for kind, words in kinds.items()])
        return pictures and [legend, pictures, texts]

    def kernels(self) -> Content:
        rows = [
            tag(
                "tr",
                tag("td", in_words(total.seconds), class_="number"),
                tag("td", str(len(total.steps)), class_="number"),
                tag("td", _folded(total.label, total.steps[0].loops or "\n".join(step.text for step in total.steps))),
                tag("td", map(self.line, total.lines)),
                id=self.rows[id(total.steps[0])],
            )
            for total in self.totals
        ]
        heading = tag("tr", [tag("th", title) for title in ("Time", "Uses", "Step", "Source lines")])
        note = "Times are of this one call, warming up included. A backward is timed only if the call ran it."
        return rows and [tag("p", note), tag("div", tag("table", heading, rows, class_="steps"), class_="wide")]

    def line(self, line: Line) -> Markup:
        link = tag("a", str(line), href=f"#{self.anchor(line.file, line.number)}")
        return tag("div", link, " ", tag("code", line.source))
