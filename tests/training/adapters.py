"""Adapters that PEFT writes, and the comparison with its models."""

import copy

import peft
import pytest
import torch

from tests.tiny import oracle_logprobs

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}


def save_adapter(folder, model, seed=0, **options):
    """Returns PEFT's model, with the adapter beside the weights and not merged into them."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        for name, tensor in adapted.named_parameters():
            if "lora_B" in name:
                tensor.normal_(0, 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)  # Else it asks the hub about the base.
    return adapted.eval()


def assert_scores(model, prompt, tokens, scores):
    table = oracle_logprobs(model, [*prompt, *tokens])[len(prompt) - 1 : -1]
    assert len(tokens) > 0
    assert scores == pytest.approx(table[range(len(tokens)), tokens].tolist(), abs=1e-3)
    assert scores == pytest.approx(table.amax(1).tolist(), abs=1e-3)


def assert_completes(model, prompt, completion):
    assert_scores(model, prompt, completion.token_ids, [entry.logprob for entry in completion.logprobs])


async def assert_runs(engine, model, prompt, name="base", max_tokens=5):
    completion = await engine.generate(
        prompt, **GREEDY, max_tokens=max_tokens, lora_path=None if name == "base" else name
    )
    assert_completes(model, prompt, completion)
    return completion
