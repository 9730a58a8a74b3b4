"""Trains a small, unmodified Hugging Face GPT-2 on Python's own help topics, one byte to a token.

Training starts at once in eager PyTorch, and compiled steps take over when they are ready. Run it again, and
they come from the cache.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import stoker
import torch
from tqdm import tqdm
from transformers import GPT2Config, GPT2LMHeadModel

BATCH, CONTEXT = 8, 128


def make_model() -> GPT2LMHeadModel:
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0, use_cache=False))
    model.loss_type = "ForCausalLM"
    return model


def train(model: torch.nn.Module, text: torch.Tensor, steps: int) -> dict[str, list[float]]:
    """Returns the milliseconds of each step, by how it ran."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    milliseconds: dict[str, list[float]] = {"eager": [], "compiled": []}
    progress = tqdm(range(1, steps + 1), unit="step")
    for step in progress:
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        tokens = text[starts + torch.arange(CONTEXT)]
        compiled_calls, start = stoker.stats().calls_compiled, time.perf_counter()

        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        engine = "compiled" if stoker.stats().calls_compiled > compiled_calls else "eager"
        milliseconds[engine].append((time.perf_counter() - start) * 1000)
        if engine == "compiled" and len(milliseconds[engine]) == 1:
            progress.write(f"The plan took over at step {step}.")
        progress.set_postfix_str(f"loss {loss.item():.3f}, {engine}", refresh=False)
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    model = stoker.compile(make_model())
    milliseconds = train(model, text, steps)

    for engine, times in milliseconds.items():
        if times:
            print(f"{engine:>8}: {len(times):4} steps, {statistics.median(times):6.1f} ms each at the median")
    if not milliseconds["compiled"]:
        print("No step ran compiled. Ask for more --steps, or set STOKER_LOG=compiles,breaks to see why.")
    stoker.wait()
    stats = stoker.stats()
    print(f"traces: {stats.traces}, kernels built: {stats.local_builds}, plans from the cache: {stats.cache_hits}")


if __name__ == "__main__":
    main()
