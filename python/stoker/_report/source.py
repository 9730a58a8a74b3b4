"""The lines of a file that are worth showing."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Collection

CONTEXT = 2


def excerpt(file: str, marked: Collection[int]) -> dict[int, str]:
    """By number: the whole of the innermost function around each marked line. Empty if there is no source."""
    lines = linecache.getlines(file)
    functions = _functions("".join(lines))
    shown: set[int] = set()
    for number in marked:
        around = [span for span in functions if number in span]
        innermost = min(around, key=len) if around else range(number - CONTEXT, number + CONTEXT + 1)
        shown.update(innermost)
    return {number: lines[number - 1].rstrip() for number in sorted(shown) if 1 <= number <= len(lines)}


def _functions(source: str) -> list[range]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        # A notebook's cell, or a file that was edited since it ran.
        return []
    return [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes if isinstance(node, ast.FunctionDef)]
