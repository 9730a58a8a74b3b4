"""The process under test: it makes cases and judges them, as the lines on its input ask."""

from __future__ import annotations

import dataclasses
import json
import os
import random
import resource
import sys
from typing import Any

from fuzz import aliases, control, cpython, guards, histories, layers, operators, special, sweeps, tensors, values
from fuzz.case import Case
from fuzz.judge import judge

KINDS = (control, values, sweeps, guards, cpython, tensors, operators, layers, histories, aliases, special)
GENERATORS = {module.__name__.removeprefix("fuzz."): module for module in KINDS}


# A case that grows without end must fail alone, and not exhaust the machine.
MOST_BYTES = 4 << 30


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    # What cases print or read must stay out of the conversation.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)

    def answer(value: Any) -> None:
        print(json.dumps(value and dataclasses.asdict(value)), file=answers, flush=True)

    for request in map(json.loads, requests):
        if "generate" in request:
            answer(GENERATORS[request["generate"]].generate(random.Random(request["seed"])))
        else:
            answer(judge(Case(**request["judge"]), lambda: answer(None), request["compiled_first"]))


if __name__ == "__main__":
    sys.exit(serve())
