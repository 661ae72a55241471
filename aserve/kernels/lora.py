"""Adds each token's own LoRA adapter to a linear layer's output: `y += scale * B[slot] @ A[slot] @ x`.

The adapters of all slots lie side by side, as if they were one of rank `slots * rank`. A tile of tokens runs only the
range of slots that occur in it, and each token keeps only its own slot's columns. So tokens need no sorting.

`lora_a` is [parts, slots * rank, K], with a part for each stacked projection, and `lora_b` is [N, slots * rank].
`token_slots` has -1 for the base model. One kernel shrinks the inputs to [tokens, parts, rank], and one expands those.
"""

import math
from itertools import accumulate, pairwise

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul, reference_gate
from aserve.kernels.gemm.linear import sum_within_thread
from aserve.kernels.launch import (
    cdiv,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)

RANK_MULTIPLE = 16  # The narrowest tile of a tensor core.
_BLOCK_N = 64
_SMALL_M = 64  # Up to here there are too few tiles of tokens to fill the chip, so the shrink is a GEMV for each token.


def column_blocks(part_sizes: list[int]) -> list[tuple[int, int, int]]:
    """The output's tiles, each within one part: its first column, the part's end, and the part."""
    bounds = pairwise(accumulate(part_sizes, initial=0))
    return [(start, end, part) for part, (first, end) in enumerate(bounds) for start in range(first, end, _BLOCK_N)]


@custom_op("out")
def add_lora(
    out: Tensor,
    gate_up: Tensor | None,
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    blocks: Tensor,
    token_slots: Tensor,
    part_sizes: list[int],
    rank: int,
    activation: str | None,
    scale: float,
) -> None:
    """With an `activation`, the adapters are added to `gate_up` [M, 2 * N] instead, and `out` gets the gated result."""
    run = triton_add_lora if x.is_cuda else reference_add_lora
    run(out, gate_up, x, lora_a, lora_b, blocks, token_slots, part_sizes, rank, activation, scale)


def reference_add_lora(
    out: Tensor,
    gate_up: Tensor | None,
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    blocks: Tensor,
    token_slots: Tensor,
    part_sizes: list[int],
    rank: int,
    activation: str | None,
    scale: float,
) -> None:
    y, slots = out if gate_up is None else gate_up.clone(), token_slots[: len(x)]
    part_bounds = list(pairwise(accumulate(part_sizes, initial=0)))
    for slot in slots[slots >= 0].unique().tolist():
        tokens, ranks = (slots == slot).nonzero()[:, 0], slice(slot * rank, (slot + 1) * rank)
        for a, (first, end) in zip(lora_a, part_bounds, strict=True):
            y[tokens, first:end] += scale * (x[tokens] @ a[ranks].T @ lora_b[first:end, ranks].T)
    if activation:
        out.copy_(reference_gate(y, activation))


def triton_add_lora(
    out: Tensor,
    gate_up: Tensor | None,
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    blocks: Tensor,
    token_slots: Tensor,
    part_sizes: list[int],
    rank: int,
    activation: str | None,
    scale: float,
) -> None:
    (M, K), N, (parts, all_ranks, _) = x.shape, out.shape[1], lora_a.shape
    is_small = M <= _SMALL_M
    shrunk = x.new_empty((M, parts, rank))
    shared = {"token_slots": token_slots, "shrunk": shrunk, "PARTS": parts, "RANK": rank, "ALL_RANKS": all_ranks}
    shared |= pdl_options(x.device)
    inputs = {"x": x, "lora_a": lora_a, "x_stride": x.stride(0), "K": K}
    if is_small:
        block_r = 4 if K <= 8192 else 2
        _shrink_gemv[(parts * rank // block_r, M)](
            **inputs, **shared, BLOCK_R=block_r, BLOCK_K=min(max(next_power_of_2(K), 8), 2048), num_warps=8
        )
    else:  # The output is narrow, so only short tiles of tokens can fill the chip.
        _shrink_gemm[(cdiv(M, 16), parts * all_ranks // RANK_MULTIPLE)](
            **inputs,
            **shared,
            M=M,
            BLOCK_M=16,
            BLOCK_R=RANK_MULTIPLE,
            BLOCK_K=512 // x.element_size(),
            num_warps=2,
            num_stages=5,
        )
    # Decodes mix all slots in one tile, whereas a prompt's tokens share one.
    block_m, block_r = (32, 256 // x.element_size()) if is_small else (64, RANK_MULTIPLE)
    _expand[(cdiv(M, block_m), cdiv(N, _BLOCK_N) if activation else len(blocks))](
        out=out,
        gate_up=gate_up,
        lora_b=lora_b,
        blocks=blocks,
        scale=scale,
        M=M,
        N=N,
        ACTIVATION=activation,
        ALIGNMENT=math.gcd(8, *part_sizes),
        BLOCK_M=block_m,
        BLOCK_N=_BLOCK_N,
        BLOCK_R=block_r,
        num_stages=1,
        **shared,
    )


@launchable
@triton.jit
def _shrink_gemv(
    shrunk: tl.tensor,
    x: tl.tensor,
    lora_a: tl.tensor,
    token_slots: tl.tensor,
    x_stride: int,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token and BLOCK_R rows of its A, which it loads whole while the base layer still runs."""
    pdl_launch_dependents(PDL)
    token, offs_r = tl.program_id(1), tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)
    slot = tl.load(token_slots + token)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    a_ptrs = lora_a + (offs_r // RANK * ALL_RANKS + slot * RANK + offs_r % RANK).to(tl.int64)[:, None] * K + offs_k
    a_tiles: tl.tuple = ()
    for start_k in tl.static_range(0, K, BLOCK_K):
        a_tiles += (tl.load(a_ptrs + start_k, (offs_k < K - start_k) & (slot >= 0), 0.0),)
    pdl_wait(PDL)
    acc = tl.zeros((BLOCK_R, BLOCK_K // 8), tl.float32)
    for start_k in tl.static_range(0, K, BLOCK_K):
        x_tile = tl.load(x + token * x_stride + start_k + offs_k, offs_k < K - start_k, 0.0)
        acc += sum_within_thread(a_tiles[start_k // BLOCK_K].to(tl.float32) * x_tile.to(tl.float32))
    tl.store(shrunk + token * (PARTS * RANK) + offs_r, tl.sum(acc, 1))


@launchable
@triton.jit(do_not_specialize=["M"])
def _shrink_gemm(
    shrunk: tl.tensor,
    x: tl.tensor,
    lora_a: tl.tensor,
    token_slots: tl.tensor,
    M: int,
    x_stride: int,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK_R rows of one slot's A, and those tokens of a tile that have this slot."""
    pdl_launch_dependents(PDL)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_row = tl.program_id(1) * BLOCK_R
    is_own = tl.load(token_slots + offs_m, offs_m < M, -1) == first_row % ALL_RANKS // RANK
    if tl.max(is_own.to(tl.int32)) == 0:
        # Most programs have no token of their slot. PDL keeps its order if one waits, so the others free their SM.
        if tl.program_id(0) + tl.program_id(1) == 0:
            pdl_wait(PDL)
        return
    pdl_wait(PDL)
    a_rows = lora_a + (first_row + tl.arange(0, BLOCK_R)).to(tl.int64) * K
    acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        x_ptrs = x + offs_m.to(tl.int64)[:, None] * x_stride + offs_k[None, :]
        x_tile = tl.load(x_ptrs, is_own[:, None] & (offs_k < K)[None, :], 0.0)
        a_tile = tl.load(a_rows[None, :] + offs_k[:, None], (offs_k < K)[:, None], 0.0)
        acc = tl.dot(x_tile, a_tile, acc, input_precision="ieee")
    rows = offs_m * PARTS + first_row // ALL_RANKS
    tl.store(shrunk + rows[:, None] * RANK + first_row % RANK + tl.arange(0, BLOCK_R)[None, :], acc, is_own[:, None])


@triton.jit
def _load_b(b_rows: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_R: tl.constexpr) -> tl.tensor:
    """[BLOCK_R, outputs], from a pointer to each output's row of B."""
    offs_r = start + tl.arange(0, BLOCK_R)[:, None]
    return tl.load(b_rows[None, :] + offs_r, offs_r < end, 0.0)


@triton.jit
def _load_shrunk(
    shrunk_rows: tl.tensor, slots: tl.tensor, start: tl.tensor, RANK: tl.constexpr, BLOCK_R: tl.constexpr
) -> tl.tensor:
    """[tokens, BLOCK_R], with zeros in the columns of all slots but a token's own."""
    offs_r = start + tl.arange(0, BLOCK_R)[None, :]
    return tl.load(shrunk_rows[:, None] + offs_r % RANK, offs_r // RANK == slots[:, None], 0.0)


@launchable
@triton.jit(do_not_specialize=["M"])
def _expand(
    out: tl.tensor,
    gate_up: tl.tensor,
    shrunk: tl.tensor,
    lora_b: tl.tensor,
    blocks: tl.tensor,
    token_slots: tl.tensor,
    scale: float,
    M: int,
    N: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds `shrunk @ B.T` to the base output. It is bound by load latency, so B's first tile loads before the wait."""
    pdl_launch_dependents(PDL)
    GATED: tl.constexpr = ACTIVATION is not None
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = tl.load(token_slots + offs_m, offs_m < M, -1)
    if GATED:  # The gate is the first part, and the up projection the last.
        first_n = tl.program_id(1) * BLOCK_N
        end_n = N
        part = 0
    else:
        block = blocks + 3 * tl.program_id(1)
        first_n = tl.load(block) // ALIGNMENT * ALIGNMENT  # This changes nothing, but allows wide loads.
        end_n = tl.load(block + 1) // ALIGNMENT * ALIGNMENT
        part = tl.load(block + 2)
    offs_n = first_n + tl.arange(0, BLOCK_N)
    # The range of ALL_RANKS that covers these tokens' slots. It is empty if all are the base model's.
    first, end = tl.min(tl.where(slots < 0, ALL_RANKS // RANK, slots)) * RANK, (tl.max(slots) + 1) * RANK
    b_rows = lora_b + tl.minimum(offs_n, end_n - 1).to(tl.int64) * ALL_RANKS
    shrunk_rows = shrunk + (offs_m * PARTS + part) * RANK
    up_b_rows, up_shrunk_rows = b_rows + N * ALL_RANKS, shrunk_rows + (PARTS - 1) * RANK
    b_tile = _load_b(b_rows, first, end, BLOCK_R)
    if GATED:
        up_b_tile = _load_b(up_b_rows, first, end, BLOCK_R)
    pdl_wait(PDL)

    mask = (offs_m < M if GATED else slots >= 0)[:, None] & (offs_n < end_n)[None, :]
    out_ptrs = out + offs_m.to(tl.int64)[:, None] * N + offs_n[None, :]
    y_ptrs = gate_up + offs_m.to(tl.int64)[:, None] * (2 * N) + offs_n[None, :] if GATED else out_ptrs
    y, shrunk_tile = tl.load(y_ptrs, mask, 0.0), _load_shrunk(shrunk_rows, slots, first, RANK, BLOCK_R)
    if GATED:
        up, up_shrunk_tile = tl.load(y_ptrs + N, mask, 0.0), _load_shrunk(up_shrunk_rows, slots, first, RANK, BLOCK_R)
        up_delta = tl.dot(up_shrunk_tile, up_b_tile, input_precision="ieee")
    delta = tl.dot(shrunk_tile, b_tile, input_precision="ieee")
    for start in range(first + BLOCK_R, end, BLOCK_R):
        shrunk_tile = _load_shrunk(shrunk_rows, slots, start, RANK, BLOCK_R)
        delta = tl.dot(shrunk_tile, _load_b(b_rows, start, end, BLOCK_R), delta, input_precision="ieee")
        if GATED:
            shrunk_tile = _load_shrunk(up_shrunk_rows, slots, start, RANK, BLOCK_R)
            up_delta = tl.dot(shrunk_tile, _load_b(up_b_rows, start, end, BLOCK_R), up_delta, input_precision="ieee")
    y = y.to(tl.float32) + scale * delta
    if GATED:
        y = act_and_mul(y, up.to(tl.float32) + scale * up_delta, ACTIVATION)
    tl.store(out_ptrs, y, mask)
