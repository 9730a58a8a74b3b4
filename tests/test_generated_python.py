"""Random programs give CPython's results, exceptions and side effects while their surroundings change.

`GENERATED_PROGRAMS=2000` tries more of them.
"""

from __future__ import annotations

import os
import random
import re
from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
from python_programs import Writer

PROGRAMS = int(os.environ.get("GENERATED_PROGRAMS", "30"))
ROUNDS = 4

# `N` stands for a random int.
CHANGES = (
    "a = N",
    "b = N",
    "x = x + N",
    "items = [N, 1, 2]",
    "items[:] = [N]",
    "items.insert(0, N)",
    "box = Box(N)",
    "box.value = N",
    "box.offset = N",
    "box.extra = N",
    "Base.offset = N",
    "Base.add.__defaults__ = (N,)",
    "Box.double = N",
    "Box.add = lambda self, amount, times=0: amount - N",
    "GAIN = N",
    "GAIN = True",
    "TABLE['z'] = N",
    "TABLE = {'m': N, 'k': 2}",
    "first = lambda a, b, items, box, x: a * N",
    "max = min",
)

# Where a program has changed these, putting them back lets an earlier plan match again.
RESTORE = "items[:], box.value, GAIN = [3, 0, 4], 5, 2; TABLE.update(k=1, m=5)"
START = "a, b, items, box, x = 4, 7, [3, 0, 4], Box(5), torch.arange(3)"
STATE = "items, vars(box), x, GAIN, TABLE, LOG, SINK.getvalue()"


def history(source: str, changes: list[str], wrap: Callable[[Any], Any]) -> list[str]:
    """What each call gave, and the state that it left."""
    module: dict[str, Any] = {"__name__": "generated", "torch": torch}
    exec(compile(f"{source}\n{START}", "<generated>", "exec"), module)
    main, seen = wrap(module["main"]), []
    for change in changes:
        exec(f"LOG.clear(); {change}", module)
        try:
            result = main(*eval("a, b, items, box, x", module))
        except Exception as error:
            result = (error, error.__context__)
        seen.append(repr((change, result, eval(STATE, module))))
    return seen


@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "with_breaks"])
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_program_behaves_as_in_cpython(seed: int, breaks: bool, counted: Callable[[], stoker.Stats]) -> None:
    source, chooser = Writer(seed, breaks).program(), random.Random(seed)
    changes = ["pass"]
    for _ in range(ROUNDS):
        change = re.sub(r"\bN\b", str(chooser.randint(-1, 6)), chooser.choice(CHANGES))
        changes += [RESTORE, f"{RESTORE}; {change}"]

    want = history(source, changes, lambda main: main)
    got = history(source, changes, lambda main: stoker.compile(main, backend="eager", background=False))

    assert got == want, source
    assert counted().failures == 0, source
    assert counted().traces + counted().cache_hits > 0
