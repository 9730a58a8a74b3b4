"""A program's steps as an SVG picture, with data flowing down."""

from __future__ import annotations

from collections.abc import Callable

from stoker._report.markup import Markup, tag
from stoker._report.steps import Step, in_words

WIDTH, HEIGHT, GAP_X, GAP_Y, MARGIN = 240, 44, 20, 28, 12
COLUMNS = 4
LETTERS = 31
# Arrows that skip rows run down lanes on the left, so that they pass behind no box.
LANE, MOST_LANES = 7, 16


def _places(steps: list[Step]) -> list[tuple[int, int]]:
    """Each step's row and column: the first free place below all that it uses, in the order of running."""
    places: list[tuple[int, int]] = []
    for step in steps:
        row, column = places[-1] if places else (0, -1)
        fits = column + 1 < COLUMNS and all(places[earlier][0] < row for earlier in step.after)
        places.append((row, column + 1) if fits else (row + 1, 0))
    return places


def _lanes(steps: list[Step], places: list[tuple[int, int]]) -> dict[int, int]:
    """A lane for each step whose result is used further down than the next row."""
    last_row = {earlier: row for step, (row, _) in zip(steps, places, strict=True) for earlier in step.after}
    free_from: list[int] = []
    lanes = {}
    for source in sorted(source for source, row in last_row.items() if row > places[source][0] + 1):
        lane = next((lane for lane, row in enumerate(free_from) if row <= places[source][0]), len(free_from))
        free_from[lane : lane + 1] = [last_row[source]]
        lanes[source] = lane % MOST_LANES
    return lanes


def picture(steps: list[Step], link: Callable[[Step], str]) -> Markup:
    places = _places(steps)
    lanes = _lanes(steps, places)
    left = MARGIN + LANE * (max(lanes.values(), default=-1) + 1)
    corners = [(left + column * (WIDTH + GAP_X), MARGIN + row * (HEIGHT + GAP_Y)) for row, column in places]

    def arrow(source: int, target: int) -> Markup:
        x0, y0 = corners[source][0] + WIDTH // 2, corners[source][1] + HEIGHT
        x1, y1 = corners[target][0] + WIDTH // 2, corners[target][1]
        if places[target][0] == places[source][0] + 1:
            way = f"M{x0} {y0}C{x0} {y0 + 18} {x1} {y1 - 22} {x1} {y1 - 4}"
        else:
            x1 -= WIDTH // 4
            way = f"M{x0 - WIDTH // 4} {y0}v8H{left - LANE * (lanes[source] + 1)}V{y1 - 12}H{x1}v8"
        return tag("path", d=f"{way}m-3 -3l3 6l3 -6", class_="arrow")

    arrows = [arrow(source, target) for target, step in enumerate(steps) for source in step.after]
    boxes = [tag("a", _box(step, *corner), href=link(step)) for step, corner in zip(steps, corners, strict=True)]
    width = max((x for x, _ in corners), default=0) + WIDTH + MARGIN
    height = max((y for _, y in corners), default=0) + HEIGHT + MARGIN
    return tag("svg", arrows, boxes, width=width, height=height, role="img", aria_label="The steps, in running order")


def _box(step: Step, x: int, y: int) -> Markup:
    name = step.name if step.kernel is None else f"k{step.kernel} {step.name}"
    detail = "  ".join([in_words(step.seconds), *map(str, step.lines[:1])])
    return tag(
        "g",
        tag("title", "\n".join([step.text, *(f"{line}  {line.source}" for line in step.lines)])),
        tag("rect", x=x, y=y, width=WIDTH, height=HEIGHT, rx=6),
        tag("text", _fitted(name), x=x + 8, y=y + 18),
        tag("text", _fitted(detail), x=x + 8, y=y + 35, class_="detail"),
        class_=step.kind,
    )


def _fitted(text: str) -> str:
    return text if len(text) <= LETTERS else f"{text[: LETTERS - 1]}…"
