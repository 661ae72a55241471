"""AWQ, GPTQ, compressed-tensors' packed integers and NVFP4, against transformers with the dequantized weights."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.checkpoint.quantization import find_quantization
from aserve.layers.parallel import Shard
from aserve.layers.weights import Source
from aserve.messages import UpdateWeights
from tests.engine.distributed.cluster import Cluster
from tests.engine.speculation.pairs import make_pair
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.layers.test_quantization import assert_refused, weight_bytes
from tests.models.checks import edit_config
from tests.models.packed import PACKED, Integers, pack_checkpoint, with_values
from tests.models.quantized import LAYOUTS, quantize
from tests.tiny import DEVICE, save_tiny_model

UP = "model.layers.1.mlp.up_proj"
# Two ranks cut through groups of 64 and 128, and the last group of a row is partial.
WIDE = {"hidden_size": 160, "intermediate_size": 288, "initializer_range": 0.06}
SHAPES = {
    "llama": {**WIDE, "head_dim": 48, "attention_bias": True},
    "deepseek_v3": {**WIDE, "moe_intermediate_size": 96, "q_lora_rank": 144, "kv_lora_rank": 160, "v_head_dim": 16},
}


def save_packed(folder, layout, family="llama", seed=0, **options):
    """Returns the dequantized model."""
    model = save_tiny_model(folder, family, seed=seed, **SHAPES.get(family, {}))
    return with_values(model, pack_checkpoint(folder, layout, **options))


def assert_serves(engine, model):
    for reply in engine.generate(random_prompts(3, 40), 3):
        assert_matches_oracle(model, reply)


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= changes(tensors)
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("name", PACKED)
def test_every_layout_at_one_rank_and_two_and_after_an_update(tmp_path, name, family):
    model, second = (save_packed(tmp_path / str(seed), PACKED[name], family, seed) for seed in (0, 1))
    with Harness(tmp_path / "0") as engine:
        assert_serves(engine, model)
        assert engine.control(UpdateWeights(str(tmp_path / "1"))) is None
        assert_serves(engine, second)
    with Cluster(tmp_path / "0", 2, device="cpu") as cluster:
        assert_serves(cluster, model)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("phi3", "modelopt nvfp4"),  # One global scale for a fused matrix.
        ("phi3", "gptq act-order"),
        ("mixtral", "awq"),
        ("qwen3_5_moe_text", "w4a16"),
        ("nemotron_h", "compressed nvfp4"),
        ("granitemoehybrid", "w4a16"),  # Its experts stay in float, under names that are not ours.
    ],
)
def test_other_families(tmp_path, family, name):
    model = save_packed(tmp_path, PACKED[name], family)
    with Harness(tmp_path) as engine:
        assert_serves(engine, model)


def test_compiled_with_a_packed_draft(tmp_path):
    model = save_packed(tmp_path / "model", PACKED["w4a16"], "deepseek_v3")
    save_packed(tmp_path / "draft", PACKED["awq"])
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path / "draft")}
    with Harness(tmp_path / "model", enable_torch_compile=True, disable_speculative_backoff=True, **draft) as engine:
        assert_serves(engine, model)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_a_packed_prediction_layer_drafts_or_is_passed_over(tmp_path, family):
    pair = make_pair(tmp_path, "NEXTN", family, export=False, **SHAPES.get(family, {}))
    model = with_values(pair.model, pack_checkpoint(pair.folder, PACKED["awq"], also=r"mtp\.fc"))
    for settings in ({}, {**pair.settings, "disable_speculative_backoff": True}):
        with Harness(pair.folder, **settings) as engine:
            assert_serves(engine, model)


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "w8a16", "modelopt nvfp4"])
def test_weights_stay_packed_and_dummy_ones_take_the_format(tmp_path, name):
    save_tiny_model(tmp_path, "qwen3_moe", hidden_size=512, moe_intermediate_size=256, head_dim=128)
    pack_checkpoint(tmp_path, PACKED[name])
    stored = (tmp_path / "model.safetensors").stat().st_size
    assert (planned := weight_bytes(tmp_path)) == pytest.approx(stored, rel=0.1)
    (tmp_path / "model.safetensors").unlink()
    assert weight_bytes(tmp_path) == planned
    with Harness(tmp_path, load_format="dummy") as engine:
        (reply,) = engine.generate(random_prompts(5), 2)
    assert [score.logprob for score in reply.logprobs] == pytest.approx([-6.238] * 2, abs=0.01)  # Nearly uniform.


@pytest.mark.parametrize("name", ["w4a16", "compressed nvfp4"])
def test_a_float_update_is_rounded_into_the_format(tmp_path, name):
    save_packed(tmp_path / "first", PACKED[name])
    second = save_tiny_model(tmp_path / "second", seed=1, **SHAPES["llama"])
    with Harness(tmp_path / "first") as engine:
        assert engine.control(UpdateWeights(str(tmp_path / "second"))) is None
        assert_matches_oracle(second, *engine.generate(random_prompts(8), 1), tolerance=0.5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gptq asymmetric", {"label": "gptq_v2"}), ("gptq", {"symmetric": False}), ("w4a16", {"symmetric": False})],
)
def test_an_update_of_the_same_shapes_but_another_meaning_is_refused(tmp_path, name, changes):
    model = save_packed(tmp_path / "first", PACKED[name])
    save_packed(tmp_path / "second", PACKED[name]._replace(**changes), seed=1)
    with Harness(tmp_path / "first") as engine:
        assert "other settings than the running model's" in engine.control(UpdateWeights(str(tmp_path / "second")))
        assert_serves(engine, model)


def test_gptqs_dynamic_settings_a_quantized_head_and_placeholder_biases(tmp_path):
    exceptions = {
        r".*0\.mlp\.down": Integers("gptq", 8, 16),
        r".*1\.mlp\.up": PACKED["gptq 8-bit"],
        r".*0.*k_proj": None,
    }
    model = save_packed(tmp_path, PACKED["gptq"], exceptions=exceptions, also="lm_head")
    dynamic = {
        r"+:.*0\.mlp\.down": {"bits": 8, "group_size": 16, "sym": False},
        r".*1\.mlp\.up": {"bits": 8, "group_size": 32, "sym": False},
        r"-:.*0.*k_proj": {},
    }
    edit_config(tmp_path, quantization_config=PACKED["gptq"].config | {"dynamic": dynamic})
    change_tensors(tmp_path, lambda tensors: {f"{UP}.bias": torch.zeros(288)})
    with Harness(tmp_path) as engine:
        assert_serves(engine, model)
    change_tensors(tmp_path, lambda tensors: {f"{UP}.bias": torch.ones(288)})
    assert_refused(tmp_path, f"holds {UP}.bias")


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_pattern_may_spell_out_the_prefix_of_a_multimodal_wrapper(tmp_path, prefix):
    model = save_packed(tmp_path, PACKED["gptq"], exceptions={r".*0\.mlp\.down": PACKED["gptq 8-bit"]})
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name.replace("model.", prefix): tensor.clone() for name, tensor in tensors.items()}, file)
    dynamic = {f"+:{prefix}layers.0.mlp.down_proj": {"bits": 8, "group_size": 32, "sym": False}}
    edit_config(tmp_path, quantization_config=PACKED["gptq"].config | {"dynamic": dynamic})
    with Harness(tmp_path) as engine:
        assert_serves(engine, model)


def test_groups_of_several_precisions_in_compressed_tensors(tmp_path):
    layouts = {".*self_attn": PACKED["w8a16"], r".*0\.mlp": PACKED["compressed nvfp4"], r".*1\.mlp\.down": None}
    model = save_packed(tmp_path, PACKED["w4a16"], exceptions=layouts)
    down = model.model.layers[1].mlp.down_proj.weight
    codes, scales, down.data = quantize(down.data, torch.float8_e4m3fn, (1, None))
    name = "model.layers.1.mlp.down_proj"
    change_tensors(tmp_path, lambda tensors: {f"{name}.weight": codes, f"{name}.weight_scale": scales})

    def group(config, target, **changes):
        return config["config_groups"]["group_0"] | {"format": config["format"], "targets": [target], **changes}

    groups = {
        "rest": group(PACKED["w4a16"].config, "Linear"),
        "attention": group(PACKED["w8a16"].config, "re:.*self_attn"),
        "first": group(PACKED["compressed nvfp4"].config, r"re:.*0\.mlp"),
        "last": group(LAYOUTS["channel fp8"].config, name, input_activations=None),
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    edit_config(tmp_path, quantization_config=config)
    with Harness(tmp_path) as engine:
        assert engine.info.plan["quantization"] == "w4a16 and w8a16 and nvfp4"
        assert_serves(engine, model)


def test_modelopts_mixed_precision_in_its_own_file(tmp_path):
    model = save_packed(tmp_path, PACKED["modelopt nvfp4"], "deepseek_v3", exceptions={r"(?!.*\.experts\.)": None})
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    entries = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(entries))
    edit_config(tmp_path, remove=["quantization_config"])
    with Harness(tmp_path) as engine:
        assert list(engine.info.plan["kernels"]) == ["nvfp4 experts"]  # A start on a GPU checks these.
        assert_serves(engine, model)
    planned = weight_bytes(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert weight_bytes(tmp_path) == planned


@pytest.mark.parametrize(
    ("name", "file", "entries"),
    [
        ("gptq act-order", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_an_older_checkpoint_has_its_settings_in_a_file_of_their_own(tmp_path, name, file, entries):
    model = save_packed(tmp_path, PACKED[name])
    edit_config(tmp_path, remove=["quantization_config"])
    assert_refused(tmp_path, "qweight, but no quantization_config")
    (tmp_path / file).write_text(json.dumps(entries))
    with Harness(tmp_path) as engine:
        assert_serves(engine, model)


def test_a_symmetric_file_may_store_eights_under_the_first_label(tmp_path):
    model = save_packed(tmp_path, PACKED["gptq"]._replace(label="gptq_v2"))
    edit_config(tmp_path, quantization_config=PACKED["gptq"].config)
    with Harness(tmp_path) as engine:
        assert_serves(engine, model)


def read_module(config, tensors, shape):
    format = find_quantization(SimpleNamespace(quantization_config=config), None, ()).format_for("module.weight")
    sources = format.sources(tensors, Source("weight", shape, torch.float32))
    return format.dequantize(Shard.of(shape[0]), [tensors[source.name] for source in sources])


@pytest.mark.parametrize("name", ["gptq asymmetric", "gptq 8-bit"])
def test_a_zero_point_of_zero_borrows_from_its_neighbour(name):
    matrix = torch.randn(16, 64)
    matrix[::3].abs_()
    tensors, values = PACKED[name].write(matrix)
    assert torch.equal(read_module(PACKED[name].config, tensors, (16, 64)), values)


@pytest.mark.parametrize("name", ["gptq", "gptq act-order", "modelopt nvfp4"])
def test_a_trainers_tensors_are_read_on_the_device(name):
    tensors, values = PACKED[name].write(torch.randn(16, 256))
    tensors = {part: tensor.to(DEVICE) for part, tensor in tensors.items()}
    torch.testing.assert_close(read_module(PACKED[name].config, tensors, (16, 256)).cpu(), values)


def test_a_flag_may_name_another_four_bit_method_than_the_config(tmp_path):
    model = save_packed(tmp_path, PACKED["w4a16 asymmetric"])
    with Harness(tmp_path, quantization="awq") as engine:
        assert_serves(engine, model)
    assert_refused(tmp_path, "--quantization is fp8, but the checkpoint is w4a16", quantization="fp8")
    save_tiny_model(tmp_path / "float")
    assert_refused(tmp_path / "float", "--quantization is awq, but the checkpoint is not declared", quantization="awq")


def test_ranks_that_would_cut_too_fine_are_refused_with_a_count_that_works(tmp_path):
    save_packed(tmp_path, PACKED["awq"])
    assert_refused(tmp_path, "72 inputs of .*down_proj.* no multiple of 16; use one of 1, 2", tp_size=4, device="cpu")


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16"])
def test_written_and_read_back_by_compressed_tensors(tmp_path, preset):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = save_tiny_model(tmp_path / "float", hidden_size=128, intermediate_size=256, head_dim=32)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight, whole = module.weight.data, None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.data.copy_(generate_gparam(*weight.aminmax()))
            groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
            scales, zeros = calculate_qparams(*groups.aminmax(dim=2), scheme.weights, whole)
            module.weight_scale.data.copy_(scales)
            if not scheme.weights.symmetric:
                module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    config, tensors = json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")
    own = {name.removeprefix(f"{UP}."): tensor for name, tensor in tensors.items() if name.startswith(UP)}
    theirs = model.get_submodule(UP).weight.data
    ours = read_module(config["quantization_config"], own, (256, 128))
    torch.testing.assert_close(ours.to(theirs.dtype), theirs)
    with Harness(tmp_path) as engine:
        assert engine.generate(random_prompts(5), 1)[0].finish.reason == "length"


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "gptq v2", "gptq 8-bit", "modelopt nvfp4"])
def test_modules_that_other_libraries_wrote_and_read_back(name):
    """auto-round wrote the AWQ one and AutoAWQ read it. GPTQModel and ModelOpt each did both for theirs."""
    stored = load_file(Path(__file__).with_name("written_by_libraries.safetensors"))
    own = {key.removeprefix(f"{name}."): tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
    theirs = own.pop("dequantized")
    torch.testing.assert_close(read_module(PACKED[name].config, own, tuple(theirs.shape)).to(theirs.dtype), theirs)


def changed(name, **weights):
    config = PACKED[name].config
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        (PACKED["awq"].config | {"version": "GEMV"}, "version 'gemv', but aserve runs only 'gemm'"),
        (PACKED["gptq"].config | {"bits": 3}, "bits 3, but aserve runs only 4 or 8"),
        (PACKED["gptq"].config | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (PACKED["gptq"].config | {"group_size": 24}, "group_size 24, but aserve runs only multiples of 16"),
        (PACKED["gptq"].config | {"dynamic": {"(": {}}}, "malformed"),
        (PACKED["w4a16"].config | {"format": "marlin-24"}, "format 'marlin-24'"),
        (LAYOUTS["compressed int8"].config | {"format": "pack-quantized"}, "input_activations, but .* only as WnA16"),
        (changed("w4a16", num_bits=2), "group_0.weights.num_bits 2"),
        (changed("compressed nvfp4", group_size=32), "group_0.weights.group_size 32"),
        ({"quant_method": "gguf"}, r"quantized \(gguf\), which is not supported; use the float model"),
        (PACKED["awq"].config, "says that the checkpoint is awq, but it has no"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, config, pattern):
    save_tiny_model(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    assert_refused(tmp_path, pattern)


@pytest.mark.parametrize(
    ("name", "part", "spoil", "pattern"),
    [
        ("awq", "scales", lambda tensor: None, "lacks the tensor {}"),
        ("awq", "qzeros", lambda tensor: None, "lacks the tensor {}"),
        ("awq", "scales", lambda tensor: tensor[1:], r"{} has the shape \[4, 288\]"),
        ("gptq", "scales", lambda tensor: tensor * torch.nan, "{} holds NaN"),
        ("gptq", "qweight", lambda tensor: tensor.float(), "{} is torch.float32"),
        ("gptq", "qzeros", lambda tensor: tensor - 1, "{} holds several zero points, but the config says"),
        ("gptq", "g_idx", lambda tensor: tensor.flip(0), "{} is in act-order, but"),
        ("gptq act-order", "g_idx", lambda tensor: tensor + 1, "{} does not make groups of 64"),
        ("w4a16", "weight_packed", lambda tensor: None, "lacks the tensor {}"),
        ("modelopt nvfp4", "weight_scale_2", lambda tensor: None, "lacks the tensor {}"),
        ("modelopt nvfp4", "weight_scale", lambda tensor: (-tensor.float()).to(tensor.dtype), "{} holds a negative"),
        ("compressed nvfp4", "weight_global_scale", lambda tensor: tensor * 0, "{} is zero"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, part, spoil, pattern):
    save_packed(tmp_path, PACKED[name])
    change_tensors(tmp_path, lambda tensors: {f"{UP}.{part}": spoil(tensors[f"{UP}.{part}"])})
    assert_refused(tmp_path, pattern.format(f"{UP}.{part}"))
