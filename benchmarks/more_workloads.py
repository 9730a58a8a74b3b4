"""Workloads of other kinds than the standard ones, at odd sizes.

python benchmarks/run.py --workloads benchmarks/more_workloads.py
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Compile, Step, training, workload


@workload("train")
def unet_train(compile: Compile) -> Step:
    """Group norms, upsampling and skip connections, on images of 44 by 60."""

    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList([block(3, 20), block(20, 44), block(44, 84)])
            self.up = nn.ModuleList([block(128, 44), block(64, 20)])
            self.out = nn.Conv2d(20, 3, 1)

        def forward(self, x: Tensor) -> Tensor:
            skips = [self.down[0](x)]
            for layer in self.down[1:]:
                skips.append(layer(F.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for layer in self.up:
                x = layer(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
            return self.out(x)

    model, images = UNet(), torch.randn(5, 3, 44, 60)
    compiled = compile(model)
    return training(model, lambda _: F.mse_loss(compiled(images), images))


@workload("train")
def graph_network_train(compile: Compile) -> Step:
    """Message passing over 9,001 edges: gathers, scatters and narrow products."""
    layers = nn.ModuleList(nn.Sequential(nn.Linear(2 * 50, 50), nn.ReLU()) for _ in range(3))
    nodes, labels, edges = torch.randn(1503, 50), torch.randint(50, (1503,)), torch.randint(1503, (2, 9001))

    def loss(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        for layer in layers:
            messages = layer(torch.cat([x[source], x[target]], 1))
            x = F.layer_norm(x + torch.zeros_like(x).index_add(0, target, messages), (50,))
        return F.cross_entropy(x, labels)

    compiled = compile(loss)
    return training(layers, lambda _: compiled(nodes, *edges))


@workload("train")
def recommender_train(compile: Compile) -> Step:
    """Embedding tables, their pairwise products and a tower with batch norm."""

    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(997, 24) for _ in range(11))
            self.tower = nn.Sequential(
                *(nn.Linear(11 * 35, 301), nn.BatchNorm1d(301), nn.ReLU()),
                *(nn.Linear(301, 75), nn.ReLU(), nn.Linear(75, 1)),
            )

        def forward(self, ids: Tensor) -> Tensor:
            features = torch.stack([table(ids[:, field]) for field, table in enumerate(self.tables)], 1)
            return self.tower(torch.cat([features, features @ features.mT], 2).flatten(1)).squeeze(1)

    model, ids, clicks = Recommender(), torch.randint(997, (777, 11)), torch.rand(777)
    compiled = compile(model)
    return training(model, lambda _: F.binary_cross_entropy_with_logits(compiled(ids), clicks))


@workload("infer")
def convnext_infer(compile: Compile) -> Step:
    """Depthwise filters of 7 by 7 and layer norms over channels, on one image of 200 by 168."""
    import timm

    model, image = compile(timm.create_model("convnext_atto").eval()), torch.randn(1, 3, 200, 168)
    return torch.no_grad()(lambda _: model(image))


@workload("infer")
def speech_encoder_infer(compile: Compile) -> Step:
    """Whisper's encoder: convolutions over time, then attention over 749 frames."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=240, encoder_layers=3, encoder_attention_heads=6, encoder_ffn_dim=900, max_source_positions=749
    )
    model, features = compile(WhisperEncoder(config).eval()), torch.randn(1, 80, 1498)
    return torch.no_grad()(lambda _: model(features).last_hidden_state)
