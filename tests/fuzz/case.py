"""What the fuzzer tries, and what comes of it. Both are plain data, so they outlive the process under test."""

from __future__ import annotations

import dataclasses
import random
from typing import Any


@dataclasses.dataclass(frozen=True)
class Case:
    """A module that defines `main`, and statements that call it and change its surroundings.

    For a decoder, `source` is the input, one character to a byte, and `options` names the decoder.
    """

    source: str
    steps: list[str] = dataclasses.field(default_factory=list)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # A module of the fuzzer's whose text runs before `source`, and is never shrunk.
    prelude: str = ""

    def __str__(self) -> str:
        if not self.steps:
            return f"# {self.options}\n{self.source.encode('latin-1')!r}"
        return "\n".join([f"# stoker.compile(main, **{self.options})", self.source.strip(), "", *self.steps])


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`outcome` is one of `FINDS`, "compiled", "eager" or "undecided", or for a decoder "accepted"."""

    outcome: str
    detail: str = ""

    @property
    def is_find(self) -> bool:
        return self.outcome in FINDS


# A fault is one that stoker hid by running eagerly.
FINDS = ("wrong", "fault", "crash", "hang")


def swap_options(chance: random.Random) -> dict[str, Any]:
    """When the plan takes over. In the background, the trace races with the changes that the steps make."""
    moments = [{"background": False}] * 4 + [
        {"swap_after": chance.randint(1, 2)},
        {"stall_ms": chance.choice([0, 250])},
    ]
    return {**chance.choice(moments), "dynamic": chance.choice([None, None, None, True, False])}


def with_pauses(chance: random.Random, steps: list[str]) -> list[str]:
    """Now and then waits for the plans, or drops them so that they come from the cache."""
    pauses = [[]] * 5 + [["wait()"]] * 2 + [["restart()"]]
    return [each for step in steps for each in (step, *chance.choice(pauses))]
