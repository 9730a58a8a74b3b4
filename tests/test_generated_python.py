"""Random programs give CPython's results, exceptions and side effects while their surroundings change.

`GENERATED_PROGRAMS=2000` tries more of them.
"""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
from python_programs import START, Writer, changes

PROGRAMS = int(os.environ.get("GENERATED_PROGRAMS", "30"))
ROUNDS = 4

STATE = "items, vars(box), x, GAIN, TABLE, LOG, SINK.getvalue()"


def history(source: str, steps: list[str], wrap: Callable[[Any], Any]) -> list[str]:
    """What each call gave, and the state that it left."""
    module: dict[str, Any] = {"__name__": "generated", "torch": torch}
    exec(compile(f"{source}\n{START}", "<generated>", "exec"), module)
    main, seen = wrap(module["main"]), []
    for change in steps:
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
    source, steps = Writer(seed, breaks).program(), changes(random.Random(seed), ROUNDS)
    want = history(source, steps, lambda main: main)
    got = history(source, steps, lambda main: stoker.compile(main, backend="eager", background=False))

    assert got == want, source
    assert counted().failures == 0, source
    assert counted().traces + counted().cache_hits > 0
