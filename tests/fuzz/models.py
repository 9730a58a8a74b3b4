"""Small models made of torch's own modules, whose attributes, hooks and weights `guards` changes."""

from __future__ import annotations

import random

from fuzz.case import Case

PRELUDE = """
import torch
from torch import nn

class Residual(nn.Module):
    gain = 0.5

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("shift", torch.rand(4))

    def forward(self, x, sign=1):
        return x + sign * self.gain * self.inner(x) + self.shift

x, y = tensor(1, [2, 4, 4], grad="leaf"), tensor(2, [2, 4, 4])

def state(result, args):
    buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
    return {"result": result, "arguments": args, "buffers": buffers}
"""
ARGUMENTS = "x, y"
ALWAYS_READ = {"model", "Residual", "x", "y"}

LAYERS = (
    *("nn.Linear(4, 4)", "nn.Linear(4, 4, bias=False)", "nn.Conv1d(4, 4, 3, padding=1)", "nn.LayerNorm(4)"),
    *("nn.BatchNorm1d(4)", "nn.GroupNorm(2, 4)", "nn.Dropout(0.25)", "nn.LeakyReLU(0.2)", "nn.Softmax(1)"),
    *("nn.GELU()", "nn.AvgPool1d(3, 1, 1)", "nn.RMSNorm(4)", "nn.PReLU(4)"),
)
BODIES = (
    "return model(x) * y",
    "y.mul_(0.5); return model(x + y)",
    "return model(y), x.view(-1, 4)",
    "return model(x).sum() if x is not y and x.is_contiguous() else y",
    "return model(x.to(y.dtype)) * x.shape[0] * y.stride(1) * (2 if y.requires_grad else 3)",
)


def program(chance: random.Random) -> Case:
    first, second = chance.choices(LAYERS, k=2)
    source = f"model = nn.Sequential({first}, Residual({second}))\n\ndef main(x, y):\n    {chance.choice(BODIES)}\n"
    return Case(source, prelude="models")
