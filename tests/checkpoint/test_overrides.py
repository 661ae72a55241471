"""--hf-overrides, and the context that each kind of RoPE scaling gives."""

import json

import pytest
import torch

import aserve
from aserve.engine.startup.resolve import resolve_context_length
from aserve.errors import StartError
from aserve.messages import LogprobParams
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from tests.harness import Harness, random_prompts
from tests.models.checks import edit_config
from tests.tiny import longrope, oracle_logprobs, save_tiny_model

PLAIN = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"sliding_attention": {"rope_type": "default", "rope_theta": 10.0}}


def config_of(folder, stored, overrides=None):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 64, **stored}))
    return open_checkpoint(str(folder), None, overrides)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 500.0},
        {"rope_parameters": PLAIN},
        {"rope_theta": 500.0, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 8}},
        {"model_type": "qwen3_5", "text_config": {"rope_parameters": PLAIN}},
    ],
)
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}},
        {"text_config": {"rope_parameters": {**YARN, "rope_theta": 500}}},
    ],
)
def test_a_scaling_in_any_spelling_replaces_the_stored_one_and_keeps_its_theta(tmp_path, stored, overrides):
    rope = config_of(tmp_path, stored, overrides).config.rope_parameters
    assert {name: value for name, value in rope.items() if name != "partial_rotary_factor"} == PLAIN | YARN


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 7}, {**YARN, "rope_theta": 7}),
        ({"rope_scaling": {"factor": 2}}, {**PLAIN, **YARN, "factor": 2}),
        ({"rope_scaling": None}, PLAIN),
    ],
)
def test_an_override_of_a_part(tmp_path, overrides, expected):
    assert config_of(tmp_path, {"rope_parameters": PLAIN | YARN}, overrides).config.rope_parameters == expected


@pytest.mark.parametrize(
    "stored",
    [{"rope_parameters": {"full_attention": PLAIN, **SLIDING}}, {"rope_theta": 500.0, "rope_local_base_freq": 10.0}],
)
@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"rope_parameters": {"full_attention": YARN}}])
def test_an_override_where_each_type_of_layer_has_its_rope(tmp_path, stored, overrides):
    config = config_of(tmp_path, {"model_type": "gemma3_text", **stored}, overrides).config
    assert config.rope_parameters == {"full_attention": PLAIN | YARN, **SLIDING}


async def test_an_engine_runs_the_overridden_model(tmp_path):
    model = save_tiny_model(tmp_path, rope_parameters=PLAIN | YARN, max_position_embeddings=64, rms_norm_eps=0.01)
    edit_config(tmp_path, rope_parameters=PLAIN, rms_norm_eps=1e-6)
    overrides, (prompt,) = {"rope_parameters": YARN, "rms_norm_eps": 0.01}, random_prompts(200)
    async with aserve.Engine(tmp_path, hf_overrides=overrides, skip_tokenizer_init=True, device="cpu") as engine:
        reply = await engine.generate(prompt, max_tokens=1, temperature=0, logprobs=True)
    assert reply.logprobs[0].logprob == pytest.approx(oracle_logprobs(model, prompt)[-1].max().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("rope", "default", "longest"),
    [
        ({}, 64, 64),
        ({"rope_type": "linear", "factor": 4.0}, 256, 256),
        ({"rope_type": "linear", "factor": 4.0, "original_max_position_embeddings": 16}, 64, 64),
        ({"rope_type": "dynamic", "factor": 4.0}, 64, 256),
        (YARN, 256, 256),
        ({**YARN, "original_max_position_embeddings": 16}, 64, 64),
        ({**LLAMA3, "original_max_position_embeddings": 16}, 64, 64),
        (longrope(pairs=64, original_max_position_embeddings=16), 64, 64),
        ({"rope_type": "proportional", "partial_rotary_factor": 0.5}, 64, 64),
    ],
)
def test_the_context_that_each_scaling_gives(tmp_path, rope, default, longest):
    def context(length):
        return resolve_context_length(EngineSettings(model="m", context_length=length), checkpoint)

    checkpoint = config_of(tmp_path, {"rope_parameters": PLAIN | rope})
    assert (context(None), context(longest)) == (default, longest)
    with pytest.raises(StartError, match=f"exceeds the model's {longest} positions"):
        context(longest + 1)


@pytest.mark.parametrize(("kind", "length"), [("linear", 200), ("dynamic", 200), ("dynamic", 60)])
def test_a_prompt_as_long_as_a_scaled_context(tmp_path, kind, length):
    rope = {**PLAIN, "rope_type": kind, "factor": 4.0}
    model = save_tiny_model(tmp_path, rope_parameters=rope, max_position_embeddings=64)
    with Harness(tmp_path, context_length=length) as engine:
        (reply,) = engine.generate(random_prompts(length - 1), 1, logprob_params=LogprobParams(prompt_start=0))
    tokens = [*reply.request.prompt, *reply.tokens]
    expected = oracle_logprobs(model, tokens)[range(length - 1), tokens[1:]]
    scores = torch.tensor([score.logprob for score in (*reply.prefill.logprobs, *reply.logprobs)])
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
