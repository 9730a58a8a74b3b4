"""A pretrained chat model from the Hugging Face hub. Run with `run.py --workloads pretrained.py`."""

from __future__ import annotations

import torch
from torch import Tensor
from workloads import Compile, Step, workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32


@workload("half")
def smollm2_generate(compile: Compile) -> Step:
    """A step is `TOKENS` calls. The tokens are given, so that rounding cannot send two engines different ways."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "The fire of a steam engine must be fed without a pause, or the pressure falls and the train stops. " * 3
    prompt, *tokens = (
        AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt")
        .input_ids[:, : 7 + TOKENS]
        .split([8, *[1] * (TOKENS - 1)], 1)
    )
    compiled = compile(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval())

    @torch.no_grad()
    def step(_index: int) -> Tensor:
        output = compiled(prompt, logits_to_keep=1)
        for token in tokens:
            output = compiled(token.contiguous(), past_key_values=output.past_key_values, logits_to_keep=1)
        return output.logits.float()

    return step
