"""8-bit checkpoints and --quantization, against transformers with the same rounding."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.engine.startup.resolve import resolve_plan
from aserve.errors import StartError
from aserve.messages import LogprobParams
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from tests.harness import Harness, random_prompts
from tests.models.checks import edit_config
from tests.models.quantized import LAYOUTS, compressed_tensors, quantize_checkpoint, save_wide_model, simulate
from tests.tiny import DEVICE, oracle_logprobs

UP = "model.layers.1.mlp.up_proj.weight"


def assert_agrees(folder, oracle, **settings):
    """Rounding differences flip a code now and then, which moves the rest of that request; a fault moves them all."""
    with Harness(folder, **settings) as engine:
        replies = engine.generate(random_prompts(40, *[3] * 7), 3, logprob_params=LogprobParams(prompt_start=0))
    worst = []
    for reply in replies:
        expected = oracle_logprobs(oracle, [*reply.request.prompt, *reply.tokens])
        scores = [*reply.prefill.logprobs, *reply.logprobs]
        errors = torch.tensor([score.logprob - expected[index, score.token] for index, score in enumerate(scores)])
        assert errors.abs().mean() < 0.1
        worst.append(errors.abs().max())
    if DEVICE == "cpu":  # A GPU's FP8 sums are coarser, so there codes flip in every request.
        assert torch.stack(worst).median() < 1e-4


def assert_refused(folder, pattern, **settings):
    with pytest.raises(StartError, match=pattern), Harness(folder, **settings):
        pass


def weight_bytes(folder, **settings):
    settings = EngineSettings(model=str(folder), dtype="float32", **settings)
    return resolve_plan(settings, open_checkpoint(str(folder))).weight_bytes


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((family, name) for family in ("llama", "deepseek_v3") for name in LAYOUTS),
        ("deepseek_v2", "channel int8"),
        ("deepseek_v2", "block fp8"),
        ("deepseek_v32", "block fp8"),
        ("phi3", "tensor fp8"),
        ("gemma2", "compressed int8"),
        ("mixtral", "channel fp8"),
    ],
)
def test_published_layouts(tmp_path, family, name):
    model, layout = save_wide_model(tmp_path, family), LAYOUTS[name]
    values = quantize_checkpoint(tmp_path, layout)
    assert_agrees(tmp_path, simulate(model, values, layout, pieces=getattr(model.config, "n_shared_experts", 1)))


def test_shared_experts_that_split_a_block(tmp_path):
    model, layout = save_wide_model(tmp_path, "deepseek_v2", moe_intermediate_size=80), LAYOUTS["block fp8"]
    assert_agrees(tmp_path, simulate(model, quantize_checkpoint(tmp_path, layout), layout))


@pytest.mark.parametrize(
    ("family", "skipped", "unrounded"),
    [
        ("llama", r".*0\.mlp\.down_proj|.*1\.mlp\.(gate|up)_proj", None),
        ("llama", r".*k_proj", r".*[qkv]_proj"),  # One float part makes its whole product float.
        ("deepseek_v3", r".*shared_experts", None),
    ],
)
def test_ignored_layers_stay_float(tmp_path, family, skipped, unrounded):
    model, layout = save_wide_model(tmp_path, family), LAYOUTS["compressed int8"]
    values = quantize_checkpoint(tmp_path, layout, skipped)
    assert_agrees(tmp_path, simulate(model, values, layout, unrounded or skipped))
    stored = weight_bytes(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert weight_bytes(tmp_path) == stored  # From the config's list alone.


@pytest.mark.parametrize(("flag", "name"), [("w8a8_int8", "channel int8"), ("fp8", "channel fp8")])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_quantizing_while_loading(tmp_path, family, flag, name):
    model = save_wide_model(tmp_path / "float", family)
    model.save_pretrained(tmp_path / "8-bit")
    values = quantize_checkpoint(tmp_path / "8-bit", LAYOUTS[name], ".*kv_b_proj")
    assert_agrees(tmp_path / "float", simulate(model, values, LAYOUTS[name]), quantization=flag)
    assert weight_bytes(tmp_path / "float", quantization=flag) == weight_bytes(tmp_path / "8-bit", quantization=flag)


@pytest.mark.parametrize("name", ["channel int8", "block fp8", "channel fp8"])
def test_compiled(tmp_path, name):
    model, layout = save_wide_model(tmp_path, "deepseek_v3"), LAYOUTS[name]
    assert_agrees(tmp_path, simulate(model, quantize_checkpoint(tmp_path, layout), layout), enable_torch_compile=True)


@pytest.mark.parametrize("name", ["channel int8", "block fp8"])
def test_dummy_weights_take_the_format_and_the_planned_bytes(tmp_path, name):
    save_wide_model(tmp_path, "deepseek_v3", hidden_size=256, moe_intermediate_size=128)
    quantize_checkpoint(tmp_path, LAYOUTS[name], ".*kv_b_proj")
    stored = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    assert weight_bytes(tmp_path) == pytest.approx(stored, rel=0.02)
    with Harness(tmp_path, load_format="dummy") as engine:
        (reply,) = engine.generate(random_prompts(5), 2, logprob_params=LogprobParams(prompt_start=0))
    assert [score.logprob for score in reply.logprobs] == pytest.approx([-6.238] * 2, abs=0.01)  # Nearly uniform.


@pytest.mark.parametrize(("preset", "name"), [("W8A8", "compressed int8"), ("FP8_DYNAMIC", "channel fp8")])
def test_written_by_compressed_tensors(tmp_path, preset, name):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, written = save_wide_model(tmp_path / "float"), save_wide_model(tmp_path / "float")
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(written, config)
    for module in written.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scales, _ = calculate_qparams(*module.weight.data.aminmax(dim=1, keepdim=True), scheme.weights)
            module.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(written)
    compressor.compress_model(written)
    written.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors[UP].dtype == LAYOUTS[name].dtype
    values = {key: tensors[key].float() * tensors.get(f"{key}_scale", 1.0) for key in model.state_dict()}
    torch.testing.assert_close(values[UP], model.state_dict()[UP], atol=0.02, rtol=0)
    assert_agrees(tmp_path, simulate(model, values, LAYOUTS[name]))


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantized \(bitsandbytes\).*use the float model, or a copy in AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 0]}, r"two positive numbers, not \[64, 0\]"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        (compressed_tensors("int", "channel", num_bits=4), "group_0.weights.num_bits 4"),
        (compressed_tensors("int", "group"), "strategy 'group'"),
        (compressed_tensors("int", "channel", symmetric=False), "symmetric False"),
        ({**compressed_tensors("int", "channel"), "ignore": ["re:("]}, "malformed"),
        ({**compressed_tensors("int", "channel"), "config_groups": {}}, "0 schemes"),
        (compressed_tensors("int", "channel"), "no weight_scale"),
    ],
)
def test_unknown_schemes_are_named(tmp_path, config, pattern):
    save_wide_model(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    assert_refused(tmp_path, pattern)


@pytest.mark.parametrize("name", ["channel int8", "block fp8", "tensor fp8"])
def test_bad_scales_are_named(tmp_path, name):
    save_wide_model(tmp_path)
    layout, path = LAYOUTS[name], tmp_path / "model.safetensors"
    quantize_checkpoint(tmp_path, layout)
    if "int8" in name:
        assert_refused(tmp_path, "is torch.int8, but .* needs torch.float8_e4m3fn", quantization="fp8")
    else:
        assert_refused(tmp_path, "--quantization is w8a8_int8, but the checkpoint is", quantization="w8a8_int8")
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    scale = tensors.pop(scale_name := UP.removesuffix("weight") + layout.scale_name)
    for changes, pattern in [
        ({}, f"lacks.*{scale_name}"),
        ({scale_name: torch.ones(7, 2)}, rf"{scale_name} has the shape \[7, 2\]"),
        ({scale_name: scale * torch.nan}, f"{scale_name} holds NaN"),
        ({scale_name: scale, UP: tensors[UP].float()}, f"{UP} is torch.float32"),
    ]:
        save_file({**tensors, **changes}, path)
        assert_refused(tmp_path, pattern)
