"""Layers in half types, over int8 and wrapped weights, and `flex_attention`, some of them on several threads."""

from __future__ import annotations

import math
import random
from dataclasses import replace

from fuzz import layers, tensors
from fuzz.case import Case

PRELUDE = (
    tensors.PRELUDE
    + """
from concurrent.futures import ThreadPoolExecutor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_map_only

def codes(t):
    return (t.detach() * 40).clamp(-128, 127).to(torch.int8)

class Packed(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, kinds, args=(), keywords=None):
        if operator in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return cls(operator(args[0].codes), operator(args[0].scales))
        args = tree_map_only(cls, lambda it: it.codes.to(it.scales.dtype) * it.scales, args)
        return operator(*args, **keywords or {})

def flex(q, k, v, score_mod, mask_mod):
    # Eager's has no backward on the CPU, so the formula stands in for it.
    if torch.compiler.is_compiling():
        mask = create_block_mask(mask_mod, *q.shape[:3], k.shape[2], device="cpu")
        return flex_attention(q, k, v, score_mod, mask, 0.3).contiguous()
    b, h, i, j = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    return torch._safe_softmax(score_mod(q @ k.mT * 0.3, b, h, i, j).where(mask_mod(b, h, i, j), -torch.inf), -1) @ v

def together(*args):
    def gradients(scale):
        inputs = [(t.detach() * scale).requires_grad_() if t.is_floating_point() else t for t in args]
        results = [t for t in call.__self__.main(*inputs) if t.requires_grad]
        leaves = [t for t in inputs if t.requires_grad]
        found = torch.autograd.grad([t.sum() for t in results], leaves, allow_unused=True) if results else ()
        return [t.detach().contiguous() for t in (*results, *found) if t is not None]

    with ThreadPoolExecutor(3) as pool:
        # The judge's jitter is a mode, which other threads do not have.
        each = map if torch._C._len_torch_dispatch_stack() else pool.map
        note(threads=list(each(gradients, (1, 0.5, -1) * 2)))
    LOG.clear()
"""
)

QUANTISED = [
    (["m,k", "n,k:still", "n,1:still"], "F.linear(t0, codes(t1).to(t0.dtype) * t2 / 40)"),
    (["b,m,k", "n,k:still", "n"], "F.linear(t0, codes(t1).to(t0.dtype)) * t2 / 40"),
    (["m,k", "k,n:still", "k,1:still", "k,1:still"], "t0 @ ((codes(t1).to(t0.dtype) - t2) * t3)"),
    (["m,k", "k,n:still", "n:still", "n:still"], "t0 @ ((codes(t1).to(t0.dtype) - t2) * t3)"),
    (["m,k", "k,n", "n"], "torch._int_mm(codes(t0).contiguous(), codes(t1).contiguous()) * t2 / 1600"),
    (["m,k", "n,k:still", "n,1:still", "n"], "F.linear(t0.tanh(), Packed(codes(t1), t2 / 40), t3)"),
    (["b,m,k", "k,n:still", "1,n:still"], "t0 @ Packed(codes(t1), t2 / 40) + t0.sum(-1, True)"),
]
SCORES = ["s", "s + (j - i) * 0.01 * (h + 1)", "3 * (s / 3).tanh()", "s * t3[h]", "s + t4[j] * t3[h]", "s.relu() + b"]
MASKS = [
    "i >= j",
    "(i - j).abs() < 20",
    "i // 50 == j // 50",
    "(j < 2) | (j > i + 100)",
    "t4[j] > 0.8",
    "i + h < j - b",
]


def generate(chance: random.Random) -> Case | None:
    family = chance.choice(["half", "half", "quantised", "quantised", "flex", "threads"])
    dtype = chance.choice(["bfloat16", "float16"] + ["float32"] * (family != "half") * 3)
    if family == "flex":
        mods = f"lambda s, b, h, i, j: {chance.choice(SCORES)}, lambda b, h, i, j: {chance.choice(MASKS)}"
        shapes, statement, dtype = ["b,h,m,c", "b,h,n,c", "b,h,n,o", "h", "n"], f"flex(t0, t1, t2, {mods})", "float32"
    elif family == "quantised":
        shapes, statement = chance.choice(QUANTISED)
    else:
        shapes, statement = chance.choice([layers.product, layers.convolution, layers.attention])(chance)
    # The threads would race for random numbers, and eager's strides for volumes turn on the processor.
    if "3d(" in statement or (family == "threads" and "dropout" in statement):
        return None
    sizes = {letter: chance.choice(choices) for letter, choices in layers.LETTERS.items()}
    layouts = [layers.layout(chance, shape, dtype) for shape in shapes]
    inputs = layers.sized(shapes, layouts, sizes)
    if sum(math.prod(each["shape"]) for each in inputs) > 150_000:
        return None

    def redraw() -> list[tensors.Input]:
        return layers.sized(shapes, layouts, {**sizes, "m": chance.choice(layers.LONG)})

    case = tensors.assemble(chance, inputs, [statement.format(**sizes)], redraw)
    if family == "threads":
        step = f"together({tensors.written(chance, inputs)})"
        case = replace(case, steps=[step, "wait()", step])
    return replace(case, prelude="special")
