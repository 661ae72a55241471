"""A linear layer with the work around it: an RMSNorm before, and a bias, a gated activation or a residual after.

`x` is [M, K] and `weight` [N, K]. A gated weight is [2 * N, K]: the gate's rows, then the up projection's. With a small
M, time goes to reading the weights and to gaps between launches, so the work is fused. A large M goes to cuBLAS,
or with a gate to gated_hopper.py.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul, reference_gate, triton_gate
from aserve.kernels.gemm.gated_hopper import hopper_gated_linear, is_hopper_gated_supported
from aserve.kernels.gemm.tiling import Tiling, one_wave
from aserve.kernels.launch import (
    cdiv,
    chip,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch,
    prefetch_rows,
)
from aserve.kernels.norm import reference_rms_norm, triton_rms_norm

HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_REDUCE_BLOCK_N = 512
_PREFETCH_K = tl.constexpr(512)  # Elements of each weight row that are prefetched before `pdl_wait`.


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + scale * gate(rms_norm(x, norm_weight, eps) @ weight.T + bias)`, less the parts that are not given.

    A residual is consumed: it may be updated in place. `dtype` is that of the result, such as float32 for logits.
    """
    if not x.is_cuda:
        y = reference_fused_linear(x, weight, bias, norm_weight, eps, activation, residual, scale)
        return y.to(dtype or x.dtype)
    out_features = weight.shape[0] // 2 if activation else weight.shape[0]
    out = x.new_empty((x.shape[0], out_features), dtype=dtype) if residual is None else residual
    triton_fused_linear(
        out, x, weight, bias, norm_weight, eps, activation, accumulate=residual is not None, scale=scale
    )
    return out


def reference_fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    if norm_weight is not None:
        x = reference_rms_norm(x, norm_weight, eps)
    # On many CPUs, BLAS uses only one core for a small M, and oneDNN uses all. Inductor makes its own choice.
    if HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        y = F.linear(x, weight, bias)
    if activation:
        y = reference_gate(y, activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale)
    return y if scale == 1.0 else y * scale


@custom_op("out")
def triton_fused_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    M, K = x.shape
    N = out.shape[1]
    tiling = _tiling(M, N, K, activation is not None, weight)
    if norm_weight is not None and M > 1:  # Only the GEMV fuses the norm.
        normed = x.new_empty(x.shape)
        triton_rms_norm(normed, x, norm_weight, eps, accumulate=False)
        x = normed
    if tiling is None:
        large_m_linear(out, x, weight, bias, activation, accumulate, scale)
        return
    if M == 1:
        _gemv[(cdiv(N, tiling.block_n),)](
            out=out,
            x=x,
            weight=weight,
            bias=bias,
            norm_weight=norm_weight,
            eps=eps,
            scale=scale,
            N=N,
            K=K,
            ACTIVATION=activation,
            ACCUMULATE=accumulate,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            PRELOADED_TILES=tiling.num_stages,
            num_warps=tiling.num_warps,
            **pdl_options(x.device),
        )
        return
    partials = x.new_empty((tiling.split_k, M, N), dtype=torch.float32) if tiling.split_k > 1 else None
    _gemm[(cdiv(M, tiling.block_m), cdiv(N, tiling.block_n), tiling.split_k)](
        out=out,
        partials=partials,
        x=x,
        weight=weight,
        bias=bias,
        scale=scale,
        M=M,
        x_stride=x.stride(0),
        N=N,
        K=K,
        ACTIVATION=activation,
        ACCUMULATE=accumulate,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        SPLIT_K=tiling.split_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **pdl_options(x.device),
    )
    if partials is not None:
        reduce_split_k(out, partials, bias, accumulate, scale)


def reduce_split_k(out: Tensor, partials: Tensor, bias: Tensor | None, accumulate: bool, scale: float) -> None:
    """Sums `partials` [split_k, M, N] into `out`, and applies the epilogue that the GEMM had to leave out."""
    split_k, M, N = partials.shape
    _reduce_split_k[(cdiv(N, _REDUCE_BLOCK_N), M)](
        out=out,
        partials=partials,
        bias=bias,
        scale=scale,
        N=N,
        SPLIT_K=split_k,
        ACCUMULATE=accumulate,
        BLOCK_N=_REDUCE_BLOCK_N,
        **pdl_options(out.device),
    )


def _tiling(M: int, N: int, K: int, gated: bool, weight: Tensor) -> Tiling | None:
    """Returns None where cuBLAS is faster."""
    device = chip(weight.device)
    tiling: Tiling | None
    if M == 1:
        tiling = _gemv_tiling(len(weight), K)
        return tiling._replace(block_n=tiling.block_n // 2) if gated else tiling
    max_m = 128 if device.capability == 90 else 64
    if max_m < M or weight.element_size() > 2:
        return None
    if M <= 64:
        num_stages = 6 if device.shared_bytes >= 200 << 10 else 3
        unsplit = Tiling(32 if M <= 32 else 64, 64, 128, num_warps=4, num_stages=num_stages)
        tiling = unsplit.with_split_k(M, N, k_bytes=2 * K, device=device)
    else:
        tiling = one_wave(M=128, N=len(weight), K=K, element_size=2, device=device)
    if not gated:
        return tiling
    # This fallback only matches cuBLAS, but it spares the activation's kernel.
    tiling = tiling or Tiling(128, 128, 64, num_warps=8, num_stages=6)
    # A gated output takes two weight rows, and the activation needs their whole sums.
    return tiling._replace(block_n=tiling.block_n // 2, split_k=1)


def _gemv_tiling(num_rows: int, K: int) -> Tiling:
    """For a weight [num_rows, K]. Tiles loaded before `pdl_wait` hide a small one's latency, but lower occupancy."""
    if K >= 4096:
        return Tiling(1, 4, 2048, num_warps=8, num_stages=2 if num_rows <= 4096 < K else 1)
    if K > 2048 and num_rows > 2048:  # Such a K is seldom a multiple of 1,024, and narrower tiles mask less.
        return Tiling(1, 8, 512, num_warps=2, num_stages=3)
    block_k = min(max(next_power_of_2(K), 8), 1024)
    return Tiling(1, 4, block_k, num_warps=4, num_stages=cdiv(K, block_k) if num_rows <= 2048 else 1)


def large_m_linear(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, accumulate: bool, scale: float
) -> None:
    if activation and bias is None and is_hopper_gated_supported(out, x, weight):
        hopper_gated_linear(out, x, weight, activation)
    elif activation:
        triton_gate(out, F.linear(x, weight, bias), activation)
    elif accumulate:
        out.addmm_(x, weight.T, alpha=scale)
        if bias is not None:
            out.add_(bias, alpha=scale)
    else:
        if bias is not None:
            torch.addmm(bias, x, weight.T, out=out)
        elif out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out.dtype, out=out)
        if scale != 1.0:
            out.mul_(scale)


@triton.jit
def weight_rows(start_n: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight rows for BLOCK_N outputs. If gated there are twice as many: each gate row, then its up row.

    Outputs past N repeat the last row, so that loads need no mask along N.
    """
    if GATED:
        index = tl.arange(0, 2 * BLOCK_N)
        return tl.minimum(start_n + index // 2, N - 1) + index % 2 * N
    else:
        return tl.minimum(start_n + tl.arange(0, BLOCK_N), N - 1)


@triton.jit
def sum_within_thread(x: tl.tensor) -> tl.tensor:
    """[rows, K] to [rows, K // 8]. One thread loads eight adjacent columns, so this saves registers with no shuffle."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@launchable
@triton.jit
def _gemv(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    scale: float,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRELOADED_TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The whole layer for M = 1. Weights do not depend on the kernel before, so their first tiles load early."""
    pdl_launch_dependents(PDL)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = weight_rows(tl.program_id(0) * BLOCK_N, N, BLOCK_N, GATED=ACTIVATION is not None)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    w_ptrs = weight + w_rows.to(tl.int64)[:, None] * K + offs_k
    preloaded: tl.tuple = ()
    for start_k in tl.static_range(0, min(K, PRELOADED_TILES * BLOCK_K), BLOCK_K):
        preloaded += (tl.load(w_ptrs + start_k, offs_k < K - start_k, 0.0, eviction_policy="evict_first"),)
    if PDL and norm_weight is not None:  # noqa: SIM102
        if tl.program_id(0) == 0:  # One program fetches the norm weight for all. A cache line holds 32 floats.
            line = tl.arange(0, triton.next_power_of_2(K // 32 + 1))
            prefetch(norm_weight + tl.minimum(line * 32, K - 1))
    pdl_wait(PDL)

    residual = tl.load(out + offs_n, offs_n < N, 0.0).to(tl.float32) if ACCUMULATE else 0.0
    acc = tl.zeros((w_rows.shape[0], BLOCK_K // 8), tl.float32)
    squares = tl.zeros((1, BLOCK_K // 8), tl.float32)
    for start_k in tl.static_range(0, K, BLOCK_K):
        mask_k = offs_k < K - start_k
        if start_k < PRELOADED_TILES * BLOCK_K:
            w_tile = preloaded[start_k // BLOCK_K]
        else:
            w_tile = tl.load(w_ptrs + start_k, mask_k, 0.0, eviction_policy="evict_first")
        x_tile = tl.load(x + start_k + offs_k, mask_k, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += sum_within_thread(x_tile * x_tile)
            x_tile *= tl.load(norm_weight + start_k + offs_k, mask_k, 0.0)
        acc += sum_within_thread(w_tile.to(tl.float32) * x_tile)
    if norm_weight is not None:  # The norm's divisor is one number, so it can wait until after the product.
        y = tl.sum(acc, 1) * tl.rsqrt(tl.sum(squares, 1) / K + eps)
    else:
        y = tl.sum(acc, 1)
    if bias is not None:
        y += tl.load(bias + w_rows).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (BLOCK_N, 2)))
        y = act_and_mul(gate, up, ACTIVATION)
    tl.store(out + offs_n, y * scale + residual, offs_n < N)


@launchable
@triton.jit(do_not_specialize=["M"])
def _gemm(
    out: tl.tensor,
    partials: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: float,
    M: int,
    x_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For a small M. With SPLIT_K > 1 it writes only `partials`, and `_reduce_split_k` finishes."""
    pdl_launch_dependents(PDL)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = weight_rows(tl.program_id(1) * BLOCK_N, N, BLOCK_N, GATED=ACTIVATION is not None)
    w_row_ptrs = weight + w_rows.to(tl.int64) * K
    k_blocks = (K + BLOCK_K - 1) // BLOCK_K
    first_block = tl.program_id(2) * k_blocks // SPLIT_K
    end_block = (tl.program_id(2) + 1) * k_blocks // SPLIT_K
    if PDL:
        prefetch_start = tl.maximum(tl.minimum(first_block * BLOCK_K, K - _PREFETCH_K), 0)
        prefetch_rows(w_row_ptrs + prefetch_start, min(_PREFETCH_K, K))
    pdl_wait(PDL)

    # This computes the transpose, weight @ x.T: tensor cores want a tall left operand, but take a narrow right one.
    offs_k = tl.arange(0, BLOCK_K)
    w_ptrs = w_row_ptrs[:, None] + offs_k[None, :]
    x_ptrs = x + offs_m[None, :] * x_stride + offs_k[:, None]
    # Rows past M are masked, not clamped: all programs would queue for the last row's lines in L2.
    mask_m = (offs_m < M)[None, :]
    acc = tl.zeros((w_rows.shape[0], BLOCK_M), tl.float32)
    for block in range(first_block, end_block):
        start_k = block * BLOCK_K
        mask_k = (offs_k < K - start_k) | (K % BLOCK_K == 0)
        w_tile = tl.load(w_ptrs + start_k, mask_k[None, :], 0.0, eviction_policy="evict_first")
        x_tile = tl.load(x_ptrs + start_k, mask_k[:, None] & mask_m, 0.0)
        acc = tl.dot(w_tile, x_tile, acc)
    y = tl.trans(acc)
    offs_out = offs_m[:, None] * N + offs_n[None, :]
    mask_out = (offs_m < M)[:, None] & (offs_n < N)[None, :]
    if SPLIT_K > 1:
        tl.store(partials + tl.program_id(2) * M * N + offs_out, y, mask_out)
    else:
        if bias is not None:
            y += tl.load(bias + w_rows).to(tl.float32)[None, :]
        if ACTIVATION is not None:
            gate, up = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N, 2)))
            y = act_and_mul(gate, up, ACTIVATION)
        store_result(out + offs_out, y * scale, mask_out, ACCUMULATE)


@launchable
@triton.jit
def _reduce_split_k(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    scale: float,
    N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_out = tl.program_id(1) * N + offs_n
    if bias is None:
        acc = tl.zeros((BLOCK_N,), tl.float32)
    else:
        acc = tl.load(bias + offs_n, offs_n < N, 0.0).to(tl.float32)
    pdl_wait(PDL)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(partials + split * tl.num_programs(1) * N + offs_out, offs_n < N, 0.0)
    store_result(out + offs_out, acc * scale, offs_n < N, ACCUMULATE)


@triton.jit
def store_result(out_ptrs: tl.tensor, y: tl.tensor, mask: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    """With ACCUMULATE, the output already holds the residual, and `y` is added to it."""
    if ACCUMULATE:
        y += tl.load(out_ptrs, mask, 0.0).to(tl.float32)
    tl.store(out_ptrs, y, mask)
