"""LoRA adapters, against PEFT."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import aserve
from tests.api.serving import serving
from tests.checkpoint.test_wrappers import save_wrapper
from tests.harness import random_prompts
from tests.models.checks import HTTP_SETTINGS
from tests.models.packed import PACKED, pack_checkpoint, with_values
from tests.models.quantized import LAYOUTS, quantize_checkpoint, save_wide_model, simulate
from tests.tiny import oracle_logprobs, save_tiny_model
from tests.training.adapters import GREEDY, assert_completes, assert_runs, assert_scores, save_adapter

SETTINGS = {**HTTP_SETTINGS, "dtype": "float32", "served_model_name": "base", "allow_admin_without_key": True}
PROMPTS = random_prompts(70, 3)
KINDS = {
    "plain": {},
    "rslora": {"r": 20, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]},
    "patterns": {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {r"1\.mlp\.down_proj": 20, "proj": 99, "o_proj": 1}},
    "one layer": {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a base model and its adapters, and the oracles by name."""
    folder = tmp_path_factory.mktemp("lora")
    models = {"base": save_tiny_model(folder / "base", attention_bias=True)}
    for seed, (name, options) in enumerate(KINDS.items()):
        models[name] = save_adapter(folder / name, models["base"], seed, **options)
    return folder, models


def engine_with(folder, names=KINDS, **settings):
    paths = [f"{name}={folder / name}" for name in names]
    return aserve.Engine(folder / "base", **{**SETTINGS, "lora_paths": paths or None, **settings})


async def assert_burst(engine, models):
    """Every model gets the same prompts, twice, so a prefix that crossed over would show."""
    for is_warm in (False, True):
        calls = [
            assert_runs(engine, model, prompt, model_name) for model_name, model in models.items() for prompt in PROMPTS
        ]
        hits = [completion.cached_tokens > 0 for completion in await asyncio.gather(*calls)]
        assert hits == [is_warm, False] * len(models)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1},
        {"max_loras": 2, "speculative_algorithm": "NGRAM", "disable_speculative_backoff": True},
        {"speculative_algorithm": "STANDALONE", "disable_speculative_backoff": True},
        {"tp": 2, "device": "cpu"},
        {"enable_torch_compile": True},
    ],
    ids=str,
)
async def test_a_burst_that_mixes_adapters_and_the_base(saved, settings):
    folder, models = saved
    assert all(
        (oracle_logprobs(models[name], PROMPTS[0]) - oracle_logprobs(models["base"], PROMPTS[0])).abs().max() > 0.1
        for name in KINDS
    )
    if settings.get("speculative_algorithm") == "STANDALONE":
        settings = {**settings, "speculative_draft_model_path": folder / "base"}
    async with engine_with(folder, **settings) as engine:
        await assert_burst(engine, models)


async def test_retracted_requests_give_up_their_slots_and_get_them_back(saved):
    folder, models = saved
    async with engine_with(folder, max_loras=3, max_total_tokens=224) as engine:
        await asyncio.gather(
            *(assert_runs(engine, model, PROMPTS[1], name, max_tokens=150) for name, model in models.items())
        )


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),
        ("gemma4_text", ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj"]),
        ("qwen3_5_text", "all-linear"),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("nemotron_h", ["in_proj", "q_proj"]),
    ],
)
async def test_other_families(tmp_path, family, targets):
    base = save_tiny_model(tmp_path / "base", family)
    models = {"base": base, "one": save_adapter(tmp_path / "one", base, target_modules=targets)}
    async with engine_with(tmp_path, ["one"]) as engine:
        await asyncio.gather(*(assert_runs(engine, model, PROMPTS[0], name) for name, model in models.items()))


async def test_an_adapter_whose_targets_also_matched_a_tower_that_training_never_ran(tmp_path):
    save_wrapper(tmp_path / "base", "gemma3")
    base = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    adapted = save_adapter(tmp_path / "trained", base, target_modules=["q_proj", "v_proj"])
    for name, tensor in adapted.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            tensor.data.zero_()
    adapted.save_pretrained(tmp_path / "one", save_embedding_layers=False)
    async with engine_with(tmp_path, ["one"]) as engine:
        await assert_runs(engine, adapted, PROMPTS[0], "one")
    with pytest.raises(aserve.StartError, match=r"changes model\.vision_tower"):
        async with engine_with(tmp_path, ["trained"]):
            pass


async def test_a_4_bit_base(tmp_path):
    base = with_values(save_wide_model(tmp_path / "base"), pack_checkpoint(tmp_path / "base", PACKED["gptq act-order"]))
    models = {"base": base, "one": save_adapter(tmp_path / "one", base)}
    async with engine_with(tmp_path, ["one"]) as engine:
        await assert_burst(engine, models)


async def test_an_8_bit_base(tmp_path):
    base, layout = save_wide_model(tmp_path / "base"), LAYOUTS["channel int8"]
    adapted = save_adapter(tmp_path / "one", base)
    values = quantize_checkpoint(tmp_path / "base", layout)
    async with engine_with(tmp_path, ["one"], device="cpu") as engine:
        await assert_runs(engine, simulate_below(adapted, values, layout), PROMPTS[1], "one", max_tokens=2)


def simulate_below(adapted, values, layout):
    """Rounds the base layers' weights and inputs, and leaves the adapters' inputs alone."""
    layers = {name: module for name, module in adapted.base_model.model.named_modules() if hasattr(module, "lora_A")}
    for name, layer in layers.items():
        adapted.base_model.model.set_submodule(name, layer.base_layer)
    rounded = simulate(adapted.base_model.model, values, layout)
    for name, layer in layers.items():
        layer.base_layer = rounded.get_submodule(name)
        rounded.set_submodule(name, layer)
    return rounded


async def test_a_name_that_is_loaded_again_shares_no_prefix_and_running_requests_keep_the_old(saved):
    folder, models = saved
    async with engine_with(folder, [], enable_lora=True, max_lora_rank=20, max_loras=2) as engine:
        await engine.load_lora_adapter("a", folder / "plain", pinned=True)
        await assert_runs(engine, models["plain"], PROMPTS[0], "a")
        stream = engine.stream(PROMPTS[1], **GREEDY, max_tokens=60, lora_path="a")
        parts = [await anext(stream)]
        await engine.pause_generation("in_place")
        await engine.load_lora_adapter("a", folder / "rslora", load_inplace=True)
        await engine.continue_generation()
        assert (await assert_runs(engine, models["rslora"], PROMPTS[0], "a")).cached_tokens == 0
        parts += [part async for part in stream]
        scores = [entry for part in parts for entry in part.logprobs]
        assert_scores(models["plain"], PROMPTS[1], [one.token_id for one in scores], [one.logprob for one in scores])

        await engine.unload_lora_adapter("a")
        with pytest.raises(aserve.RequestError, match="'a' is neither the model nor a loaded"):
            await engine.generate(PROMPTS[1], lora_path="a")
        await engine.load_lora_adapter("a", folder / "patterns")
        assert (await assert_runs(engine, models["patterns"], PROMPTS[0], "a")).cached_tokens == 0


async def test_replacing_a_pinned_adapter_frees_its_slot(saved):
    folder, models = saved
    paths = [{"name": "a", "path": folder / "plain", "pinned": True}, {"name": "x", "path": folder / "rslora"}]
    async with engine_with(folder, lora_paths=paths, max_loras=2, scheduling_policy="priority") as engine:
        await assert_runs(engine, models["plain"], PROMPTS[1], "a")
        await engine.pause_generation()
        last = asyncio.create_task(engine.generate(PROMPTS[1], **GREEDY, max_tokens=2, lora_path="a", priority=9))
        await asyncio.sleep(0.05)
        await engine.load_lora_adapter("a", folder / "patterns", pinned=True, load_inplace=True)
        calls = [
            assert_runs(engine, models[kind], PROMPTS[1], name) for kind, name in [("patterns", "a"), ("rslora", "x")]
        ]
        await asyncio.gather(*calls, engine.continue_generation())
        assert_completes(models["plain"], PROMPTS[1], await last)


async def test_both_peers_routes_and_fields(saved):
    folder, models = saved
    flags = {"lora_modules": json.dumps({"name": "plain", "path": str(folder / "plain")}), "max_cpu_loras": 2}
    async with serving(folder / "base", **SETTINGS, **flags, max_device_loras=2) as client:
        load = {"lora_name": "one layer", "lora_path": str(folder / "one layer")}
        assert "must stay" in await client.refusal("/load_lora_adapter", {**load, "pinned": True})
        assert (await client.json("/v1/load_lora_adapter", load))["loaded_adapters"].keys() == {"plain", "one layer"}
        assert "is loaded" in await client.refusal("/load_lora_adapter", load)
        assert "--max-host-loras" in await client.refusal("/load_lora_adapter", {**load, "lora_name": "third"})
        assert "own name" in await client.refusal("/load_lora_adapter", {**load, "lora_name": "base"})
        assert "MODEL:ADAPTER" in await client.refusal("/load_lora_adapter", {**load, "lora_name": "base:x"})
        cards = (await client.json("/v1/models"))["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [
            ("base", None),
            ("plain", "base"),
            ("one layer", "base"),
        ]

        names, params = ["plain", None, "one layer"], {"temperature": 0, "max_new_tokens": 4}
        body = {"input_ids": [PROMPTS[0]] * 3, "lora_path": names, "sampling_params": params, "return_logprob": True}
        replies = await client.json("/generate", body)
        for name, reply in zip(names, replies, strict=True):
            scores = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
            assert_scores(models[name or "base"], PROMPTS[0], reply["output_ids"], scores)
        assert replies[0]["output_ids"] != replies[1]["output_ids"]
        for fields in ({"model": "plain"}, {"model": "base:plain", "lora_path": "one layer"}, {"lora_path": "plain"}):
            reply = await client.complete(prompt=PROMPTS[0], max_tokens=4, return_token_ids=True, **fields)
            assert reply["choices"][0]["token_ids"] == replies[0]["output_ids"]

        scored = await client.json(
            "/v1/score", {"model": "plain", "query": PROMPTS[0], "items": [[5]], "label_token_ids": [7]}
        )
        expected = oracle_logprobs(models["plain"], [*PROMPTS[0], 5])[-1, 7].exp().item()
        assert scored["scores"] == [[pytest.approx(expected, rel=1e-3)]]

        assert (await client.json("/unload_lora_adapter", {"lora_name": "plain"}))["success"]
        for model in ("plain", "base:plain", "bsae"):
            assert "neither" in await client.refusal("/v1/completions", {"prompt": PROMPTS[1], "model": model})
        status, text = await client.send("/v1/unload_lora_adapter", {"lora_name": "plain"})
        assert (status, json.loads(text)["success"]) == (400, False)


def with_tensors(change):
    def spoil(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "adapter_model.safetensors")

    return spoil


def with_options(**options):
    def spoil(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | options))

    return spoil


def with_module(name):
    return with_tensors(
        lambda t: t.update({f"{name}.lora_{x}.weight": t[f"{Q}.lora_{x}.weight"].clone() for x in "AB"})
    )


FAULTS = {
    "model.layers.7.mlp.up_proj, which this model lacks": with_module("base_model.model.model.layers.7.mlp.up_proj"),
    "lm_head, which this model lacks or cannot": with_module("base_model.model.lm_head"),
    "lora_embedding_A": with_tensors(lambda t: t.update({"model.embed_tokens.lora_embedding_A": torch.ones(4, 512)})),
    "lacks .*q_proj.lora_B": with_tensors(lambda t: t.pop(f"{Q}.lora_B.weight")),
    "another base model": with_tensors(lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 5)})),
    "NaN": with_tensors(lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan)),
    "OverflowError": with_options(lora_alpha=10**400),
    "no tensors": with_tensors(dict.clear),
    "alpha_pattern is invalid": with_options(alpha_pattern={"(": 1}),
    "adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    **{
        name: with_options(**{name: value})
        for name, value in {
            "use_dora": True,
            "modules_to_save": ["lm_head"],
            "bias": "all",
            "lora_bias": True,
            "trainable_token_indices": [1],
            "alora_invocation_tokens": [1],
            "layer_replication": [[0, 2]],
            "target_parameters": ["experts.down_proj"],
            "init_lora_weights": "pissa",
            "peft_type": "IA3",
            "a_future_option": 1,
        }.items()
    },
}


async def test_a_faulty_adapter_is_refused_by_name_and_ordinary_variations_are_not(saved, tmp_path):
    folder, models = saved
    async with engine_with(folder, ["plain"]) as engine:
        for cause, spoil in FAULTS.items():
            spoil(shutil.copytree(folder / "plain", tmp_path, dirs_exist_ok=True))
            with pytest.raises(aserve.RequestError, match=cause):
                await engine.load_lora_adapter("plain", tmp_path, load_inplace=True)
        with pytest.raises(aserve.RequestError, match="rank 20, but --max-lora-rank is 16"):
            await engine.load_lora_adapter("wide", folder / "rslora")
        await assert_runs(engine, models["plain"], PROMPTS[0], "plain")

        config = (folder / "patterns" / "adapter_config.json").read_text()
        (tmp_path / "adapter_config.json").write_text(config.replace("\n", "\r\n"), "utf-8-sig")
        (tmp_path / "adapter_model.safetensors").unlink()
        torch.save(load_file(folder / "patterns" / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
        await engine.load_lora_adapter("older", tmp_path)
        await assert_runs(engine, models["patterns"], PROMPTS[0], "older")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_target_modules": "qkv_proj"}, "'plain' cannot be loaded.*--lora-target-modules leaves out"),
        ({"lora_target_modules": "q_prj"}, "names q_prj, but this model has down_proj"),
        ({"model_impl": "transformers"}, "does not support --enable-lora"),
        ({"max_lora_rank": 2}, "--max-lora-rank is 2"),
        ({"lora_paths": "a=/no/such"}, "'a' cannot be loaded.*does not exist"),
        ({"lora_paths": ["a=x", "a=y"]}, "same name"),
        ({"lora_paths": '{"name": "a"}'}, "takes NAME=PATH"),
    ],
)
async def test_refused_starts(saved, settings, cause):
    with pytest.raises(aserve.StartError, match=cause):
        await engine_with(saved[0], ["plain"], **settings).start()


async def test_without_adapters_enabled(saved):
    folder, models = saved
    async with engine_with(folder, []) as engine:
        with pytest.raises(aserve.RequestError, match="--enable-lora"):
            await engine.load_lora_adapter("a", folder / "plain")
        with pytest.raises(aserve.RequestError, match="--enable-lora"):
            await engine.generate(PROMPTS[1], lora_path="a")
        assert_completes(models["base"], PROMPTS[1], await engine.generate(PROMPTS[1], **GREEDY, max_tokens=2))
