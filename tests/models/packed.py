"""Checkpoints in the published weight-only layouts, rounded to the nearest code and written without aserve's code."""

import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.models.checks import edit_config
from tests.models.quantized import is_projection

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes, bits):
    """Along the last dimension into int32, the first code lowest."""
    padded = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % (32 // bits)))
    return (padded.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


class Integers(NamedTuple):
    method: str
    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    act_order: bool = False
    label: str = "gptq"

    @property
    def config(self):
        common = {"quant_method": self.method, "bits": self.bits, "group_size": self.group_size}
        if self.method == "awq":
            return {**common, "zero_point": True, "version": "GEMM"}
        if self.method == "gptq":
            return {**common, "sym": self.symmetric, "desc_act": self.act_order, "checkpoint_format": self.label}
        weights = {
            "num_bits": self.bits,
            "type": "int",
            "symmetric": self.symmetric,
            "strategy": "group" if self.group_size > 0 else "channel",
            "group_size": self.group_size if self.group_size > 0 else None,
            "actorder": "group" if self.act_order else None,
        }
        groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
        return {"quant_method": self.method, "format": "pack-quantized", "config_groups": groups, "ignore": ["lm_head"]}

    def write(self, matrix):
        """The module's tensors, and the values that they stand for."""
        (rows, columns), top = matrix.shape, 2**self.bits - 1
        g_idx = torch.arange(columns) // (self.group_size if self.group_size > 0 else columns)
        g_idx = g_idx[torch.randperm(columns)] if self.act_order else g_idx
        start = torch.zeros(rows, int(g_idx.max()) + 1)
        low, high = (start.scatter_reduce(1, g_idx.expand(rows, -1), matrix, end) for end in ("amin", "amax"))
        if self.symmetric:
            high = torch.maximum(high, -low)
            low = -high
        scales = ((high - low) / top).clamp(min=1e-7).half()
        zeros = torch.full_like(low, (top + 1) / 2) if self.symmetric else (-low / scales).round().clamp(0, top)
        codes = (matrix / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top)
        return self._tensors(codes, scales, zeros, g_idx.int()), (codes - zeros[:, g_idx]) * scales[:, g_idx]

    def _tensors(self, codes, scales, zeros, g_idx):
        if self.method == "awq":
            order = torch.arange(len(codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            return {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}
        if self.method == "gptq":
            qzeros = pack(zeros.T, self.bits)
            qzeros -= pack(torch.ones_like(zeros.T), self.bits) * (self.label == "gptq")
            return {"qweight": pack(codes, self.bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
        tensors = {"weight_packed": pack(codes, self.bits), "weight_scale": scales}
        tensors |= {} if self.symmetric else {"weight_zero_point": pack(zeros.T, self.bits).T}
        return (
            tensors | {"weight_shape": torch.tensor(codes.shape)} | ({"weight_g_idx": g_idx} if self.act_order else {})
        )


class NVFP4(NamedTuple):
    method: str

    @property
    def config(self):
        if self.method == "modelopt":
            return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
        scheme = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        groups = {"group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": scheme}}
        return {"quant_method": self.method, "format": "nvfp4-pack-quantized", "config_groups": groups}

    def write(self, matrix):
        groups, whole = matrix.unflatten(1, (-1, 16)), matrix.abs().max() / (6 * 448)
        scales = (groups.abs().amax(-1) / 6 / whole).to(torch.float8_e4m3fn)
        steps = scales.float()[..., None] * whole
        codes = (groups[..., None] - steps[..., None] * E2M1).abs().argmin(-1)
        packed, values = pack(codes.flatten(1), 4).view(torch.uint8), (E2M1[codes] * steps).flatten(1)
        if self.method == "modelopt":
            return {"weight": packed, "weight_scale_2": whole, "weight_scale": scales, "input_scale": whole + 1}, values
        tensors = {"weight_packed": packed, "weight_global_scale": 1 / whole[None], "weight_scale": scales}
        return tensors | {"input_global_scale": torch.ones(1)}, values


PACKED = {
    "awq": Integers("awq"),
    "gptq": Integers("gptq", group_size=128, symmetric=True),
    "gptq asymmetric": Integers("gptq", group_size=64),
    "gptq act-order": Integers("gptq", group_size=64, act_order=True),
    "gptq v2": Integers("gptq", group_size=-1, label="gptq_v2"),
    "gptq 8-bit": Integers("gptq", bits=8),
    "w4a16": Integers("compressed-tensors", group_size=128, symmetric=True),
    "w4a16 asymmetric": Integers("compressed-tensors", group_size=16),
    "w4a16 act-order": Integers("compressed-tensors", symmetric=True, act_order=True),
    "w8a16": Integers("compressed-tensors", bits=8, group_size=-1, symmetric=True),
    "modelopt nvfp4": NVFP4("modelopt"),
    "compressed nvfp4": NVFP4("compressed-tensors"),
}


def pack_checkpoint(folder, layout, exceptions=None, also="$^"):
    """Rewrites a float checkpoint, and returns its tensors as the codes now give them.

    `exceptions` maps patterns to other layouts, or to None for float. `also` matches more weights to quantize.
    """
    tensors, values = {}, load_file(folder / "model.safetensors")
    for name, tensor in values.items():
        own = next((other for pattern, other in (exceptions or {}).items() if re.match(pattern, name)), layout)
        if own and (is_projection(name) or re.match(also, name)):
            parts, values[name] = own.write(tensor.float())
            tensors |= {name.removesuffix("weight") + part: stored.contiguous() for part, stored in parts.items()}
        else:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=layout.config)
    return values


def with_values(model, values):
    return type(model).from_pretrained(None, config=model.config, state_dict=values, attn_implementation="eager").eval()
