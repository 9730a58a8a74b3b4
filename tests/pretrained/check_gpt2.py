"""Pretrained GPT-2 against eager PyTorch. `make test-pretrained` runs this, and downloads about 550 MB once."""

import copy

import pytest
import stoker
import torch
import transformers

NAME = "openai-community/gpt2"
PROMPTS = ["The lighthouse keeper climbed the stairs and", "Water boils at"]
TEXT = (
    "The stoker kept the fire under the boiler through the night, and the ship made good time. "
    "By morning the coal was low, the sea was calm, and the harbour lights were in sight. "
    "He wiped his hands, climbed the ladder, and stood for a while in the cold air before he slept."
)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")


@pytest.fixture(scope="module")
def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.fixture(scope="module", autouse=True)
def routed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_BACKGROUND", "0")
        stoker.install()
        yield


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_generation_gives_eagers_tokens(cache, tokenizer, pretrained, counted):
    def generate():
        prompts = tokenizer(PROMPTS, return_tensors="pt", padding=True)
        keywords = {"do_sample": False, "cache_implementation": cache, "pad_token_id": tokenizer.pad_token_id}
        return pretrained.eval().generate(**prompts, min_new_tokens=12, max_new_tokens=12, **keywords).tolist()

    want = generate()
    pretrained.forward = torch.compile(pretrained.forward, fullgraph=True)
    try:
        assert generate() == want
    finally:
        del pretrained.forward
    assert (counted().calls_compiled, counted().calls_eager, counted().failures) == (12, 0, 0)
    assert counted().kernels > 0


def test_a_fine_tune_with_trainer_follows_eagers_loss(tokenizer, pretrained, counted, tmp_path):
    rows = torch.tensor(tokenizer(TEXT).input_ids[:48]).view(4, 12)

    def losses(compiled):
        arguments = transformers.TrainingArguments(
            tmp_path,
            torch_compile=compiled,
            max_steps=6,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(copy.deepcopy(pretrained), arguments, train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    want, got = losses(False), losses(True)
    assert got == pytest.approx(want, rel=1e-3) and sum(got[-2:]) < sum(got[:2])
    assert (counted().calls_compiled, counted().calls_eager, counted().failures) == (6, 0, 0)
    assert counted().kernels > 0 and counted().graph_breaks == 0
