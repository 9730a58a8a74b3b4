"""Attention, eager and compiled, alone and with its backward. Run it on an idle machine.

Eager's `flash` is ATen's fused kernel. With dropout it falls back to the separate operators that `spelt` writes out.
"""

import timeit
from collections.abc import Callable

import stoker
import torch
import torch.nn.functional as F
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

# Batch, heads, queries, keys, and the width of a head.
SHAPES = [
    (1, 12, 64, 64, 64),
    (32, 4, 64, 64, 32),
    (4, 6, 128, 128, 64),
    (4, 8, 160, 160, 32),
    (8, 6, 197, 197, 64),
    (2, 8, 256, 256, 128),
    (1, 8, 2048, 2048, 64),
    (1, 8, 1, 40, 32),
    (1, 32, 1, 1024, 128),
]

SPELLINGS: dict[str, Attention] = {
    "flash": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "dropout": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True),
    "spelt": lambda q, k, v: (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v,
}


def microseconds(attention: Attention, operands: list[Tensor], upstream: Tensor | None) -> float:
    def step() -> None:
        with torch.set_grad_enabled(upstream is not None):
            output = attention(*operands)
        if upstream is not None:
            torch.autograd.grad(output, operands, upstream)

    step()
    calls = max(1, round(0.02 / timeit.timeit(step, number=1)))
    return min(timeit.repeat(step, number=calls, repeat=5)) / calls * 1e6


def main() -> None:
    print(f"Microseconds on {torch.get_num_threads()} threads: eager, stoker and their ratio.")
    print(f"{'':35}{'forward':>26}{'with backward':>26}")
    for shape in SHAPES:
        batch, heads, queries, keys, width = shape
        *operands, upstream = (
            torch.randn(batch, length, heads, width).transpose(1, 2) for length in (queries, keys, keys, queries)
        )
        operands = [operand.requires_grad_() for operand in operands]
        for name in ["flash", "spelt"] if queries == 1 else SPELLINGS:
            stoker.reset()
            ways = SPELLINGS[name], stoker.compile(SPELLINGS[name], fullgraph=True, background=False, dynamic=False)
            line = f"{shape!s:26} {name:8}"
            for seed in [None] if queries == 1 else [None, upstream]:
                eager, ours = (microseconds(way, operands, seed) for way in ways)
                line += f"{eager:10.1f}{ours:10.1f}{eager / ours:5.1f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
