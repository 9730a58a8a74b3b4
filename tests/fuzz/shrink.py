"""Makes a failing case smaller for as long as it fails in the same way."""

from __future__ import annotations

import ast
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuzz.case import Case, Verdict


def shrink(case: Case, verdict: Verdict, judge: Callable[[Case], Verdict], seconds: float) -> tuple[Case, Verdict]:
    deadline = time.monotonic() + seconds
    passes = [fewer_steps, plainer_options, fewer_statements, smaller_expressions] if case.steps else [fewer_bytes]
    before = None
    while before != case:
        before = case
        for candidates in passes:
            # After a success, go on from the same place rather than try all the earlier cuts again.
            position, pending = 0, list(candidates(case))
            while position < len(pending) and time.monotonic() < deadline:
                if (found := judge(pending[position])).outcome == verdict.outcome:
                    case, verdict = pending[position], found
                    pending = list(candidates(case))
                    position = position if len(pending) > 4 * position or candidates is not fewer_steps else 0
                else:
                    position += 1
    return case, verdict


def without_a_part(items: Sequence[Any]) -> Iterator[Any]:
    """The largest cuts first."""
    size = len(items) // 2
    while size:
        yield from (items[:start] + items[start + size :] for start in reversed(range(0, len(items), size)))
        size //= 2


def fewer_bytes(case: Case) -> Iterator[Case]:
    return (replace(case, source=source) for source in without_a_part(case.source))


def fewer_steps(case: Case) -> Iterator[Case]:
    return (replace(case, steps=steps) for steps in without_a_part(case.steps))


def plainer_options(case: Case) -> Iterator[Case]:
    plain = {"background": False}
    for options in ({**plain, "backend": "eager"}, plain, {**plain, "dynamic": True}):
        if len(str(options)) < len(str(case.options)):
            yield replace(case, options=options)


def fewer_statements(case: Case) -> Iterator[Case]:
    """Drops a statement, or puts one of its blocks in its place."""
    tree = ast.parse(case.source)
    for node in ast.walk(tree):
        for block in blocks_of(node):
            for position in reversed(range(len(block))):
                original = block[:]
                inner = [] if isinstance(block[position], ast.FunctionDef) else blocks_of(block[position])
                for replacement in [[], *inner]:
                    block[position : position + 1] = replacement
                    block[:] = block or [ast.Pass()]
                    yield from if_smaller(case, tree)
                    block[:] = original


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    fields = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
    return [block for block in fields if isinstance(block, list) and block]


def smaller_expressions(case: Case) -> Iterator[Case]:
    """Puts one of an expression's operands in its place."""
    tree = ast.parse(case.source)
    for node in ast.walk(tree):
        for name, value in ast.iter_fields(node):
            for position, child in enumerate(value if isinstance(value, list) else [value]):
                if not isinstance(child, ast.expr) or name == "func":
                    continue
                parts = [part for part in ast.iter_child_nodes(child) if isinstance(part, ast.expr)]
                if isinstance(child, ast.Call):
                    parts = [*child.args, *([child.func.value] if isinstance(child.func, ast.Attribute) else [])]
                for part in parts:
                    is_listed = isinstance(value, list)
                    setattr(node, name, [*value[:position], part, *value[position + 1 :]] if is_listed else part)
                    yield from if_smaller(case, tree)
                    setattr(node, name, value)


def if_smaller(case: Case, tree: ast.Module) -> Iterator[Case]:
    try:
        source = ast.unparse(tree)
        compile(source, "<shrunk>", "exec")
    except (SyntaxError, ValueError):
        return
    if len(source) < len(case.source):
        yield replace(case, source=source)
