"""Products, convolutions, attention, norms, pooling and losses at odd sizes and layouts, with work fused to them."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensor_programs
import torch

from fuzz import tensors
from fuzz.case import Case
from fuzz.run import Run
from fuzz.tensors import Input

SMALL = (1, 1, 2, 2, 3, 4)
ODD = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 24, 31, 32, 33)
LONG = (*ODD, *ODD, 47, 48, 63, 64, 65, 96, 127, 129, 200, 257)

# The sizes that each letter of a shape may have. Those in `CHANGING` are drawn again between calls.
LETTERS = {"b": SMALL, "h": SMALL, "g": SMALL, "m": LONG, "n": LONG, "k": LONG, "c": ODD, "o": ODD, "x": ODD, "y": ODD}
CHANGING = "bmxy"

# Shapes, and a statement. A shape is sizes parted by commas, with an optional dtype or bound after a colon.
Layer = tuple[list[str], str]


def product(chance: random.Random) -> Layer:
    return chance.choice(
        [
            (["m,k", "k,n"], "t0 @ t1"),
            (["b,m,k", "n,k", "n"], "F.linear(t0, t1, t2)"),
            (["m,k", "n,k"], "F.linear(t0, t1)"),
            (["m,k", "n,k", "n", "m,n"], "F.gelu(F.linear(t0, t1, t2)) + t3"),
            (["m,k", "c,k", "c", "o,c"], "F.linear(F.linear(t0, t1, t2).tanh(), t3)"),
            (["m,k", "c,k", "c,k"], "F.silu(F.linear(t0, t1)) * F.linear(t0, t2)"),
            (["b,m,k", "b,k,c"], "torch.bmm(t0, t1)"),
            (["b,h,c,k", "h,k,o"], "t0 @ t1"),
            (["m,k", "k"], "t0 @ t1"),
            (["m,k"], "t0 @ t0.T"),
            (["m,k", "k,n", chance.choice(["m,n", "n", "m,1"])], "torch.addmm(t2, t0, t1, beta=0.5, alpha=-2)"),
            (["b,c,k", "b,k,o", "c,o"], "torch.baddbmm(t2, t0, t1, alpha=0.5)"),
            (["b,x,h,c", "b,y,h,c"], "torch.einsum('bxhc,byhc->bhxy', t0, t1)"),
        ]
    )


def convolution(chance: random.Random) -> Layer:
    dims = chance.choice([1, 2, 2, 2, 2, 3])

    def each(*choices: int) -> tuple[int, ...]:
        return tuple(chance.choices(choices, k=dims)) if chance.random() < 0.3 else (chance.choice(choices),) * dims

    image, window = ",".join(["x", "y", "3"][:dims]), ",".join(map(str, each(1, 1, 2, 3, 3, 3, 5, 7)))
    inputs, outputs, groups = chance.choice([("c", "o", "1")] * 3 + [("1", "1", "c"), ("1", "2", "c"), ("c", "h", "g")])
    options = f"stride={each(1, 1, 1, 2, 3)}, padding={each(0, 1, 1, 2, 3)}, dilation={each(1, 1, 1, 1, 2)}"
    options += f", groups={{{groups}}}" * (groups != "1")
    name, weight = f"conv{dims}d", f"{outputs}*{groups},{inputs},{window}"
    if chance.random() < 0.15:
        name, weight = f"conv_transpose{dims}d", f"{inputs}*{groups},{outputs},{window}"
    call = f"F.{name}(t0, t1, {chance.choice(['t2', 'None'])}, {options})"
    normed = f"F.batch_norm({call}, t2.detach() * 0.1, t2.detach().exp(), t2, t2, {chance.random() < 0.5}, eps=0.1)"
    statement = chance.choice([call, call, f"({call} - 0.013).relu()", normed])
    return [f"b,{inputs}*{groups},{image}", weight, f"{outputs}*{groups}"], statement


def attention(chance: random.Random) -> Layer:
    keys, width, shared = chance.choice("mmn"), chance.choice("ccco"), chance.random() < 0.2
    shapes = [f"b,h{'*2' * shared},m,c", f"b,h,{keys},c", f"b,h,{keys},{width}"]
    mask = chance.choice([None, None, f"m,{keys}", f"b,1,m,{keys}", f"b,1,1,{keys}"])
    options = ["enable_gqa=True"] * shared + chance.choice([[], [], ["scale=0.3"], ["dropout_p=0.25"]])
    if mask:
        shapes.append(mask + chance.choice(["", ":bool"]))
    options += ["attn_mask=t3"] if mask else [f"is_causal={chance.random() < 0.6}"]
    fused = f"F.scaled_dot_product_attention(t0, t1, t2, {', '.join(options)})"
    heads = "t0.unflatten(-1, (3, {h}, -1)).permute(2, 0, 3, 1, 4)"
    packed = f"F.scaled_dot_product_attention(*{heads}, is_causal=True).transpose(1, 2).flatten(2)"
    scores = "(t0 @ t1.mT * 0.3)" + chance.choice(["", ".masked_fill(t3.triu(1) != 0, -torch.inf)", ".add(t3)"])
    by_hand = (["b,h,m,c", "b,h,m,c", "b,h,m,o", "m,m"], f"{scores}.softmax(-1) @ t2")
    return chance.choice([(shapes, fused)] * 4 + [(["b,m,3*h*c"], packed), by_hand])


def norm(chance: random.Random) -> Layer:
    training = chance.random() < 0.7
    return chance.choice(
        [
            (["b,m,k", "k", "k"], "F.layer_norm(t0, ({k},), t1, t2, 0.01)"),
            (["m,c,o", "c,o"], "F.layer_norm(t0, ({c}, {o}), t1, eps=0.01)"),
            (["m,k", "k"], "F.rms_norm(t0, ({k},), t1, 0.01)"),
            (["m,k", "k"], "t0 * (t0.pow(2).mean(-1, keepdim=True) + 0.01).rsqrt() * t1"),
            (["b,g*c,x,y", "g*c", "g*c"], "F.group_norm(t0, {g}, t1, t2, 0.01)"),
            (["b,c,x,y", "c", "c:still", "c:still"], f"F.batch_norm(t0, t2, t3.abs_(), t1, t1, {training}, eps=0.01)"),
            (["m,c", "c", "c:still", "c:still"], f"F.batch_norm(t0, t2, t3.abs_(), t1, None, {training}, eps=0.01)"),
            (["b,c,m", "c"], "F.instance_norm(t0, weight=t1, eps=0.01)"),
            (["m,k"], f"F.normalize(t0, dim={chance.randint(0, 1)})"),
            (["b,m,c"], f"t0.{chance.choice(['softmax', 'log_softmax', 'std', 'logsumexp'])}({chance.randint(0, 2)})"),
        ]
    )


def pooling(chance: random.Random) -> Layer:
    window = (
        f"{chance.randint(2, 3)}, {chance.randint(1, 3)}, {chance.randint(0, 1)}, ceil_mode={chance.random() < 0.3}"
    )
    size = (chance.randint(1, 7), chance.randint(1, 7))
    statements = [
        f"F.max_pool2d(t0, {window})",
        f"F.avg_pool2d(t0, {window}, count_include_pad={chance.random() < 0.5})",
        f"F.adaptive_avg_pool2d(t0, {size})",
        f"F.interpolate(t0, {size}, mode={chance.choice(['nearest', 'bilinear'])!r})",
        f"F.pad(t0, (1, 2, 0, 1), {chance.choice(['reflect', 'replicate', 'circular'])!r})",
    ]
    return ["b,c,x,y"], chance.choice(statements)


def loss(chance: random.Random) -> Layer:
    reduction = f"reduction={chance.choice(['mean', 'sum', 'none'])!r}"
    extra = chance.choice(["", "ignore_index=1, ", "label_smoothing=0.1, ", "weight=t2.abs() + 0.1, "])
    distance = chance.choice(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"])
    return chance.choice(
        [
            (["m,n", "m:n", "n:still"], f"F.cross_entropy(t0, t1, {extra}{reduction})"),
            (["b,c,m", "b,m:c", "c:still"], f"F.cross_entropy(t0, t1, {extra}{reduction})"),
            (["m,c", "m:n", "n:still", "n,c"], f"F.cross_entropy(F.linear(t0, t3), t1, {extra}{reduction})"),
            (["m,n", "m,n"], f"F.cross_entropy(t0, t1.softmax(1), {reduction})"),
            (["m,n", "m,n"], f"F.{distance}(t0, t1, {reduction})"),
            (["m,c", "m,c"], f"F.binary_cross_entropy_with_logits(t0, t1.sigmoid(), {reduction})"),
            (["m,c", "m,c"], f"F.kl_div(t0.log_softmax(1), t1.softmax(1), {reduction})"),
            (["n,c", "b,m:n"], f"F.embedding(t1, t0, {chance.choice([None, 0])})"),
            (["n,c", "m:n", "m,c"], "t0.index_add(0, t1, t2)"),
        ]
    )


LAYERS: list[Callable[[random.Random], Layer]] = [product, convolution, attention] * 2 + [norm, norm, pooling, loss]


def layout(chance: random.Random, shape: str, dtype: str) -> Input:
    """All of an input but its sizes."""
    dims, note = shape.count(",") + 1, shape.partition(":")[2]
    orders = [None] * 6 + [[0, *range(2, dims), 1], [*range(dims - 2), dims - 1, dims - 2]] * (dims > 1)
    orders += [[0, 2, 3, 1], [0, 2, 1, 3]] * (dims == 4) + [chance.sample(range(dims), dims)]
    form: Input = {"order": chance.choice(orders), "gap": chance.choice([0] * 8 + [1, 3])}
    if note in ("", "still"):
        return {**form, "dtype": dtype, "grad": "leaf" if not note and chance.random() < 0.75 else None}
    return {**form, "dtype": "bool" if note == "bool" else "int64"}


def sized(shapes: list[str], layouts: list[Input], sizes: dict[str, int]) -> list[Input]:
    inputs = []
    for shape, form in zip(shapes, layouts, strict=True):
        dims, _, note = shape.partition(":")
        inputs.append({"shape": list(eval(f"[{dims}]", {}, sizes)), **form, "below": sizes.get(note)})
    return inputs


def examples_of(chance: random.Random, inputs: list[Input]) -> list[Any]:
    run = Run(Case(f"main = None\nexamples = [{tensors.written(chance, inputs)}]", prelude="tensors"))
    return run.namespace["examples"]


def generate(chance: random.Random) -> Case | None:
    shapes, statement = chance.choice(LAYERS)(chance)
    dtype = chance.choice(["float32"] * 10 + ["float64", "bfloat16"])
    if dtype == "bfloat16" and "3d(" in statement:
        # Eager's strides then turn on the processor.
        dtype = "float32"
    layouts = [layout(chance, shape, dtype) for shape in shapes]
    for _ in range(10):
        sizes = {letter: chance.choice(choices) for letter, choices in LETTERS.items()}
        inputs = sized(shapes, layouts, sizes)
        examples, statements = examples_of(chance, inputs), [statement.format(**sizes)]
        if tensor_programs.run_all(examples, statements, 60_000, largest=torch.inf):
            break
    else:
        return None
    statements = tensor_programs.grow(chance, examples, statements, chance.choice([1, 1, 2, 3]), 60_000)

    def redraw() -> list[Input]:
        letter = chance.choice([letter for letter in CHANGING if letter in "".join(shapes)] or "c")
        return sized(shapes, layouts, {**sizes, letter: chance.choice(LETTERS[letter])})

    case = tensors.assemble(chance, inputs, statements, redraw)
    return as_module(chance, case, inputs) if chance.random() < 0.25 else case


def as_module(chance: random.Random, case: Case, inputs: list[Input]) -> Case:
    """Makes weights of all inputs but the first. They are frozen, or else changed in ways that leave no trace."""
    weights = f"nn.ParameterList(nn.Parameter(t, t.requires_grad) for t in [{tensors.written(chance, inputs[1:])}])"
    source = f"""{case.source.replace("def main", "def layer")}

from torch import nn

class Model(nn.Module):
    def forward(self, x):
        return layer(x, *self.weights)

main = Model()
main.weights = WEIGHTS = {weights}
"""
    step = f"train('all', {tensors.written(chance, inputs[:1])})"
    if chance.random() < 0.5 and "_(" not in source and "batch_norm(t0" not in source:
        steps = ["main.eval()", *[f"with torch.no_grad(): {step}", "wait()"] * 2, "restart()"]
        options = {**case.options, "options": {"freezing": True}}
        return replace(case, source=source, steps=[*steps, steps[1]], options=options)
    update = "[w.data.mul_(-0.5) for w in WEIGHTS if w.is_floating_point()]"
    step = chance.choice([step, f"with torch.no_grad(): {step}"])
    return replace(case, source=source, steps=[step, "wait()", step, update, step])
