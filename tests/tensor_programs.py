"""Seeded random tensor programs: views, broadcasts, in-place writes, mixed types, odd and empty sizes.

A program grows one statement at a time, and a statement stays only if eager PyTorch accepts it.
"""

from __future__ import annotations

import dataclasses
import math
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 17, 33]
LONG_SIZES = [64, 130, 257, 1024, 4099]
MOST_ELEMENTS = 400_000
DTYPES = [torch.float32] * 6 + [torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool]

# `a`, `b` and `c` are tensors; `d` and `e` are dims of `a`; `n` is a small count and `k` any small integer.
ELEMENTWISE = [
    "{a} + {b}",
    "{a} - {b} * 0.5",
    "{a} * {b}",
    "{a} / ({b} * {b} + 1)",
    "{a} * {k} + {n}",
    "{a}.tanh()",
    "{a}.sigmoid()",
    "({a} * {a} + 1).log()",
    "({a} * {a} + 1).rsqrt()",
    "{a}.clamp(-2.01, 2.01).exp()",
    "({a} - 0.013).relu()",
    "F.gelu({a})",
    "F.silu({a})",
    "torch.maximum({a}, {b} + 0.013)",
    "torch.where({a} > 0.013, {b}, {c})",
    "{a}.masked_fill({b} < 0.013, {n})",
    "{a} > {b} + 0.013",
    "{a}.float()",
    "{a}.double()",
    "({a} * 1.013).clamp(-99, 99).long() % {n}",
    "{a} + {a}.select({d}, 0).unsqueeze({d})",
    "{a}.unsqueeze({d}) * {a}.unsqueeze({d} + 1)",
    "{a} + torch.arange({a}.shape[-1])",
    "F.dropout({a}, 0.25)",
]
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.flatten()",
    "{a}.flatten({d}, {e})",
    "{a}.unflatten({d}, ({n}, -1))",
    "{a}.reshape({n}, -1)",
    "{a}.reshape(-1, {n})",
    "{a}.reshape({b}.shape)",
    "{a}.select({d}, {k})",
    "{a}.narrow({d}, 1, {n})",
    "{a}[..., {k}:]",
    "{a}[::{n}]",
    "{a}[..., 1::{n}]",
    "{a}.chunk(2, {d})[-1]",
    "{a}.unsqueeze({d})",
    "{a}.expand({n}, *{a}.shape)",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.contiguous()",
    "{a}.clone()",
]
MOVES = [
    "torch.cat([{a}, {b}], {d})",
    "torch.cat([{a} * 2, {a}, {a}.narrow({d}, 0, 1)], {d})",
    "torch.stack([{a}, {b}], {d})",
    "F.pad({a}, ({n}, 1), value=1)",
    "F.pad({a}, (0, {n}, 1, 0))",
    "{a}.flip({d})",
    "{a}.roll({k}, {d})",
    "{a}.repeat_interleave({n}, {d})",
    "{a}.tile({n})",
    "{a}.tril({k})",
    "{a}.index_select({d}, torch.arange(5) * 3 % {a}.shape[{d}])",
    "{a}.gather({d}, ({a} > 0.013).long())",
    "{a}[({b} > 0.013).long() - 1]",
    "{a}.cumsum({d}) / {a}.shape[{d}]",
]
REDUCTIONS = [
    "{a}.sum({d}) / {a}.shape[{d}]",
    "{a}.mean()",
    "{a}.mean(({d}, {e}), keepdim=True)",
    "{a} - {a}.mean({d}, keepdim=True)",
    "{a}.amax({d})",
    "({a} > 0.013).any({d})",
    "({a} > 0.013).sum({d})",
    "{a}.var({d}, keepdim=True)",
    "{a}.softmax({d})",
    "{a}.log_softmax({d})",
    "{a}.logsumexp({d})",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "{a} @ {b}.mT / {a}.shape[-1]",
]
WRITES = [
    "{a}.add_({b})",
    "{a}.mul_(0.5)",
    "{a}.copy_({b})",
    "{a}.select({d}, {k}).zero_()",
    "{a}[..., {k}:].add_(1)",
    "{a}[::{n}].mul_({b}[::{n}])",
    "{a}.transpose({d}, {e})[0].fill_({n})",
]
FAMILIES = [ELEMENTWISE] * 4 + [VIEWS] * 2 + [MOVES, REDUCTIONS, REDUCTIONS, WRITES]


def mixed(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.autocast("cpu"):
        return compute()


def assigned(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor


@dataclasses.dataclass
class Program:
    source: str
    inputs: list[torch.Tensor]

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"torch": torch, "F": F, "mixed": mixed, "assigned": assigned}
        exec(self.source, scope)
        function: Callable[..., Any] = scope["program"]
        return function


def make_inputs(chance: random.Random) -> list[torch.Tensor]:
    """Tensors that broadcast with each other."""
    shape = [chance.choice(SIZES) for _ in range(chance.randint(1, 4))]
    if chance.random() < 0.4:
        shape = [*shape[:2], chance.choice(LONG_SIZES)]
        shape = shape[1:] if math.prod(shape) > MOST_ELEMENTS else shape
        chance.shuffle(shape)
    if chance.random() < 0.06:
        shape[chance.randrange(len(shape))] = 0
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    inputs = []
    for position in range(chance.randint(2, 3)):
        own = [1 if position and chance.random() < 0.2 else size for size in shape]
        own = own[chance.randint(0, len(own)) if position and chance.random() < 0.3 else 0 :]
        order = chance.sample(range(len(own)), len(own)) if chance.random() < 0.25 else list(range(len(own)))
        dtype = chance.choice(DTYPES) if position else torch.float32
        values = torch.randn(own, generator=generator)
        values = values if dtype.is_floating_point else (values * 2).abs().floor()
        tensor = torch.empty_permuted(own, order, dtype=dtype).copy_(values)
        inputs.append(tensor.requires_grad_(dtype.is_floating_point and chance.random() < 0.6))
    return inputs


def source_of(inputs: int, statements: list[str], returned: list[int]) -> str:
    lines = [f"def program({', '.join(f't{number}' for number in range(inputs))}):"]
    lines += [f"    t{inputs + number} = {statement}" for number, statement in enumerate(statements)]
    return "\n".join([*lines, f"    return [{', '.join(f't{number}' for number in returned)}]\n"])


def run_all(
    inputs: list[torch.Tensor], statements: list[str], most_elements: int, largest: float = 100
) -> list[torch.Tensor] | None:
    """Every tensor of the program, unless eager refuses it or its backward, or it leaves moderate numbers."""
    copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    program = Program(source_of(len(inputs), statements, list(range(len(inputs) + len(statements)))), copies)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("error")
            torch.manual_seed(1)
            tensors: list[torch.Tensor] = program.function()(*copies)
            if any(t.numel() > most_elements or not (t.double().abs() < largest).all() for t in tensors):
                return None
            if tracked := [tensor.sum() for tensor in tensors if tensor.requires_grad]:
                torch.autograd.backward(tracked)
    except (RuntimeError, IndexError, TypeError, ValueError, UserWarning, ZeroDivisionError):
        return None
    return tensors


def is_affordable(template: str, a: torch.Tensor, b: torch.Tensor, most_elements: int) -> bool:
    """Rules out, before they are computed, the statements whose results could be huge."""
    if "unsqueeze({d} + 1)" in template or "@" in template or "[(" in template:
        return a.numel() * max(b.numel() if "{b}" in template else max(a.shape, default=1), 1) < 20 * most_elements
    try:
        return "{b}" not in template or torch.broadcast_tensors(a, b)[0].numel() <= most_elements
    except RuntimeError:
        return "{c}" not in template


def grow(
    chance: random.Random,
    inputs: list[torch.Tensor],
    statements: list[str],
    length: int,
    most_elements: int,
    families: list[list[str]] = FAMILIES,
) -> list[str]:
    """Adds statements until there are `length`, or too many have been refused."""
    tensors = run_all(inputs, statements, most_elements) if statements else inputs
    for _ in range(5 * length):
        if not tensors or len(statements) >= length:
            break
        a = max(chance.randrange(len(tensors)) for _ in range(3))
        b = chance.randrange(len(tensors))
        d, e = (chance.randrange(max(tensors[a].dim(), 1)) for _ in range(2))
        template = chance.choice(chance.choice(families))
        names = {"a": f"t{a}", "b": f"t{b}", "c": f"t{chance.choice([a, b])}"}
        longer = [*statements, template.format(**names, d=d, e=e, n=chance.randint(1, 4), k=chance.randint(-2, 2))]
        if is_affordable(template, tensors[a], tensors[b], most_elements):
            if grown := run_all(inputs, longer, most_elements):
                tensors, statements = grown, longer
    return statements


def generate(seed: int) -> Program:
    chance = random.Random(seed)
    inputs = make_inputs(chance)
    statements = grow(chance, inputs, [], chance.randint(4, 12), MOST_ELEMENTS)
    total = len(inputs) + len(statements)
    returned = {total - 1, *chance.choices(range(len(inputs) - 1, total), k=chance.randint(0, 2))}
    return Program(source_of(len(inputs), statements, sorted(returned)), inputs)
