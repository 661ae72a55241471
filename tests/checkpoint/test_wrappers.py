"""Multimodal wrappers and quantized releases of the newer families, as they are published."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from aserve.checkpoint.tensors import tower_names
from aserve.errors import StartError
from tests.engine.distributed.cluster import Cluster
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import assert_serves, edit_config
from tests.models.quantized import LAYOUTS, quantize, save_mxfp4
from tests.tiny import save_tiny_model

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TOWERS = {
    "qwen3_5": QWEN_TOWER,
    "qwen3_5_moe": QWEN_TOWER,
    "gemma3": {**TOWER, "image_size": 32, "patch_size": 2},
    "gemma4": {**TOWER, "num_key_value_heads": 2, "head_dim": 8},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16},
}


def save_wrapper(folder, wrapper):
    """transformers' own wrapper around a tiny text model, which it returns."""
    text = save_tiny_model(folder / "text", f"{wrapper}_text")
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=TOWERS[wrapper]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    return text


@pytest.mark.parametrize("wrapper", TOWERS)
def test_a_wrapper_serves_its_text_model(tmp_path, wrapper):
    assert_serves(tmp_path, save_wrapper(tmp_path, wrapper), language_model_only=True)


def test_a_text_only_config_over_a_wrappers_tensors(tmp_path):
    model = save_wrapper(tmp_path, "qwen3_5")
    (tmp_path / "config.json").write_text((tmp_path / "text" / "config.json").read_text())
    assert_serves(tmp_path, model)


def test_the_prefixes_that_some_releases_of_transformers_repeat_when_they_save(tmp_path):
    model, path = save_wrapper(tmp_path, "qwen3_5"), tmp_path / "model.safetensors"
    tensors = load_file(path)
    nested = {
        name.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual."): tensor
        for name, tensor in tensors.items()
    }
    save_file(nested, path)
    assert_serves(tmp_path, model)
    assert set(tower_names(nested, ("visual.",)).values()) == set(tower_names(tensors, ("visual.",)).values()) != set()


def test_gemma_3s_older_spelling_of_rope(tmp_path):
    model = save_tiny_model(tmp_path, "gemma3_text")
    older = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_config(
        tmp_path,
        remove=["rope_parameters", "layer_types", "_sliding_window_pattern"],
        sliding_window_pattern=2,
        **older,
    )
    assert_serves(tmp_path, model)


def test_gemma_4s_published_spelling_and_the_unused_tensors_of_shared_layers(tmp_path):
    model = save_tiny_model(tmp_path, "gemma4_unified_text", num_hidden_layers=4, num_kv_shared_layers=2)
    edit_config(tmp_path, remove=["per_layer_config"], global_head_dim=32, head_dim=16)
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.ones(4) for name in ("k_proj", "v_proj", "k_norm")}
    save_file(load_file(tmp_path / "model.safetensors") | unused, tmp_path / "model.safetensors")
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe"])
def test_an_fp8_release(tmp_path, wrapper):
    """Every projection is in blocks, except those of linear attention's gates."""
    model, layout = save_wrapper(tmp_path, wrapper), LAYOUTS["block fp8"]
    tensors = {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # These releases store experts one by one.
            prefix, _, last = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{prefix}.{expert}.{part}.weight"] = rows.clone()
        else:
            tensors[name] = tensor
    for name in [
        name
        for name in tensors
        if "language_model" in name and name.endswith(("_proj.weight", "_qkv.weight", "_z.weight"))
    ]:
        tensors[name], tensors[f"{name}_scale_inv"], _ = quantize(tensors[name], layout.dtype, layout.block)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=layout.config)
    with Harness(tmp_path) as engine:
        assert engine.info.plan["quantization"] == "block fp8"
        replies = engine.generate(random_prompts(*range(20, 36)), 1)
    exact = [
        model(torch.tensor([reply.request.prompt])).logits[0, -1].log_softmax(-1)[reply.tokens[0]] for reply in replies
    ]
    errors = (torch.tensor([reply.logprobs[0].logprob for reply in replies]) - torch.stack(exact)).abs()
    assert errors.median() < 0.15  # The rounding of weights and activations. A misplaced scale would give over 1.


def test_mxfp4_at_ranks_that_share_its_blocks_unevenly(tmp_path):
    model = save_mxfp4(tmp_path)
    with Cluster(tmp_path, 4, device="cpu") as cluster:
        assert_matches_oracle(model, *cluster.generate(random_prompts(45), 4))


def test_a_float_copy_that_kept_its_quantization_config(tmp_path):
    model = save_tiny_model(tmp_path, "gpt_oss")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "layout of gpt-oss"),
        ("qwen3_5_text", {"linear_num_value_heads": 6}, "cannot share"),
        ("qwen3_5_text", {"output_gate_type": "tanh"}, "output_gate_type 'tanh'"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}, "only layers of linear attention"),
        ("qwen3_5_text", {"model_type": "qwen3_5", "text_config": 3}, "text_config 3"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "shar|cache"),
        ("gemma4_text", {"per_layer_config": {"0": {"sliding_window": 8}}}, "varies sliding_window by layer"),
        ("gpt_oss", {"per_layer_config": {"0": {"head_dim": 8}}}, "varies head_dim by layer"),
    ],
)
def test_refusals(tmp_path, family, changes, cause):
    save_tiny_model(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartError, match=cause), Harness(tmp_path):
        pass
