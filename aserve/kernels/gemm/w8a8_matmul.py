"""W8A8 matmuls, of 8-bit activations and 8-bit weights, for linear layers and experts alike.

An operand is a pair of codes and scales. Activations [M, K] have scales [M, scales_per_row]. Weights [..., N, K] have
scales [..., N // rows_per_scale, scales_per_row]. With per-channel scales, both of those numbers are 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.gemm.linear import reduce_split_k, store_result
from aserve.kernels.gemm.quantize import SCALE_BLOCK, for_kernel, fp8_bits_to_fp16, has_fp8
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import (
    cdiv,
    interpreting,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch,
)
from aserve.kernels.moe.permute import find_expert_tile, max_expert_tiles

Operand = tuple[Tensor, Tensor]

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_PREFETCH_K = tl.constexpr(1024)  # Elements of each weight row that are prefetched before `pdl_wait`.
_FP16_CORRECTION = tl.constexpr(256.0 * 256.0)  # `fp8_bits_to_fp16` leaves each of two factors 256 times too small.


def w8a8_gemv(
    out: Tensor,
    x: Operand,
    weight: Operand,
    tiling: Tiling,
    *,
    bias: Tensor | None = None,
    accumulate: bool = False,
    scale: float = 1.0,
    topk_ids: Tensor | None = None,
) -> None:
    """For one token. With `topk_ids`, `out` has a row for each of its experts. K must be a multiple of 16."""
    (x_codes, x_scales), (w_codes, w_scales) = x, weight
    N, K = w_codes.shape[-2:]
    is_int8 = w_codes.dtype == torch.int8
    _w8a8_gemv[(cdiv(N, tiling.block_n), len(out))](
        out=out,
        x=x_codes.view(torch.int32),
        x_scales=x_scales,
        weight=w_codes.view(torch.int32),
        w_scales=w_scales,
        bias=bias,
        topk_ids=topk_ids,
        scale=scale,
        X_ROW_PER_SLOT=len(x_codes) > 1,
        N=N,
        K=K,
        ROWS_PER_SCALE=N // w_scales.shape[-2],
        SCALES_PER_ROW=w_scales.shape[-1],
        ACCUMULATE=accumulate,
        BLOCK_N=tiling.block_n,
        BLOCK_WORDS=tiling.block_k // 4,
        PRELOADED_TILES=tiling.num_stages,
        INT8=is_int8,
        USE_PTX=not interpreting() if is_int8 else has_fp8(out.device),
        num_warps=tiling.num_warps,
        **pdl_options(out.device),
    )


def w8a8_gemm(
    out: Tensor, x: Operand, weight: Operand, tiling: Tiling, *, bias: Tensor | None, accumulate: bool, scale: float
) -> None:
    (x_codes, x_scales), (w_codes, w_scales) = x, weight
    M, N = out.shape
    partials = out.new_empty((tiling.split_k, M, N), dtype=torch.float32) if tiling.split_k > 1 else None
    _w8a8_gemm[(cdiv(M, tiling.block_m), cdiv(N, tiling.block_n), tiling.split_k)](
        out=out,
        partials=partials,
        x=for_kernel(x_codes),
        x_scales=x_scales,
        weight=for_kernel(w_codes),
        w_scales=w_scales,
        bias=bias,
        scale=scale,
        M=M,
        N=N,
        K=w_codes.shape[-1],
        ROWS_PER_SCALE=N // w_scales.shape[-2],
        SCALES_PER_ROW=w_scales.shape[-1],
        ACCUMULATE=accumulate,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=_block_k(w_scales, tiling),
        SPLIT_K=tiling.split_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **pdl_options(out.device),
    )
    if partials is not None:
        reduce_split_k(out, partials, bias, accumulate, scale)


def w8a8_grouped_gemm(
    out: Tensor, x: Operand, weight: Operand, expert_pairs: Tensor, expert_counts: Tensor, tiling: Tiling
) -> None:
    """`out` has a row for each (token, slot) pair. `x` has one for each pair too, or else one for each token."""
    (x_codes, x_scales), (w_codes, w_scales) = x, weight
    num_pairs, N = out.shape
    num_experts, num_tokens = expert_pairs.shape
    _w8a8_grouped_gemm[(max_expert_tiles(num_pairs, num_experts, tiling) * cdiv(N, tiling.block_n),)](
        out=out,
        x=for_kernel(x_codes),
        x_scales=x_scales,
        weight=for_kernel(w_codes),
        w_scales=w_scales,
        expert_pairs=expert_pairs,
        expert_counts=expert_counts,
        num_tokens=num_tokens,
        PAIRS_PER_X_ROW=num_pairs // len(x_codes),
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        N=N,
        K=w_codes.shape[-1],
        ROWS_PER_SCALE=N // w_scales.shape[-2],
        SCALES_PER_ROW=w_scales.shape[-1],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=_block_k(w_scales, tiling),
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **pdl_options(out.device),
    )


def _block_k(w_scales: Tensor, tiling: Tiling) -> int:
    """With block-wise scales, each step of the K loop covers exactly one scale."""
    return tiling.block_k if w_scales.shape[-1] == 1 else SCALE_BLOCK


@triton.jit
def _unpack_fp8(words: tl.tensor, USE_PTX: tl.constexpr) -> tl.tuple:
    """The four FP8 codes of each word, as float32. Without USE_PTX they come out 256 times too small."""
    if USE_PTX:
        return tl.inline_asm_elementwise(
            """{
            .reg .b16 a, b, c, d; .reg .b32 low, high;
            mov.b32 {a, b}, $4; cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
            mov.b32 {a, b}, low; mov.b32 {c, d}, high;
            cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
            }""",
            "=f,=f,=f,=f,r",
            [words],
            dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    else:
        numbers: tl.tuple = ()
        for byte in tl.static_range(4):
            numbers += (fp8_bits_to_fp16(words >> 8 * byte).to(tl.float32),)
        return numbers


@triton.jit
def _dot4(w_words: tl.tensor, x_words: tl.tensor, INT8: tl.constexpr, USE_PTX: tl.constexpr) -> tl.tensor:
    """Each 32-bit word holds four codes. Returns the sum of their four products."""
    if INT8 and USE_PTX:
        total = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [w_words, x_words], dtype=tl.int32, is_pure=True, pack=1
        )
    elif INT8:
        total = (w_words >> 24) * (x_words >> 24)
        for byte in tl.static_range(1, 4):
            total += (w_words << 8 * byte >> 24) * (x_words << 8 * byte >> 24)
    else:
        w, x = _unpack_fp8(w_words, USE_PTX), _unpack_fp8(x_words, USE_PTX)
        total = w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3]
    return total


@launchable
@triton.jit
def _w8a8_gemv(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    topk_ids: tl.tensor,
    scale: float,
    X_ROW_PER_SLOT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    SCALES_PER_ROW: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    PRELOADED_TILES: tl.constexpr,
    INT8: tl.constexpr,
    USE_PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x` and `weight` point to 32-bit words of four codes, and offsets along K count those words."""
    pdl_launch_dependents(PDL)
    WORDS: tl.constexpr = K // 4
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = tl.minimum(offs_n, N - 1)
    if topk_ids is not None:
        slot = tl.program_id(1)
        out += slot * N
        if X_ROW_PER_SLOT:
            x += slot * WORDS
            x_scales += slot * SCALES_PER_ROW
        pdl_wait(PDL)  # Which weights to load depends on the router.
        w_rows += tl.maximum(tl.load(topk_ids + slot), 0) * N
    offs_k = tl.arange(0, BLOCK_WORDS)[None, :]
    w_ptrs = weight + w_rows.to(tl.int64)[:, None] * WORDS + offs_k
    preloaded: tl.tuple = ()
    for start_k in tl.static_range(0, min(WORDS, PRELOADED_TILES * BLOCK_WORDS), BLOCK_WORDS):
        preloaded += (tl.load(w_ptrs + start_k, offs_k < WORDS - start_k, 0, eviction_policy="evict_first"),)
    w_scales += w_rows // ROWS_PER_SCALE * SCALES_PER_ROW
    row_scale = tl.load(w_scales) if SCALES_PER_ROW == 1 else 1.0
    pdl_wait(PDL)

    if SCALES_PER_ROW == 1:
        row_scale *= tl.load(x_scales)
    residual = tl.load(out + offs_n, offs_n < N, 0.0).to(tl.float32) if ACCUMULATE else 0.0
    acc = tl.zeros((BLOCK_N, BLOCK_WORDS // 4), tl.int32 if INT8 and SCALES_PER_ROW == 1 else tl.float32)
    for start_k in tl.static_range(0, WORDS, BLOCK_WORDS):
        mask_k = offs_k < WORDS - start_k
        if start_k < PRELOADED_TILES * BLOCK_WORDS:
            w_tile = preloaded[start_k // BLOCK_WORDS]
        else:
            w_tile = tl.load(w_ptrs + start_k, mask_k, 0, eviction_policy="evict_first")
        products = _dot4(w_tile, tl.load(x + start_k + offs_k, mask_k, 0), INT8, USE_PTX)
        # One thread loads four adjacent words, so summing them needs no shuffle. Each sum covers 16 codes.
        products = tl.sum(tl.reshape(products, (BLOCK_N, BLOCK_WORDS // 4, 4)), 2)
        if SCALES_PER_ROW > 1:
            first_code = 4 * start_k + 16 * tl.arange(0, BLOCK_WORDS // 4)
            offs_scale = tl.minimum(first_code // _SCALE_BLOCK, SCALES_PER_ROW - 1)[None, :]
            products *= tl.load(w_scales[:, None] + offs_scale) * tl.load(x_scales + offs_scale)
        acc += products
    y = tl.sum(acc, 1).to(tl.float32) * (1.0 if INT8 or USE_PTX else _FP16_CORRECTION) * row_scale
    if bias is not None:
        y += tl.load(bias + w_rows).to(tl.float32)
    tl.store(out + offs_n, y * scale + residual, offs_n < N)


@triton.jit
def _w8a8_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    w_scales: tl.tensor,
    x_rows: tl.tensor,
    mask_m: tl.tensor,
    w_rows: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    K: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    SCALES_PER_ROW: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`x[x_rows] @ weight[w_rows].T` in float32 [BLOCK_M, BLOCK_N], over a range of blocks along K."""
    scale_rows = w_rows // ROWS_PER_SCALE
    if tl.constexpr(ROWS_PER_SCALE) % w_rows.shape[0] == 0:  # One row of scales serves the whole tile.
        scale_rows = tl.min(scale_rows, 0, keep_dims=True)
    x_side = (x + x_rows.to(tl.int64) * K, x_scales + tl.where(mask_m, x_rows, 0) * SCALES_PER_ROW, mask_m)
    w_side = (
        weight + w_rows.to(tl.int64) * K,
        w_scales + scale_rows * SCALES_PER_ROW,
        tl.full(w_rows.shape, True, tl.int1),
    )
    # The tensor cores take 64 rows of the left operand at a time, and 8 to 256 of the right one.
    if x_rows.shape[0] < 64 or x_rows.shape[0] >= w_rows.shape[0]:
        return tl.trans(_w8a8_dot(w_side, x_side, first_block, end_block, K, SCALES_PER_ROW, BLOCK_K))
    else:
        return _w8a8_dot(x_side, w_side, first_block, end_block, K, SCALES_PER_ROW, BLOCK_K)


@triton.jit
def _w8a8_dot(
    a_side: tl.tuple,
    b_side: tl.tuple,
    first_block: tl.tensor,
    end_block: tl.tensor,
    K: tl.constexpr,
    SCALES_PER_ROW: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`a @ b.T` with the scales applied. A side is pointers to rows of codes and to their scales, and a row mask."""
    a_rows, a_scales, a_mask = a_side
    b_rows, b_scales, b_mask = b_side
    CODE: tl.constexpr = a_rows.dtype.element_ty
    offs_k = tl.arange(0, BLOCK_K)
    a_ptrs = a_rows[:, None] + offs_k[None, :]
    b_ptrs = b_rows[None, :] + offs_k[:, None]
    acc = tl.zeros((a_ptrs.shape[0], b_ptrs.shape[1]), tl.int32 if tl.int8 == CODE else tl.float32)
    for block in range(first_block, end_block):
        start_k = block * BLOCK_K
        mask_k = (offs_k < K - start_k) | (K % BLOCK_K == 0)
        a = tl.load(a_ptrs + start_k, a_mask[:, None] & mask_k[None, :], 0.0)
        b = tl.load(b_ptrs + start_k, b_mask[None, :] & mask_k[:, None], 0.0)
        if tl.uint8 == CODE:
            a, b = fp8_bits_to_fp16(a), fp8_bits_to_fp16(b)
        if SCALES_PER_ROW > 1:
            acc += tl.dot(a, b) * (tl.load(a_scales + block)[:, None] * tl.load(b_scales + block)[None, :])
        else:  # Hopper keeps some 14 bits of an FP8 sum. That error is a tenth of the codes' own rounding error.
            acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    y = acc.to(tl.float32) * (_FP16_CORRECTION if tl.uint8 == CODE else 1.0)
    if SCALES_PER_ROW == 1:
        y = y * tl.load(a_scales)[:, None] * tl.load(b_scales)[None, :]
    return y


@launchable
@triton.jit(do_not_specialize=["M"])
def _w8a8_gemm(
    out: tl.tensor,
    partials: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    scale: float,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    SCALES_PER_ROW: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = tl.minimum(offs_n, N - 1)
    k_blocks = (K + BLOCK_K - 1) // BLOCK_K
    first_block = tl.program_id(2) * k_blocks // SPLIT_K
    end_block = (tl.program_id(2) + 1) * k_blocks // SPLIT_K
    if PDL:  # A cache line holds 128 codes.
        line_starts = tl.minimum(first_block * BLOCK_K + tl.arange(0, _PREFETCH_K // 128) * 128, K - 1)
        prefetch(weight + w_rows.to(tl.int64)[:, None] * K + line_starts[None, :])
    pdl_wait(PDL)

    y = _w8a8_tile(
        x,
        x_scales,
        weight,
        w_scales,
        x_rows=offs_m,
        mask_m=offs_m < M,
        w_rows=w_rows,
        first_block=first_block,
        end_block=end_block,
        K=K,
        ROWS_PER_SCALE=ROWS_PER_SCALE,
        SCALES_PER_ROW=SCALES_PER_ROW,
        BLOCK_K=BLOCK_K,
    )
    offs_out = offs_m.to(tl.int64)[:, None] * N + offs_n[None, :]
    mask_out = (offs_m < M)[:, None] & (offs_n < N)[None, :]
    if SPLIT_K > 1:
        tl.store(partials + tl.program_id(2) * M * N + offs_out, y, mask_out)
    else:
        if bias is not None:
            y += tl.load(bias + w_rows).to(tl.float32)[None, :]
        store_result(out + offs_out, y * scale, mask_out, ACCUMULATE)


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _w8a8_grouped_gemm(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    w_scales: tl.tensor,
    expert_pairs: tl.tensor,
    expert_counts: tl.tensor,
    num_tokens: int,
    PAIRS_PER_X_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    SCALES_PER_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    n_blocks = (N + BLOCK_N - 1) // BLOCK_N
    pid_m = tl.program_id(0) // n_blocks  # Adjacent programs work for the same expert, so they share data in L2.
    offs_n = tl.program_id(0) % n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait(PDL)
    expert, offs_m = find_expert_tile(expert_counts, pid_m, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert >= NUM_EXPERTS:
        return
    mask_m = offs_m < tl.load(expert_counts + expert)
    pair = tl.load(expert_pairs + expert * num_tokens + offs_m, mask_m, 0)
    w_rows = expert * N + tl.minimum(offs_n, N - 1)
    x_rows = pair // PAIRS_PER_X_ROW
    k_blocks = (K + BLOCK_K - 1) // BLOCK_K
    y = _w8a8_tile(
        x,
        x_scales,
        weight,
        w_scales,
        x_rows=x_rows,
        mask_m=mask_m,
        w_rows=w_rows,
        first_block=0,
        end_block=k_blocks,
        K=K,
        ROWS_PER_SCALE=ROWS_PER_SCALE,
        SCALES_PER_ROW=SCALES_PER_ROW,
        BLOCK_K=BLOCK_K,
    )
    mask_out = mask_m[:, None] & (offs_n < N)[None, :]
    tl.store(out + pair.to(tl.int64)[:, None] * N + offs_n[None, :], y, mask_out)
