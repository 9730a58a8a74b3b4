"""Tensor programs from `tensor_programs`, among Python control flow and breaks, on inputs whose sizes change."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

import tensor_programs
import torch

from fuzz.case import Case, swap_options, with_pauses
from fuzz.run import DEGENERATE

PRELUDE = """
import io, torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from tensor_programs import assigned, mixed

SCALE, COUNT, LOG, SINK = 0.5, 2, [], io.StringIO()

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x + 0)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

def pause(value=None):
    SINK.write(".")
    return value

def state(result, args):
    seen = {"result": type(result) if isinstance(result, Exception) else result, "arguments": args, "LOG": LOG[:]}
    LOG.clear()
    return seen
"""

# Each puts Python around the statement `{t} = {value}`, and keeps the result's shape.
WRAPPINGS = (
    "{t} = pause({value})",
    "{t} = {value}\npause()",
    "{t} = {value}\nLOG.append({t})",
    "{t} = {value}\nif {t}.is_floating_point(): {t} = {t} * SCALE",
    "{t} = {value}\nif {t}.sum() > 0.013: {t} = {t}.clone()",
    "{t} = {value}\nfor _ in range(COUNT): {t} = {t}.roll(1)",
    "{t} = {value}\nif {t}.numel() % 2: {t} = {t}.contiguous()",
    "{t} = {value}\nif {t}.requires_grad: {t}.register_hook(lambda g: g if g is None else g * 3)",
    "{t} = {value}\nif {t}.is_floating_point(): {t} = Doubled.apply({t})",
    "{t} = {value}\nif {t}.is_floating_point(): {t} = checkpoint(torch.sin, {t} + 1, use_reentrant=False)",
    "{t} = ({value}).detach()",
    "with torch.no_grad():\n    {t} = ({value}).clone()",
)
CHANGES = ("pass", "pass", "pass", "SCALE = 0.25", "SCALE = -1.5", "COUNT = 1")
BACKWARDS = ("all", "all", "all", "all", "last", "last", "none", "twice", "second")
SIZES = (1, 2, 3, 4, 5, 7, 9, 15, 16, 17, 31, 40)

# The arguments of `Run.tensor`, but for the seed.
Input = dict[str, Any]


def written(chance: random.Random, inputs: list[Input]) -> str:
    inputs = [{**each, "values": chance.random() < 0.08 and chance.choice(list(DEGENERATE))} for each in inputs]
    forms = (
        ", ".join(f"{name}={value!r}" for name, value in each.items() if value or name == "shape") for each in inputs
    )
    return ", ".join(f"tensor({chance.randrange(1000)}, {form})" for form in forms)


def assemble(
    chance: random.Random, inputs: list[Input], statements: list[str], redraw: Callable[[], list[Input]]
) -> Case:
    """A case in which `redraw` gives the inputs of the later calls."""
    count, lines = len(inputs), []
    for number, value in enumerate(statements, count):
        wrapping = chance.choice(WRAPPINGS) if chance.random() < 0.15 else "{t} = {value}"
        lines += wrapping.format(t=f"t{number}", value=value).splitlines()
    total = count + len(statements)
    returned = sorted({total - 1, *chance.choices(range(count - 1, total), k=chance.randint(0, 2))})
    lines.append(f"return [{', '.join(f't{number}' for number in returned)}]")
    head = f"def main({', '.join(f't{number}' for number in range(count))}):"
    steps = []
    for position in range(chance.randint(2, 4)):
        inputs = redraw() if position and chance.random() < 0.6 else inputs
        step = f"train({chance.choice(BACKWARDS)!r}, {written(chance, inputs)})"
        step = f"with torch.no_grad(): {step}" if chance.random() < 0.1 else step
        steps.append(f"{chance.choice(CHANGES)}\n{step}".removeprefix("pass\n"))
    steps = with_pauses(chance, steps)
    return Case("\n    ".join([head, *lines]), [*steps, "wait()", step], swap_options(chance), prelude="tensors")


def form_of(chance: random.Random, tensor: torch.Tensor) -> Input:
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    return {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "order": order if order != sorted(order) else None,
        "gap": chance.choice([0] * 7 + [1]),
        "grad": chance.choice(["leaf", "leaf", "inner"]) if tensor.requires_grad else None,
    }


def generate(chance: random.Random, families: list[list[str]] = tensor_programs.FAMILIES) -> Case | None:
    # A few are large enough to be shared among threads.
    most = 80_000 if chance.random() < 0.05 else 3000
    examples = tensor_programs.make_inputs(chance)
    while examples[0].numel() > most:
        examples = tensor_programs.make_inputs(chance)
    statements = tensor_programs.grow(chance, examples, [], chance.randint(3, 10), 4 * most, families)
    inputs = [form_of(chance, example) for example in examples]

    def redraw() -> list[Input]:
        old, new = chance.choice(inputs[0]["shape"]), chance.choice([*SIZES, 0])
        resized = [{**each, "shape": [new if size == old else size for size in each["shape"]]} for each in inputs]
        return resized if math.prod(resized[0]["shape"]) <= 2 * most else inputs

    return assemble(chance, inputs, statements, redraw) if statements else None
