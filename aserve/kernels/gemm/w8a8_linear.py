"""A W8A8 linear layer: one kernel normalizes or activates the input and quantizes it, and the next multiplies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.activation import reference_gate, triton_gate
from aserve.kernels.gemm.quantize import as_float, dequantize, reference_quantize, triton_quantize
from aserve.kernels.gemm.tiling import Tiling, one_wave
from aserve.kernels.gemm.w8a8_matmul import Operand, w8a8_gemm, w8a8_gemv
from aserve.kernels.launch import chip, custom_op, next_power_of_2

_MAX_MEMORY_BOUND_M = 256  # Up to here a GEMM is bound by reading the weights.


def w8a8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    input_gate: str | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`fused_linear` for a weight of 8-bit codes and their `scales`.

    `input_gate` applies a gated activation to `x` [M, 2 * K] while it is quantized. An MLP should prefer that on its
    down projection to `activation` on its gate_up projection, which costs a kernel of its own here.
    """
    run = triton_w8a8_linear if x.is_cuda else reference_w8a8_linear
    if activation is None:
        out = x.new_empty((x.shape[0], weight.shape[0])) if residual is None else residual
        run(out, x, weight, scales, bias, norm_weight, eps, input_gate, accumulate=residual is not None, scale=scale)
        return out
    gate_up = w8a8_linear(x, weight, scales, bias, norm_weight=norm_weight, eps=eps, input_gate=input_gate)
    if x.is_cuda:
        y = x.new_empty((x.shape[0], weight.shape[0] // 2))
        triton_gate(y, gate_up, activation)
    else:
        y = reference_gate(gate_up, activation)
    if residual is not None:
        return residual.add_(y, alpha=scale)
    return y if scale == 1.0 else y * scale


def _is_per_channel(weight: Operand) -> bool:
    codes, scales = weight
    return scales.shape == (len(codes), 1)


def reference_w8a8_matmul(x: Operand, weight: Operand) -> Tensor:
    (x_codes, x_scales), (w_codes, w_scales) = x, weight
    if _is_per_channel(weight):  # Scaling the result spares a pass over the weights.
        return F.linear(as_float(x_codes), as_float(w_codes)).mul_(x_scales).mul_(w_scales.T)
    return F.linear(dequantize(x_codes, x_scales), dequantize(w_codes, w_scales))


@custom_op("out")
def reference_w8a8_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    input_gate: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    quantized = reference_quantize(x, weight.dtype, scales.shape[1], norm_weight, eps, input_gate)
    y = reference_w8a8_matmul(quantized, (weight, scales))
    if bias is not None:
        y += bias
    out.copy_(torch.add(out, y, alpha=scale) if accumulate else y * scale)


@custom_op("out")
def triton_w8a8_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    input_gate: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    quantized = triton_quantize(x, weight.dtype, scales.shape[1], norm_weight, eps, input_gate)
    tiling = choose_tiling(out, (weight, scales))
    if tiling is None:
        _torch_scaled_mm(out, quantized, (weight, scales), bias, accumulate, scale)
        return
    matmul = w8a8_gemv if tiling.block_m == 1 else w8a8_gemm
    matmul(out, quantized, (weight, scales), tiling, bias=bias, accumulate=accumulate, scale=scale)


def _torch_scaled_mm(
    out: Tensor, x: Operand, weight: Operand, bias: Tensor | None, accumulate: bool, scale: float
) -> None:
    (x_codes, x_scales), (w_codes, w_scales) = x, weight
    y = torch.empty_like(out) if accumulate else out
    torch._scaled_mm(
        x_codes,
        w_codes.T,
        scale_a=x_scales,
        scale_b=w_scales.view(1, -1),
        bias=bias,
        out_dtype=out.dtype,
        use_fast_accum=True,
        out=y,
    )
    if accumulate:
        out.add_(y, alpha=scale)
    elif scale != 1.0:
        out.mul_(scale)


def gemv_tiling(K: int) -> Tiling:
    """Sized so that each thread loads 16 bytes from each of four weight rows."""
    if K > 8192:
        return Tiling(1, 4, 2048, num_warps=4, num_stages=2)
    block_k = min(next_power_of_2(K), 4096)
    return Tiling(1, max(4, 2048 // block_k), block_k, num_warps=max(block_k // 512, 1))


def choose_tiling(out: Tensor, weight: Operand) -> Tiling | None:
    """Returns None where `torch._scaled_mm` is faster."""
    codes, _ = weight
    N, K = codes.shape
    device = chip(out.device)
    if len(out) == 1 and K % 16 == 0:
        return gemv_tiling(K)
    M = max(next_power_of_2(len(out)), 32)  # Rounded to a few sizes, so that the warm-up compiles every variant.
    if device.capability != 90:
        if M <= 64:
            tiling = Tiling(M, 64, 128, num_warps=4, num_stages=4)
        else:
            tiling = Tiling(128, 128, 128, num_warps=8, num_stages=3 if device.shared_bytes >= 160 << 10 else 2)
        return tiling.with_split_k(M, N, K, device) if M <= _MAX_MEMORY_BOUND_M else tiling
    if M <= 64:
        one_per_sm = Tiling(M, 64, 256, num_warps=4, num_stages=6)
        if one_per_sm.num_programs(M, N) <= device.num_sms:
            return one_per_sm.with_split_k(M, N, K, device)
        return Tiling(32, 64, 128, num_warps=4, num_stages=4) if M == 32 else one_per_sm._replace(num_stages=3)
    if M <= _MAX_MEMORY_BOUND_M and (single_wave := one_wave(M, N, K, element_size=1, device=device)):
        return single_wave
    per_channel = _is_per_channel(weight)
    aligned = N % 16 == 0 and K % 16 == 0
    if codes.dtype != torch.int8 and per_channel and aligned and out.dtype == torch.bfloat16:
        return None
    # Block-wise scales need a second accumulator, for which this tiling leaves no registers.
    large = Tiling(256, 128, 128, num_warps=8, num_stages=4)
    fills_gpu = large.block_m <= M and 2 * large.num_programs(M, N) > device.num_sms
    return large if fills_gpu and per_channel else Tiling(128, 128, 128, num_warps=8, num_stages=3)
