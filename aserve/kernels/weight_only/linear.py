"""A linear layer over packed weights, with the fusions of `gemm/linear.py`.

One row takes gemv.py where it can, and up to some hundred rows a GEMM that widens in registers. For more, the matrix is
widened into scratch memory and cuBLAS multiplies.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul, triton_gate
from aserve.kernels.gemm.linear import (
    large_m_linear,
    reduce_split_k,
    reference_fused_linear,
    store_result,
    weight_rows,
)
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import (
    Chip,
    cdiv,
    chip,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch_rows,
)
from aserve.kernels.norm import triton_rms_norm
from aserve.kernels.weight_only.gemv import gemv, is_gemv_supported
from aserve.kernels.weight_only.layout import BLOCK_K, PackedWeight, unpack
from aserve.kernels.weight_only.widen import kernel_arguments, weight_only_dot, widen

MAX_FUSED_ROWS = 768
_MAX_GATHERED_ROWS = 32  # With act-order, the GEMM loads its activations one by one.
_MIN_SPLIT_BLOCKS = 4
# For each M up to the key: (block_m, block_n, num_warps, num_stages) of a plain weight, and of a gated one.
_HOPPER_TILINGS = {
    32: ((32, 64, 4, 4), (32, 128, 8, 6)),
    64: ((64, 64, 4, 3), (64, 128, 4, 3)),
    MAX_FUSED_ROWS: ((128, 128, 8, 3), (128, 128, 4, 3)),
}


@custom_op("out")
def reference_weight_only_linear(
    out: Tensor,
    x: Tensor,
    matrix: list[Tensor],
    code_type: str,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    weight = unpack(PackedWeight.of(code_type, matrix), x.shape[1]).to(x.dtype).contiguous()
    out.copy_(reference_fused_linear(x, weight, bias, norm_weight, eps, activation, out if accumulate else None, scale))


@custom_op("out")
def triton_weight_only_linear(
    out: Tensor,
    x: Tensor,
    matrix: list[Tensor],
    code_type: str,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    weight, (M, K) = PackedWeight.of(code_type, matrix), x.shape
    if is_gemv_supported(x, weight):
        gemv(out, x, weight, bias, norm_weight, eps, activation, accumulate, scale)
        return
    if norm_weight is not None:
        normed = x.new_empty(x.shape)
        triton_rms_norm(normed, x, norm_weight, eps, accumulate=False)
        x = normed
    tiling = within_runs(_tiling(M, bool(activation), x.element_size(), chip(x.device)), weight)
    if (MAX_FUSED_ROWS if weight.input_order is None else _MAX_GATHERED_ROWS) < M or tiling.block_n < 16:
        widen(scratch := x.new_empty((weight.num_rows, K)), weight)
        large_m_linear(out, x, scratch, bias, activation, accumulate, scale)
    elif activation and weight.input_order is not None:  # The gate's rows and the up rows read different inputs.
        gemm(gate_up := x.new_empty((M, weight.num_rows)), x, weight, bias, None, False, 1.0, tiling)
        triton_gate(out, gate_up, activation)
    else:
        tiling = tiling if activation else _with_split_k(tiling, M, weight)
        gemm(out, x, weight, bias, activation, accumulate, scale, tiling)


@functools.cache
def _tiling(M: int, gated: bool, element_size: int, device: Chip) -> Tiling:
    """`block_n` counts weight rows."""
    if element_size > 2:
        return Tiling(16, 64, BLOCK_K, num_warps=4, num_stages=2)
    if device.capability == 90:
        most_rows = next((rows for rows in _HOPPER_TILINGS if rows >= M), MAX_FUSED_ROWS)
        block_m, block_n, num_warps, num_stages = _HOPPER_TILINGS[most_rows][gated]
        return Tiling(16 if M <= 16 else block_m, block_n, BLOCK_K, num_warps, num_stages)
    if M <= 32:
        return Tiling(max(next_power_of_2(M), 16), 64, BLOCK_K, num_warps=4, num_stages=4)
    return Tiling(64, 128, BLOCK_K, num_warps=4, num_stages=3)


def within_runs(tiling: Tiling, weight: PackedWeight) -> Tiling:
    """All of a tile's rows must share their order of the inputs."""
    if weight.input_order is None:
        return tiling
    return tiling._replace(block_n=min(tiling.block_n, weight.run_size & -weight.run_size))


def _with_split_k(tiling: Tiling, M: int, weight: PackedWeight) -> Tiling:
    programs_per_sm = 4 if M <= 32 else 3 if M <= 64 else 2
    wanted = chip(weight.codes.device).num_sms * programs_per_sm
    split_k = min(wanted // tiling.num_programs(M, weight.num_rows), weight.num_blocks // _MIN_SPLIT_BLOCKS)
    return tiling._replace(split_k=max(split_k, 1))


def gemm(
    out: Tensor,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    accumulate: bool,
    scale: float,
    tiling: Tiling,
) -> None:
    M, N = out.shape
    partials = x.new_empty((tiling.split_k, M, N), dtype=torch.float32) if tiling.split_k > 1 else None
    _weight_only_gemm[(cdiv(M, tiling.block_m), cdiv(weight.num_rows, tiling.block_n), tiling.split_k)](
        out=out,
        partials=partials,
        x=x,
        bias=bias,
        scale=scale,
        M=M,
        x_stride=x.stride(0),
        N=N,
        K=x.shape[1],
        ACTIVATION=activation,
        ACCUMULATE=accumulate,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n if activation is None else tiling.block_n // 2,
        STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        **kernel_arguments(weight),
        **pdl_options(x.device),
    )
    if partials is not None:
        reduce_split_k(out, partials, bias, accumulate, scale)


@launchable
@triton.jit(do_not_specialize=["M"])
def _weight_only_gemm(
    out: tl.tensor,
    partials: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    scale: float,
    M: int,
    x_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    K_BLOCKS: tl.constexpr,
    RUN_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `partials`, programs split K and `reduce_split_k` finishes."""
    pdl_launch_dependents(PDL)
    offs_m, start_n = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1) * BLOCK_N
    w_rows = weight_rows(start_n, N, BLOCK_N, GATED=ACTIVATION is not None)
    split, splits = tl.program_id(2), tl.num_programs(2)
    blocks = (split * K_BLOCKS // splits, (split + 1) * K_BLOCKS // splits)
    if PDL:
        WORDS: tl.constexpr = 64 if CODE_TYPE == "int8" else 32
        for ahead in tl.static_range(STAGES):
            prefetch_rows(codes + (tl.minimum(blocks[0] + ahead, K_BLOCKS - 1) * WEIGHT_ROWS + w_rows) * WORDS, WORDS)
    if input_order is not None:
        input_order += start_n // RUN_SIZE * (128 * K_BLOCKS)
    pdl_wait(PDL)
    x_rows = x + offs_m * x_stride
    acc = weight_only_dot(
        (codes, scales), w_rows, input_order, x_rows, offs_m < M, blocks, K, CODE_TYPE, GROUP_SIZE, WEIGHT_ROWS, STAGES
    )
    if row_scales is not None:
        acc *= tl.load(row_scales + w_rows)[:, None]
    y, offs_n = tl.trans(acc), start_n + tl.arange(0, BLOCK_N)
    offs_out, mask_out = offs_m[:, None] * N + offs_n[None, :], (offs_m < M)[:, None] & (offs_n < N)[None, :]
    if partials is not None:
        tl.store(partials + split * M * N + offs_out, y, mask_out)
    else:
        if bias is not None:
            y += tl.load(bias + w_rows).to(tl.float32)[None, :]
        if ACTIVATION is not None:
            gate, up = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N, 2)))
            y = act_and_mul(gate, up, ACTIVATION)
        store_result(out + offs_out, y * scale, mask_out, ACCUMULATE)
