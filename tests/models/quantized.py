"""Tiny checkpoints in the published quantized layouts, and transformers models that do the same arithmetic."""

import copy
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.checks import edit_config
from tests.tiny import save_tiny_model

INT8, FP8 = torch.int8, torch.float8_e4m3fn
# Wide enough for several blocks and for partial ones.
WIDE = {"hidden_size": 160, "intermediate_size": 272, "initializer_range": 0.06}
SHAPES = {
    "llama": {**WIDE, "attention_bias": True},
    "phi3": {},
    "gemma2": {},
    "mixtral": {},
    "deepseek_v2": {**WIDE, "moe_intermediate_size": 128},
    "deepseek_v3": {**WIDE, "moe_intermediate_size": 144, "q_lora_rank": 144, "kv_lora_rank": 160},
    "deepseek_v32": {**WIDE, "moe_intermediate_size": 144, "q_lora_rank": 144},
}


def save_wide_model(folder, family="llama", **overrides):
    return save_tiny_model(folder, family, **{**SHAPES[family], **overrides})


def compressed_tensors(kind, strategy, static=False, **weights):
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**common, "strategy": strategy, "dynamic": False, **weights},
        "input_activations": {**common, "strategy": "tensor" if static else "token", "dynamic": not static},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


class Layout(NamedTuple):
    dtype: torch.dtype
    block: tuple  # Rows and columns that share a scale; None for all.
    scale_name: str
    config: dict | None


_BLOCK_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LAYOUTS = {
    "channel int8": Layout(INT8, (1, None), "weight_scale", None),
    "compressed int8": Layout(INT8, (1, None), "weight_scale", compressed_tensors("int", "channel")),
    "block fp8": Layout(FP8, (128, 128), "weight_scale_inv", _BLOCK_CONFIG),
    "channel fp8": Layout(FP8, (1, None), "weight_scale", compressed_tensors("float", "channel")),
    "tensor fp8": Layout(FP8, (None, None), "weight_scale", compressed_tensors("float", "tensor", static=True)),
}


def quantize(matrix, dtype, block):
    """Codes, scales, and the values that they stand for."""
    (rows, columns), largest = matrix.shape, 127 if dtype == INT8 else 448
    height, width = block[0] or rows, block[1] or columns
    padded = F.pad(matrix.float(), (0, -columns % width, 0, -rows % height))
    scales = padded.abs().unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)).clamp(min=1e-20) / largest
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    codes = (matrix / spread).clamp(-largest, largest)
    codes = (codes.round() if dtype == INT8 else codes).to(dtype)
    return codes, scales, codes.float() * spread


def is_projection(name):
    return bool(re.search(r"((?<!weights)_proj|_mqa|\.w[123k]|\.wq_b)\.weight$", name))


def quantize_checkpoint(folder, layout, skipped="$^"):
    """Rewrites a float checkpoint. Returns its tensors as floats, as the codes now give them."""
    tensors, values = {}, load_file(folder / "model.safetensors")
    for name, tensor in values.items():
        tensors[name] = tensor
        if is_projection(name) and not re.match(skipped, name):
            tensors[name], scales, values[name] = quantize(tensor, layout.dtype, layout.block)
            tensors[name.removesuffix("weight") + layout.scale_name] = scales if layout.block[0] else scales[0]
            if layout.block[0] is None:
                tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(1)
    save_file(tensors, folder / "model.safetensors")
    if layout.config:
        config = copy.deepcopy(layout.config)
        config.setdefault("ignore", []).append(f"re:{skipped}")
        edit_config(folder, quantization_config=config)
    return values


def simulate(model, values, layout, skipped="$^", pieces=1):
    """The model with these weights, rounding the input of each 8-bit product. `pieces` counts the shared experts."""
    model = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=values, attn_implementation="eager"
    )

    def rounded(x, pieces=1):
        block = (1, layout.block[1] or x.shape[-1] // pieces)
        return quantize(x.flatten(0, -2), layout.dtype, block)[2].view(x.shape)

    def mix(experts, x, chosen, weights):
        out = torch.zeros_like(x)
        for expert in chosen.unique():
            token, slot = torch.where(chosen == expert)
            gate, up = F.linear(rounded(x[token]), experts.gate_up_proj[expert]).chunk(2, -1)
            result = F.linear(rounded(F.silu(gate) * up), experts.down_proj[expert])
            out.index_add_(0, token, result * weights[token, slot, None])
        return out

    for name, module in model.named_modules():
        if re.match(skipped, name) or name.endswith(("kv_b_proj", ".wk")):  # Those are widened as they load.
            continue
        if name.endswith(".experts"):
            module.forward = lambda *inputs, module=module: mix(module, *inputs)
        elif is_projection(f"{name}.weight"):
            count = pieces if name.endswith("shared_experts.down_proj") else 1
            module.register_forward_pre_hook(lambda _, inputs, count=count: rounded(inputs[0], count))
    return model.eval()


def save_mxfp4(folder, seed=0):
    """Returns the float model that transformers makes of the stored bytes."""
    model = save_tiny_model(folder, "gpt_oss", seed=seed)
    tensors, random = {}, torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=random)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8, generator=random)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model
