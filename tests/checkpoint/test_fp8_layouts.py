"""The ways in which transformers and ModelOpt store FP8, beyond those in tests/layers/test_quantization.py."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.distributed.cluster import Cluster
from tests.harness import assert_matches_oracle, random_prompts
from tests.layers.test_quantization import UP, assert_agrees, assert_refused, weight_bytes
from tests.models.checks import assert_serves, edit_config
from tests.models.quantized import (
    FP8,
    Layout,
    compressed_tensors,
    quantize,
    quantize_checkpoint,
    save_wide_model,
    simulate,
)

EMBEDDING = "model.embed_tokens.weight"
MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "*.mlp.gate"]}


def fine_grained(block, **more):
    return Layout(
        FP8, block or (None, None), "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": block, **more}
    )


def weights_only(strategy, block, **weights):
    config = compressed_tensors("float", strategy, **weights)
    config["config_groups"]["group_0"]["input_activations"] = None
    return Layout(FP8, block, "weight_scale", config)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def with_values(model, values):
    return simulate(model, values, None, skipped=".*")


@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        (fine_grained(None, activation_scheme="static"), "activation_scale"),
        (fine_grained([128, 128])._replace(config={"quant_method": "fp8"}), None),
        (Layout(FP8, (1, None), "weight_scale", {"quant_method": "fbgemm_fp8"}), "input_scale_ub"),
        (Layout(FP8, (None, None), "weight_scale", {"quant_method": "modelopt", **MODELOPT}), "output_scale"),
    ],
    ids=["static", "default blocks", "fbgemm", "modelopt"],
)
def test_layouts_that_run_in_8_bits(tmp_path, layout, extra):
    model = save_wide_model(tmp_path)
    values = quantize_checkpoint(tmp_path, layout)
    if extra:
        rewrite(tmp_path, lambda tensors: tensors.update({UP.replace("weight", extra): torch.tensor(1.0)}))
    assert_agrees(tmp_path, simulate(model, values, layout))


def test_modelopts_own_file(tmp_path):
    model, layout = save_wide_model(tmp_path), Layout(FP8, (None, None), "weight_scale", None)
    values = quantize_checkpoint(tmp_path, layout)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT}))
    assert_agrees(tmp_path, simulate(model, values, layout), quantization="modelopt")
    assert_refused(tmp_path, "--quantization is mxfp4, but the checkpoint is modelopt", quantization="mxfp4")
    rewrite(tmp_path, lambda tensors: tensors[UP][0, 0].fill_(torch.nan))
    assert_refused(tmp_path, f"{UP} holds NaN")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", fine_grained([64, 48])),
        ("deepseek_v3", fine_grained([32, 32])),
        ("llama", weights_only("channel", (1, None))),
        ("phi3", weights_only("tensor", (None, None))),
        ("llama", weights_only("group", (1, 16), group_size=16)),
        ("mixtral", weights_only("block", (128, 128), block_structure=[128, 128])),
    ],
)
def test_layouts_that_are_widened(tmp_path, family, layout):
    model = save_wide_model(tmp_path, family)
    model = with_values(model, quantize_checkpoint(tmp_path, layout))
    assert_serves(tmp_path, model)
    assert weight_bytes(tmp_path, quantization="fp8") < 0.8 * weight_bytes(tmp_path)
    with Cluster(tmp_path, 2, device="cpu") as cluster:
        assert_matches_oracle(model, *cluster.generate(random_prompts(9), 2))


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (fine_grained([128, 128], scale_fmt="ue8m0"), torch.float8_e8m0fnu),
        (fine_grained([1, 32])._replace(config={"quant_method": "mxfp8"}), torch.uint8),
    ],
    ids=["ue8m0", "mxfp8"],
)
def test_scales_that_are_stored_as_exponents(tmp_path, layout, dtype):
    model = save_wide_model(tmp_path)
    values = quantize_checkpoint(tmp_path, layout)

    def round_scales(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            exponents, weight = tensors[name].log2().round(), name.removesuffix("_scale_inv")
            tensors[name] = (exponents + 127).to(torch.uint8).view(dtype)
            spread = exponents.exp2().repeat_interleave(layout.block[0], 0).repeat_interleave(layout.block[1], 1)
            rows, columns = values[weight].shape
            values[weight] = tensors[weight].float() * spread[:rows, :columns]

    rewrite(tmp_path, round_scales)
    assert_agrees(tmp_path, with_values(model, values) if dtype == torch.uint8 else simulate(model, values, layout))


def test_an_embedding_with_one_scale_beside_blocks(tmp_path):
    model, layout = save_wide_model(tmp_path), fine_grained([128, 128], modules_to_convert=["embed_tokens"])
    values = quantize_checkpoint(tmp_path, layout)
    codes, scale, values[EMBEDDING] = quantize(values[EMBEDDING], FP8, (None, None))
    rewrite(tmp_path, lambda tensors: tensors.update({EMBEDDING: codes, f"{EMBEDDING}_scale": scale[0]}))
    assert_agrees(tmp_path, simulate(model, values, layout))


def test_stacked_experts_with_a_scale_for_each_matrix(tmp_path):
    model, layout = save_wide_model(tmp_path, "mixtral"), fine_grained(None, activation_scheme="static")
    model.save_pretrained(tmp_path, save_original_format=False)
    values = quantize_checkpoint(tmp_path, layout)

    def quantize_experts(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            block = (tensors[name].shape[1] // 2 if "gate_up" in name else None, None)
            parts = zip(*(quantize(expert, FP8, block) for expert in tensors[name]), strict=True)
            tensors[name], tensors[f"{name}_scale_inv"], values[name] = map(torch.stack, parts)
            tensors[f"{name}_activation_scale"] = torch.ones(len(tensors[name]))

    rewrite(tmp_path, quantize_experts)
    edit_config(tmp_path, quantization_config=layout.config)
    assert_agrees(tmp_path, simulate(model, values, layout))
