"""Small programs with every kind of kernel. Each takes a device, and gives a callable and its arguments."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


class Loss(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, **self.options).loss


def language_model(name, device):
    import transformers

    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if name == "llama":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, **sizes)
    return Loss(transformers.AutoModelForCausalLM.from_config(config), use_cache=False).to(device).train()


@program
def gpt2(device):
    return language_model("gpt2", device), [torch.randint(97, (2, 19), device=device)]


@program
def llama(device):
    return language_model("llama", device), [torch.randint(97, (2, 19), device=device)]


@program
def convolutions(device):
    # No running statistics, so that eager's call and the compiled one start alike.
    norm = nn.BatchNorm2d(6, track_running_stats=False)
    layers = [nn.Conv2d(3, 6, 3), norm, nn.SiLU(), nn.AvgPool2d(2), nn.BatchNorm2d(6).eval(), nn.GroupNorm(2, 6)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(device), leaves(device, (4, 3, 14, 14))


@program
def rows_and_columns(device):
    def function(x, weight, bias):
        gate, value = F.layer_norm(x, (130,), weight, bias).chunk(2, -1)
        return F.silu(gate) * value.softmax(-1)

    return function, leaves(device, (300, 130), (130,), (130,))


@program
def few_long_rows(device):
    def function(logits, labels):
        return F.cross_entropy(3 * torch.tanh(logits / 3), labels, label_smoothing=0.1), logits.mean(), logits.amax(1)

    return function, [*leaves(device, (3, 13_001)), torch.tensor([5, -100, 13_000], device=device)]


@program
def views_and_writes(device):
    def function(x, table, cache):
        cache[:, 2:5] = x[:, :3].detach().cos()
        picked = table[torch.arange(7, device="cuda" if x.is_cuda else "cpu") * 2] * torch.tensor(
            [2.0], device=x.device
        )
        return torch.cat([x.t()[1:], picked]).flip(0), (x[:, None] - x[None]).square().sum(-1) + cache.sum()

    return function, [*leaves(device, (33, 5), (14, 33)), torch.ones(33, 8, device=device)]
