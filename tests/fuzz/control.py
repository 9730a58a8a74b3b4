"""Python control flow from `python_programs`, with graph breaks, while its surroundings change."""

from __future__ import annotations

import random
from dataclasses import replace

import python_programs

from fuzz.case import Case, swap_options, with_pauses

ARGUMENTS = python_programs.PARAMETERS
ALWAYS_READ = {"Base", "items", "box"}
PRELUDE = f"""
import torch
{python_programs.PRELUDE}
{python_programs.START}

def state(result, args):
    seen = {{"result": result, "arguments": args, "GAIN": GAIN, "TABLE": TABLE, "LOG": LOG[:], "SINK": SINK.getvalue()}}
    LOG.clear()
    return seen
"""


def program(chance: random.Random) -> Case:
    source = python_programs.Writer(chance.getrandbits(32), breaks=chance.random() < 0.6).program()
    return Case(source.removeprefix(python_programs.PRELUDE), prelude="control")


def generate(chance: random.Random) -> Case:
    case = program(chance)
    steps = [f"{change}; call({ARGUMENTS})" for change in python_programs.changes(chance, rounds=3)]
    backend = chance.choice(["eager", "eager", None])
    return replace(case, steps=with_pauses(chance, steps), options={**swap_options(chance), "backend": backend})
