"""Dynamic quantization of rows to 8-bit codes times float32 scales, fused with the norm or activation before it.

Codes are int8 or float8_e4m3fn. A row has one scale (per token), or one for each `SCALE_BLOCK` columns (block-wise).
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul, is_gated, reference_gate
from aserve.kernels.launch import chip, launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.norm import reference_rms_norm

SCALE_BLOCK = 128
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_MIN_ABSMAX = tl.constexpr(1e-20)  # Keeps the scale of a row of zeros invertible.


def has_fp8(device: torch.device) -> bool:
    return chip(device).capability >= 89


def for_kernel(codes: Tensor) -> Tensor:
    """Triton has no e4m3 type before sm89, so there kernels get the bits of FP8 codes as uint8."""
    return codes if codes.dtype == torch.int8 or has_fp8(codes.device) else codes.view(torch.uint8)


def as_float(codes: Tensor) -> Tensor:
    if codes.dtype == torch.int8 or not codes.is_cpu:
        return codes.float()
    # On a CPU, the bit trick of `fp8_bits_to_fp16` is several times faster than torch's own conversion.
    bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(-0x4001)
    return bits.view(torch.float16).float().mul_(256.0)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns float32. Where `scales` has fewer rows than `codes`, each serves an equal run of rows."""
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, -1)[..., : codes.shape[-1]]
    runs = as_float(codes).unflatten(-2, (scales.shape[-2], -1))
    return runs.mul_(scales.unsqueeze(-2)).flatten(-3, -2)


def reference_quantize(
    x: Tensor,
    dtype: torch.dtype,
    groups: int,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gate: str | None = None,
    run: int = 1,
) -> tuple[Tensor, Tensor]:
    """Returns codes [rows, K] and scales [rows // run, groups].

    `groups` is the number of scales along a row, and `run` rows share them, as in a block of weights.
    """
    x = x.float() if gate is None else reference_gate(x.float(), gate)
    if norm_weight is not None:
        x = reference_rms_norm(x, norm_weight, eps)
    K, largest = x.shape[-1], LARGEST_CODE[dtype]
    padded = x if groups == 1 else F.pad(x, (0, groups * SCALE_BLOCK - K))
    blocks = padded.reshape(len(x) // run, run, groups, -1)
    scales = blocks.abs().amax((1, 3)).clamp(min=_MIN_ABSMAX.value) * (1 / largest)
    codes = (blocks * scales.reciprocal()[:, None, :, None]).clamp_(-largest, largest)
    codes = codes.reshape(len(x), -1)[:, :K]
    return (codes.round_() if dtype == torch.int8 else codes).to(dtype), scales


def triton_quantize(
    x: Tensor,
    dtype: torch.dtype,
    scales_per_row: int,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gate: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns codes [M, K] and scales [M, scales_per_row]. With a gated activation `gate`, `x` is [M, 2 * K]."""
    M = x.shape[0]
    K = x.shape[1] // 2 if is_gated(gate) else x.shape[1]
    codes = x.new_empty((M, K), dtype=dtype)
    scales = x.new_empty((M, scales_per_row), dtype=torch.float32)
    block_k = next_power_of_2(K)
    _quantize[(M,)](
        codes=for_kernel(codes),
        scales=scales,
        x=x,
        norm_weight=norm_weight,
        eps=eps,
        x_stride=x.stride(0),
        K=K,
        SCALES_PER_ROW=scales_per_row,
        LARGEST=LARGEST_CODE[dtype],
        ACTIVATION=gate,
        BLOCK_K=block_k,
        COLUMNS_PER_SCALE=block_k if scales_per_row == 1 else SCALE_BLOCK,
        num_warps=min(max(block_k // 512, 1), 16),
        **pdl_options(x.device),
    )
    return codes, scales


@triton.jit
def fp8_bits_to_fp16(bits: tl.tensor) -> tl.tensor:
    """From the e4m3 number in the lowest byte to a float16 that is 256 times smaller, subnormal numbers included.

    The shift lines up sign and mantissa, and the mask clears the exponent's extra bit. The factor is what remains of
    the two exponent biases, 7 and 15.
    """
    return ((bits.to(tl.int8).to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True)


@triton.jit
def _round_to_code(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest code. Adding a large number rounds away the low bits, faster than a conversion would."""
    if dtype == tl.int8:
        return (value + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # 1.5 * 2**23 leaves no fraction bits.
    elif dtype == tl.uint8:  # FP8 without hardware support: round to 3 mantissa bits, then undo `fp8_bits_to_fp16`.
        exponent = tl.maximum(value.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
        large = (exponent + ((20 << 23) | (1 << 22))).to(tl.float32, bitcast=True)
        bits = ((value + large - large) * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True)
        return ((bits >> 7) & 0x7F | (bits >> 8) & 0x80).to(tl.uint8)
    else:
        return value.to(dtype)


@launchable
@triton.jit
def _quantize(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    x_stride: int,
    K: tl.constexpr,
    SCALES_PER_ROW: tl.constexpr,
    LARGEST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COLUMNS_PER_SCALE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program holds one whole row, as [scales, COLUMNS_PER_SCALE]."""
    pdl_launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    offs_scale = tl.arange(0, BLOCK_K // COLUMNS_PER_SCALE)
    offs_k = offs_scale[:, None] * COLUMNS_PER_SCALE + tl.arange(0, COLUMNS_PER_SCALE)[None, :]
    mask = offs_k < K
    if norm_weight is not None:
        weight = tl.load(norm_weight + offs_k, mask, 0.0)
    pdl_wait(PDL)
    y = tl.load(x + row * x_stride + offs_k, mask, 0.0).to(tl.float32)
    if ACTIVATION == "relu2":
        y = act_and_mul(y, y, ACTIVATION)
    elif ACTIVATION is not None:
        y = act_and_mul(y, tl.load(x + row * x_stride + K + offs_k, mask, 0.0).to(tl.float32), ACTIVATION)
    if norm_weight is not None:
        y = y * tl.rsqrt(tl.sum(tl.sum(y * y, 1)) / K + eps) * weight
    scale = tl.maximum(tl.max(tl.abs(y), 1), _MIN_ABSMAX) * (1 / LARGEST)
    y = tl.clamp(y * tl.div_rn(1.0, scale)[:, None], -LARGEST, LARGEST)
    tl.store(codes + row * K + offs_k, _round_to_code(y, codes.dtype.element_ty), mask)
    tl.store(scales + row * SCALES_PER_ROW + offs_scale, scale, offs_scale < SCALES_PER_ROW)
