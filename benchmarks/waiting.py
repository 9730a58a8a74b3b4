"""How long the steps of a ragged training run wait while an 80-layer Llama compiles, and how soon it is compiled."""

from __future__ import annotations

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

PATIENCE = 90


def train(background: bool) -> None:
    import stoker
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_num_threads(1)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model, lengths = LlamaForCausalLM(LlamaConfig(num_hidden_layers=80, use_cache=False, **sizes)), random.Random(0)

    def step(call: Callable[..., Any]) -> float:
        tokens, start = torch.randint(256, (2, lengths.randrange(8, 40))), time.perf_counter()
        call(tokens, labels=tokens).loss.backward()
        return time.perf_counter() - start

    eager = statistics.median(step(model) for _ in range(7))
    compiled, start, worst, streak = stoker.compile(model, background=background), time.perf_counter(), 0.0, 0
    while streak < 4 and time.perf_counter() - start < PATIENCE:
        before = stoker.stats()
        worst = max(worst, step(compiled))
        streak = streak + 1 if (stoker.stats() - before).calls_compiled else 0
    ready = time.perf_counter() - start
    print(f"background={background}: eager step {eager:.2f} s, worst step {worst:.2f} s, compiled after {ready:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(background=sys.argv[1] == "background")
    else:
        for way in "background", "waiting":
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
                subprocess.run(
                    [sys.executable, __file__, way], env={**os.environ, "STOKER_CACHE_DIR": cache}, check=True
                )
