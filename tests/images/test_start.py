"""Which checkpoints see, what seeing costs, and that those which don't pay nothing."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import aserve
from aserve.engine.startup.card import Card
from aserve.engine.startup.memory import GIB, divide_memory
from aserve.engine.startup.resolve import resolve_plan
from aserve.messages import ImageSpan, UpdateWeights
from aserve.models.registry import open_checkpoint
from aserve.models.vision.registry import choose_vision
from aserve.models.vision.tower import VisionTower
from aserve.settings.engine import EngineSettings
from bench.images import model_folder
from tests.api.serving import small
from tests.harness import Harness
from tests.images.models import FAMILIES, IMAGE, noise, save_vision_model, user
from tests.models.checks import edit_config

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 3, "logprobs": True}


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def without(part):
    return lambda folder: edit_tensors(folder, lambda old: {name: old[name] for name in old if part not in name})


@pytest.fixture
def folder(oracle_of, tmp_path):
    return shutil.copytree(oracle_of("qwen3_vl").folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda folder: None, {"language_model_only": True}, "--language-model-only is set"),
        (without("visual."), {}, "no vision weights"),
        (lambda folder: edit_config(folder, remove=["vision_config"]), {}, "no vision_config"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (
            lambda folder: edit_tensors(folder, lambda old: old | {"model.visual.a.weight_scale": torch.ones(1)}),
            {},
            "tower is quantized",
        ),
    ],
)
def test_a_wrapper_that_cannot_see_serves_text(oracle_of, folder, caplog, change, settings, cause):
    change(folder)
    with caplog.at_level("INFO", "aserve"), aserve.LLM(folder, **small(settings)) as llm:
        oracle_of("qwen3_vl").check(llm.chat(user("Hello")[0], **GREEDY), *user("Hello"))
        with pytest.raises(aserve.RequestError, match=rf"content\[0\].image holds an image.*{cause}"):
            llm.chat(user(noise(8, 8))[0])
    assert caplog.text.count(cause) == 1


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (without("visual.merger.norm.weight"), {}, "lacks the tensor visual.merger.norm.weight"),
        (lambda folder: None, {"mm_processor_kwargs": {"patch_size": 8}}, "image processor cannot run"),
        (lambda folder: edit_config(folder, vision_config={"depth": "deep"}), {}, "--language-model-only"),
    ],
)
def test_a_broken_tower_stops_the_start(folder, change, settings, cause):
    change(folder)
    with pytest.raises(aserve.StartError, match=cause):
        aserve.LLM(folder, **small(settings))


def test_a_step_must_hold_an_image_that_attends_both_ways(oracle_of):
    with pytest.raises(aserve.StartError, match="image's 36 tokens in one step"):
        aserve.LLM(oracle_of("gemma3").folder, **small({"chunked_prefill_size": 35}))


def test_published_spellings(oracle_of, tmp_path):
    """Gemma 3 has SigLIP's older names, and a processor's own file may hold the only template."""
    oracle, chat = oracle_of("gemma3"), user(noise(30, 30), "Hi")
    folder = shutil.copytree(oracle.folder, tmp_path / "copy")

    def older(name):
        return name.replace("vision_tower.vision_model.", "vision_tower.").replace("tower.", "tower.vision_model.")

    edit_tensors(folder, lambda old: {older(name): tensor for name, tensor in old.items()})
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    with aserve.LLM(folder, **small({})) as llm:
        oracle.check(llm.chat(chat[0], **GREEDY), *chat)


def test_new_weights_reach_the_tower_and_outdate_its_features(folder, tmp_path):
    def logprob(engine):
        request = replace(engine.request([9, *[IMAGE] * 4, 9], 1), image_spans=(ImageSpan(1, image),))
        return engine.run([request])[0].logprobs[0].logprob

    other = save_vision_model(tmp_path / "other", "qwen3_vl", seed=1).folder
    with Harness(other) as engine:
        image = choose_vision(engine.settings, open_checkpoint(str(other))).vision.preprocess(noise(16, 16))
        expected = logprob(engine)
    with Harness(folder) as engine:
        assert logprob(engine) != pytest.approx(expected, abs=1e-4)
        assert engine.control(UpdateWeights(str(other))) is None
        assert logprob(engine) == pytest.approx(expected, abs=1e-4)


def test_the_budget_holds_the_tower_and_its_largest_image():
    def budget(**given):
        settings = EngineSettings(model=str(model_folder()), load_format="dummy", **given)
        plan = resolve_plan(settings, open_checkpoint(settings.model), card=Card.of_size(80, 9.0))
        return divide_memory(settings, plan, 78 * GIB, plan.weight_bytes, 0)

    text, seeing = budget(language_model_only=True), budget()
    small_images = budget(mm_processor_kwargs={"max_pixels": 1 << 20})
    assert (seeing.weights - text.weights) / 2 == pytest.approx(456e6, rel=0.01)
    assert text.steps < small_images.steps < text.steps + GIB < seeing.steps
    assert seeing.pool < small_images.pool < text.pool


@pytest.mark.parametrize("name", [name for name in FAMILIES if "qwen" in name])
def test_encoding_never_waits_for_the_device(oracle_of, name):
    """Tensors on the meta device have no values, so reading one back fails."""
    settings = EngineSettings(model=str(oracle_of(name).folder))
    vision = choose_vision(settings, open_checkpoint(settings.model)).vision
    features = VisionTower(vision, torch.device("meta"), torch.bfloat16)(vision.preprocess(noise(64, 40)))
    assert (features.shape, features.dtype) == ((vision.num_levels, 40, 64), torch.bfloat16)


@pytest.mark.parametrize("name", ["gemma3", "idefics3", "qwen2_5_vl"])
def test_no_tower_needs_cudnn(oracle_of, name):
    """On a GPU its convolutions in float32 are too coarse to match transformers on a CPU."""
    settings = EngineSettings(model=str(oracle_of(name).folder))
    vision = choose_vision(settings, open_checkpoint(settings.model)).vision
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        VisionTower(vision, torch.device("cpu"), torch.float32).warm_up()
    assert "aten::convolution" not in {event.name for event in profile.events()}


def test_windows_of_one_size_share_a_call(oracle_of):
    settings = EngineSettings(model=str(oracle_of("qwen2_5_vl").folder))
    vision = choose_vision(settings, open_checkpoint(settings.model)).vision
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        VisionTower(vision, torch.device("cpu"), torch.float32)(vision.preprocess(noise(72, 88)))
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert len(calls) == 4 + 1  # The nine windows have four sizes, and the other block attends to the whole.


def test_without_a_tower_nothing_for_images_is_imported(oracle_of):
    """`import transformers` itself loads Pillow's core wherever that is installed, but none of the rest."""
    script = """
import sys, aserve
with aserve.LLM(sys.argv[1], device="cpu", language_model_only=True) as llm:
    llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1)
print([name for name in sys.modules if name.endswith(("images.decoding", "torchvision")) or ".modeling_qwen" in name])
"""
    run = subprocess.run([sys.executable, "-c", script, oracle_of("qwen3_vl").folder], capture_output=True, text=True)
    assert run.stdout == "[]\n", run.stderr
