"""Decoders without a file of ours, on transformers' modules. `python -m bench.model_types` tries every type."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from aserve.cli import main
from aserve.errors import StartError
from aserve.messages import UpdateWeights
from tests.api.serving import serving
from tests.engine.speculation.pairs import accepted
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.any_type import save_any_type
from tests.models.checks import (
    HTTP_SETTINGS,
    assert_serves,
    assert_serves_mixed_traffic,
    assert_serves_over_http,
    edit_config,
)
from tests.tiny import DEVICE, longrope, save_tiny_model

TYPES = {
    "learned positions, a scale for each layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "a head of another width": ("opt", {"word_embed_proj_dim": 32}),
    "windows, scaled logits": ("cohere2", {}),
    "a window that only the mask states": ("phimoe", {}),
    "soft caps": ("gemma2", {}),
    "sinks, experts": ("gpt_oss", {}),
    "values narrower than keys": ("deepseek_v3", {}),
    "a wrapper": ("got_ocr2", {}),
}
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo")
    return folder, save_any_type(folder, "olmo3")


def assert_refused(folder, pattern, **settings):
    with pytest.raises(StartError, match=pattern) as refusal, Harness(folder, **settings):
        pass
    assert "\n" not in str(refusal.value)


async def test_a_type_without_a_file_is_served_and_the_plan_says_how(olmo, caplog):
    folder, model = olmo
    with caplog.at_level(logging.INFO, "aserve"):
        async with serving(folder, **HTTP_SETTINGS, dtype="float32") as client:
            await assert_serves_over_http(client, model)
    assert "Implementation: transformers' Olmo3ForCausalLM" in caplog.text
    assert "window 24" in caplog.text


@pytest.mark.parametrize("name", TYPES)
def test_types(tmp_path, name):
    model_type, entries = TYPES[name]
    model = save_any_type(tmp_path, model_type, **entries)
    with Harness(tmp_path, model_impl="transformers", chunked_prefill_size=40) as engine:
        assert_serves_mixed_traffic(engine, model)
    assert engine.info.plan["model_impl"] == "transformers"


@pytest.mark.parametrize(
    ("model_type", "entries", "cause"),
    [
        ("lfm2", {}, "its conv layers"),
        ("gpt_neo", {}, "do not use transformers' attention hook"),
        ("falcon", {"alibi": True}, "not causal over|do not use transformers' attention hook"),
        ("llama4_text", {"layer_types": ["full_attention"] * 4}, "count tokens themselves"),
        ("plbart", {}, "differ by .* plain forward pass"),  # It ignores the positions that it is given.
    ],
)
def test_models_that_would_be_wrong_are_refused_even_in_16_bits(tmp_path, model_type, entries, cause):
    save_any_type(tmp_path, model_type, **entries)
    assert_refused(tmp_path, cause, dtype="bfloat16")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_impl": "native"}, "no code of its own for a olmo3"),
        ({"quantization": "fp8"}, "does not support --quantization"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "fp8"}}}, "a quantized checkpoint"),
        ({"enable_torch_compile": True}, "does not support --enable-torch-compile"),
        ({"speculative_algorithm": "EAGLE3"}, "does not support --speculative-algorithm EAGLE3"),
        ({"context_length": 513}, "exceeds the model's 512 positions"),
        ({"hf_overrides": {"vocab_size": 500}}, r"has the shape \[512, 64\]"),
    ],
)
def test_settings_that_it_cannot_honour(olmo, settings, cause):
    assert_refused(olmo[0], cause, **settings)


def test_check(olmo, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    command = ["check", "--model", str(olmo[0]), "--skip-tokenizer-init", "--card-memory", "80"]
    assert main(command) == 0
    assert "Olmo3ForCausalLM, as a fallback" in (plan := capsys.readouterr().out)
    assert "CUDA graphs: decodes of up to" in plan
    for flags, cause in (("--tp 2", "does not support --tp"), ("--runner pooling", "cannot pool")):
        assert main([*command, *flags.split()]) == 1
        assert cause in capsys.readouterr().err


def test_code_that_reads_tensors_on_the_host_is_planned_without_graphs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    save_any_type(tmp_path, "olmo2", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert main(["check", "--model", str(tmp_path), "--skip-tokenizer-init", "--card-memory", "80"]) == 0
    assert "CUDA graphs: off, because the model's code reads tensors on the host." in capsys.readouterr().out


def test_longrope_ends_where_its_factors_would_follow_the_longest_request(tmp_path):
    save_tiny_model(tmp_path, "phi3", rope_parameters=longrope(pairs=12))
    with Harness(tmp_path, model_impl="transformers") as engine:
        assert engine.info.context_length == 32


def test_overrides_and_a_draft(olmo, tmp_path):
    folder, _ = olmo
    model = AutoModelForCausalLM.from_pretrained(folder, sliding_window=9)
    save_tiny_model(tmp_path)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path)}
    assert_serves(folder, model, hf_overrides={"sliding_window": 9}, **drafting)
    drafting["speculative_draft_model_path"] = str(folder)
    assert_refused(tmp_path, "The draft .* is a olmo3", **drafting)


def test_accepted_drafts(tmp_path):
    model = save_tiny_model(tmp_path)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path)}
    with Harness(tmp_path, model_impl="transformers", disable_speculative_backoff=True, **drafting) as engine:
        replies = engine.generate(random_prompts(5, 30), 12)
    assert accepted(replies) > 0
    for reply in replies:
        assert_matches_oracle(model, reply)


def test_new_weights_load_in_place_or_not_at_all(olmo, tmp_path):
    second, prompts = save_any_type(tmp_path, "olmo3", seed=1), random_prompts(45)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    spoiled = {
        f"lacks the tensor {UP}": {name: tensor for name, tensor in tensors.items() if name != UP},
        "holds NaN": tensors | {UP: tensors[UP] * torch.nan},
        "holds model.extra": tensors | {"model.extra": torch.ones(2)},
    }
    with Harness(olmo[0]) as engine:
        for cause, stored in spoiled.items():
            save_file(stored, tmp_path / "model.safetensors")
            assert cause in engine.control(UpdateWeights(str(tmp_path)))
        assert_matches_oracle(olmo[1], *engine.generate(prompts))
        save_file(tensors, tmp_path / "model.safetensors")
        assert engine.control(UpdateWeights(str(tmp_path))) is None
        assert_matches_oracle(second, *engine.generate(prompts))


def test_dummy_weights_follow_the_seed(olmo):
    def generate(seed):
        with Harness(olmo[0], load_format="dummy", random_seed=seed) as engine:
            return engine.generate(random_prompts(5))[0].tokens

    assert generate(1) == generate(1) != generate(2)


def test_a_models_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda prompt="": "y")  # transformers asks unless it is told.
    folder, mark = tmp_path / "model", tmp_path / "ran"
    model = save_tiny_model(folder)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type="own", auto_map=auto_map)
    assert_refused(folder, "pass --trust-remote-code")
    assert not mark.exists()
    assert_serves(folder, model, trust_remote_code=True)
    assert mark.exists()


@pytest.mark.gpu
def test_the_budget_holds_the_graphs_of_many_kernels(tmp_path):
    """The driver's memory for them grows with each kernel, and the fallback has several times as many."""
    save_tiny_model(tmp_path, "llama", num_hidden_layers=32)
    steps = {}
    for model_impl in ("native", "transformers"):
        with Harness(
            tmp_path, model_impl=model_impl, dtype="bfloat16", device=DEVICE, max_running_requests=512
        ) as engine:
            steps[model_impl] = engine.info.memory["steps"]
    assert steps["transformers"] > steps["native"] + 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "olmo3", "gpt2", "olmoe"])
def test_steps_are_captured_in_16_bits(tmp_path, model_type):
    from bench.matrix import Oracle, traffic

    save_any_type(tmp_path, model_type)
    with Harness(tmp_path, model_impl="transformers", dtype="bfloat16", device=DEVICE) as engine:
        _, fault = Oracle(tmp_path).judge(traffic(engine))
    assert not fault
    if model_type != "olmoe" or torch.cuda.get_device_capability() == (9, 0):  # Elsewhere grouped_mm may wait.
        assert engine.info.plan["decode_graph_size"] and engine.info.plan["prefill_graph_size"]
