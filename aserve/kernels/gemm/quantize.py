"""Rows as 8-bit codes times float32 scales, with the norm or the gate before them fused in.

Codes are int8 or float8_e4m3fn. A row has one scale, or one for each `SCALE_BLOCK` columns.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import activate, reference_gate
from aserve.kernels.launch import chip, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.norm import reference_rms_norm

SCALE_BLOCK = 128
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_SMALLEST_PEAK = tl.constexpr(1e-20)  # Keeps the scale of a row of zeros invertible.


def has_fp8(device: torch.device) -> bool:
    return chip(device).capability >= 89


def for_kernel(codes: Tensor) -> Tensor:
    """Triton knows no FP8 type on older chips, so there kernels get its bits as uint8."""
    return codes if codes.dtype == torch.int8 or has_fp8(codes.device) else codes.view(torch.uint8)


def as_float(codes: Tensor) -> Tensor:
    if codes.dtype == torch.int8 or not codes.is_cpu:
        return codes.float()
    bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(-0x4001)  # As `widen` does.
    return bits.view(torch.float16).float().mul_(256.0)  # Several times faster than torch's own conversion.


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """In float32. Where `scales` has fewer rows than `codes`, equal runs of rows share one."""
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, -1)[..., : codes.shape[-1]]
    return as_float(codes).unflatten(-2, (scales.shape[-2], -1)).mul_(scales.unsqueeze(-2)).flatten(-3, -2)


def reference_quantize(
    x: Tensor,
    dtype: torch.dtype,
    groups: int,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gate: str | None = None,
    run: int = 1,
) -> tuple[Tensor, Tensor]:
    """`run` rows share their scales, as in a block of weights."""
    x = x.float() if gate is None else reference_gate(x.float(), gate)
    if norm_weight is not None:
        x = reference_rms_norm(x, norm_weight, eps)
    width, largest = x.shape[-1], LARGEST_CODE[dtype]
    grouped = (x if groups == 1 else F.pad(x, (0, groups * SCALE_BLOCK - width))).reshape(
        len(x) // run, run, groups, -1
    )
    scales = grouped.abs().amax((1, 3)).clamp(min=_SMALLEST_PEAK.value) * (1 / largest)
    codes = (grouped * scales.reciprocal()[:, None, :, None]).clamp_(-largest, largest).reshape(len(x), -1)[:, :width]
    return (codes.round_() if dtype == torch.int8 else codes).to(dtype), scales


def triton_quantize(
    x: Tensor,
    dtype: torch.dtype,
    groups: int,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gate: str | None = None,
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[0], x.shape[1] // (2 if gate else 1)
    codes, scales = x.new_empty((rows, width), dtype=dtype), x.new_empty((rows, groups), dtype=torch.float32)
    block = next_power_of_2(width)
    _quantize[(rows,)](
        *(for_kernel(codes), scales, x, norm_weight, eps, x.stride(0), width, groups, LARGEST_CODE[dtype], gate),
        *(block, block if groups == 1 else SCALE_BLOCK),
        num_warps=min(max(block // 512, 1), 16),
        **pdl_options(x.device),
    )
    return codes, scales


@triton.jit
def widen(bits: tl.tensor) -> tl.tensor:
    """From the FP8 number in the lowest byte to a float16 that is 256 times smaller, subnormal numbers included."""
    return ((bits.to(tl.int8).to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True)


@triton.jit
def _encode(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest code. Adding a large number rounds away the low bits, faster than a conversion would."""
    if dtype == tl.int8:
        return (value + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    elif dtype == tl.uint8:
        exponent = tl.maximum(value.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
        large = (exponent + ((20 << 23) | (1 << 22))).to(tl.float32, bitcast=True)
        bits = ((value + large - large) * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True)
        return ((bits >> 7) & 0x7F | (bits >> 8) & 0x80).to(tl.uint8)
    else:
        return value.to(dtype)


@triton.jit
def _quantize(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    x_stride: int,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, BLOCK // SPAN)
    column = group[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    inside = column < WIDTH
    if norm_weight is not None:
        norm_weights = tl.load(norm_weight + column, inside, 0.0)
    pdl_wait(PDL)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if GATE is not None:
        value = activate(value, GATE) * tl.load(x + row * x_stride + WIDTH + column, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        value = value * tl.rsqrt(tl.sum(tl.sum(value * value, 1)) / WIDTH + eps) * norm_weights
    scale = tl.maximum(tl.max(tl.abs(value), 1), _SMALLEST_PEAK) * (1 / LARGEST)
    value = tl.clamp(value * tl.div_rn(1.0, scale)[:, None], -LARGEST, LARGEST)
    tl.store(codes + row * WIDTH + column, _encode(value, codes.dtype.element_ty), inside)
    tl.store(scales + row * GROUPS + group, scale, group < GROUPS)
