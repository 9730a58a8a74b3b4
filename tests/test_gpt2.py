"""An unmodified Hugging Face GPT-2 trains as one graph, and follows eager across the swap."""

import pytest
import stoker
import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS = 6


def train(wrap):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = wrap(GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(STEPS):
        tokens = torch.randint(96, (4, 24))
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def test_training_with_dropout_follows_eager_across_the_swap(counted):
    want_losses, want_weights = train(lambda model: model)
    losses, weights = train(stoker.compile(fullgraph=True, swap_after=2))
    assert losses == pytest.approx(want_losses, rel=1e-4)
    torch.testing.assert_close(weights, want_weights, rtol=1e-4, atol=1e-4)
    stats = counted()
    assert (stats.calls_eager, stats.calls_compiled, stats.graphs, stats.failures) == (2, STEPS - 2, 1, 0)
    assert stats.kernels > 0


def test_a_restart_traces_and_builds_nothing_though_the_model_never_ran_eagerly(processes):
    job = """
        import json, torch, stoker
        from transformers import GPT2Config, GPT2LMHeadModel
        sizes = {"vocab_size": 96, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
        model = stoker.compile(GPT2LMHeadModel(GPT2Config(**sizes)), background=False)
        for tokens in torch.randint(96, (3, 4, 24)):
            model(input_ids=tokens, labels=tokens).loss.backward()
        stoker.wait()
        print(json.dumps(vars(stoker.stats())))
    """
    cold, warm = processes.run(job), processes.run(job)
    assert cold["traces"] == 1 and cold["local_builds"] > 0
    assert (warm["traces"], warm["local_builds"], warm["calls_compiled"], warm["calls_eager"]) == (0, 0, 3, 0)
