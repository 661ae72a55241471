"""Wrappers whose text model is another family's, as they are published."""

import json

import pytest
import transformers
from safetensors.torch import load_file, save_file

from aserve.errors import StartError
from aserve.models.registry import open_checkpoint
from tests.checkpoint.test_wrappers import QWEN_TOWER, TOWER
from tests.models.checks import assert_serves, edit_config
from tests.tiny import save_tiny_model

MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}
# Each with its text model's family, what it changes in that one's config, and its tower.
WRAPPERS = {
    "qwen3_vl": ("qwen3", {"rope_parameters": MROPE}, {**QWEN_TOWER, "deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ("qwen3_moe", {"rope_parameters": MROPE}, {**QWEN_TOWER, "deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": ("qwen2", {"rope_parameters": {**MROPE, "mrope_section": [2, 3, 3]}}, QWEN_TOWER),
    "idefics3": ("llama", {}, {**TOWER, "image_size": 32, "patch_size": 4}),
    "mistral3": ("mistral", {}, {**TOWER, "model_type": "pixtral", "head_dim": 8, "image_size": 28}),
    "kimi_k25": ("deepseek_v3", {}, TOWER),
}


def save_wrapper(folder, wrapper, family=None):
    """Returns transformers' whole model."""
    usual_family, changes, tower = WRAPPERS[wrapper]
    text = save_tiny_model(folder / "text", family or usual_family)
    entries = text.config.to_dict() | changes
    if wrapper.startswith("qwen"):
        del entries["model_type"]
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=entries, vision_config=dict(tower), tie_word_embeddings=text.config.tie_word_embeddings
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    return model.eval()


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_serves_its_text_model(tmp_path, wrapper):
    assert_serves(tmp_path, save_wrapper(tmp_path, wrapper))
    assert open_checkpoint(str(tmp_path)).stored_config == stored_config(tmp_path)


def test_mistral_3_may_hold_a_ministral(tmp_path):
    assert_serves(tmp_path, save_wrapper(tmp_path, "mistral3", "ministral3"))


def test_the_flat_config_of_qwen2_5_vl(tmp_path):
    model, config = save_wrapper(tmp_path, "qwen2_5_vl"), stored_config(tmp_path)
    flat = config.pop("text_config") | config | {"rope_theta": 10000.0}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": flat.pop("rope_parameters")["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert any(name.startswith("visual.") for name in load_file(tmp_path / "model.safetensors"))
    assert_serves(tmp_path, model)


def test_qwen3_vl_stores_its_experts_transposed(tmp_path):
    model = save_wrapper(tmp_path, "qwen3_vl_moe")
    stacks = {name: tensor.mT.contiguous() for name, tensor in model.state_dict().items() if ".experts." in name}
    save_file(load_file(tmp_path / "model.safetensors") | stacks, tmp_path / "model.safetensors")
    assert_serves(tmp_path, model)


def test_kimi_k2_is_a_deepseek_v3_under_its_own_name(tmp_path):
    model = save_wrapper(tmp_path, "kimi_k25")
    edit_config(tmp_path, text_config=stored_config(tmp_path)["text_config"] | {"model_type": "kimi_k2"})
    edit_config(tmp_path / "text", model_type="kimi_k2")
    assert_serves(tmp_path, model)
    assert_serves(tmp_path / "text", model)


@pytest.mark.parametrize("model_type", ["t5", 3, ["llama"], "idefics3", "gemma3"])
def test_a_text_model_that_is_not_served_is_refused(tmp_path, model_type):
    config = {"model_type": "mistral3", "text_config": {"model_type": model_type}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=r"text_config's model_type .* is not supported"):
        open_checkpoint(str(tmp_path))
