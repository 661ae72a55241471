"""Adds each token's own LoRA adapter to a linear layer's output: `y += scale * B[slot] @ A[slot] @ x`.

The adapters of all slots lie side by side, as if they were one of rank `slots * rank`. A tile of tokens runs only the
range of slots that occur in it, and each token keeps only its own slot's columns. So tokens need no sorting.

`lora_a` is [parts, slots * rank, K], with a part for each stacked projection, and `lora_b` is [N, slots * rank].
`token_slots` has -1 for the base model.
"""

import math
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul, reference_gate
from aserve.kernels.launch import (
    cdiv,
    chip,
    custom_op,
    launchable,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch_rows,
)

RANK_MULTIPLE = 16  # The narrowest tile of a tensor core.
_BLOCK_N = 64
_SMALL_M = 128  # Up to here there are too few tiles of tokens to fill the chip, so K is split.
_SPLIT_K = 4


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
    is_small, is_narrow = M <= _SMALL_M, x.element_size() == 2 and chip(x.device).shared_bytes > 128 << 10
    block_m, split_k = (32, _SPLIT_K) if is_small else (64, 1)
    shrunk = x.new_empty((split_k, M, parts, rank), dtype=torch.float32)
    shared = {"token_slots": token_slots, "shrunk": shrunk, "M": M, "PARTS": parts, "RANK": rank}
    shared |= {"ALL_RANKS": all_ranks, "SPLIT_K": split_k, "BLOCK_M": block_m, **pdl_options(x.device)}
    _shrink[(cdiv(M, block_m), parts * all_ranks // RANK_MULTIPLE, split_k)](
        x=x,
        lora_a=lora_a,
        x_stride=x.stride(0),
        K=K,
        BLOCK_R=RANK_MULTIPLE,
        BLOCK_K=256 if is_small and is_narrow else 64,
        num_stages=4,
        **shared,
    )
    _expand[(cdiv(M, block_m), cdiv(N, _BLOCK_N) if activation else len(blocks))](
        out=out,
        gate_up=gate_up,
        lora_b=lora_b,
        blocks=blocks,
        scale=scale,
        N=N,
        ACTIVATION=activation,
        ALIGNMENT=math.gcd(8, *part_sizes),
        BLOCK_N=_BLOCK_N,
        BLOCK_R=64 if is_small else RANK_MULTIPLE,
        num_stages=2,
        **shared,
    )


@triton.jit
def _ranks_in_use(slots: tl.tensor, RANK: tl.constexpr, ALL_RANKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The range of `ALL_RANKS` that covers these tokens' slots. It is empty if all are the base model's."""
    return tl.min(tl.where(slots < 0, ALL_RANKS // RANK, slots)) * RANK, (tl.max(slots) + 1) * RANK


@launchable
@triton.jit(do_not_specialize=["M"])
def _shrink(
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
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK_R rows of one slot's A, and writes `shrunk` [SPLIT_K, M, PARTS, RANK] for its tokens."""
    pdl_launch_dependents(PDL)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_row = tl.program_id(1) * BLOCK_R
    is_own = tl.load(token_slots + offs_m, offs_m < M, -1) == first_row % ALL_RANKS // RANK
    is_used = tl.max(is_own.to(tl.int32)) > 0
    SPLIT_SIZE: tl.constexpr = (K + SPLIT_K * BLOCK_K - 1) // (SPLIT_K * BLOCK_K) * BLOCK_K
    first_k = tl.program_id(2) * SPLIT_SIZE
    a_rows = lora_a + (first_row + tl.arange(0, BLOCK_R)).to(tl.int64) * K
    if PDL and SPLIT_K > 1:  # noqa: SIM102
        if is_used:
            prefetch_rows(a_rows + tl.maximum(tl.minimum(first_k, K - SPLIT_SIZE), 0), min(SPLIT_SIZE, K))
    pdl_wait(PDL)
    if is_used:
        acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for start_k in range(0, SPLIT_SIZE, BLOCK_K):
            offs_k = first_k + start_k + tl.arange(0, BLOCK_K)
            x_ptrs = x + offs_m.to(tl.int64)[:, None] * x_stride + offs_k[None, :]
            x_tile = tl.load(x_ptrs, is_own[:, None] & (offs_k < K)[None, :], 0.0)
            a_tile = tl.load(a_rows[None, :] + offs_k[:, None], (offs_k < K)[:, None], 0.0)
            acc = tl.dot(x_tile, a_tile, acc, input_precision="ieee")
        rows = (tl.program_id(2) * M + offs_m) * PARTS + first_row // ALL_RANKS
        tl.store(
            shrunk + rows[:, None] * RANK + first_row % RANK + tl.arange(0, BLOCK_R)[None, :], acc, is_own[:, None]
        )


@triton.jit
def _delta(
    shrunk_rows: tl.tensor,
    b_rows: tl.tensor,
    slots: tl.tensor,
    split_stride: tl.tensor,
    RANK: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    """[tokens, outputs], from pointers to each token's row of `shrunk` and to each output's row of B."""
    acc = tl.zeros((slots.shape[0], b_rows.shape[0]), tl.float32)
    first, end = _ranks_in_use(slots, RANK, ALL_RANKS)
    for start in range(first, end, BLOCK_R):
        offs_r = tl.multiple_of(start, 16) + tl.arange(0, BLOCK_R)
        own_r = offs_r[None, :] - slots[:, None] * RANK
        is_own = (own_r >= 0) & (own_r < RANK) & (slots >= 0)[:, None]
        shrunk_tile = tl.zeros((slots.shape[0], BLOCK_R), tl.float32)
        for split in tl.static_range(SPLIT_K):
            shrunk_tile += tl.load(shrunk_rows[:, None] + split * split_stride + own_r, is_own, 0.0)
        b_tile = tl.load(b_rows[None, :] + offs_r[:, None], (offs_r < end)[:, None], 0.0)
        acc = tl.dot(shrunk_tile.to(b_tile.dtype), b_tile, acc, input_precision="ieee")
    return acc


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
    SPLIT_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = tl.load(token_slots + offs_m, offs_m < M, -1)
    if ACTIVATION is None:
        block = blocks + 3 * tl.program_id(1)
        first_n = tl.load(block) // ALIGNMENT * ALIGNMENT  # This changes nothing, but allows wide loads.
        end_n = tl.load(block + 1) // ALIGNMENT * ALIGNMENT
        part = tl.load(block + 2)
    else:  # The gate is the first part, and the up projection the last.
        first_n = tl.program_id(1) * BLOCK_N
        end_n = N
        part = 0
    offs_n = first_n + tl.arange(0, BLOCK_N)
    b_rows = lora_b + tl.minimum(offs_n, end_n - 1).to(tl.int64) * ALL_RANKS
    if PDL and SPLIT_K > 1:  # noqa: SIM102
        if tl.max(slots) >= 0:
            prefetch_rows(b_rows, min(ALL_RANKS, 256))
            if ACTIVATION is not None:
                prefetch_rows(b_rows + N * ALL_RANKS, min(ALL_RANKS, 256))
    pdl_wait(PDL)

    shrunk_rows, split_stride = shrunk + (offs_m * PARTS + part) * RANK, M * (PARTS * RANK)
    delta = scale * _delta(shrunk_rows, b_rows, slots, split_stride, RANK, ALL_RANKS, SPLIT_K, BLOCK_R)
    out_ptrs = out + offs_m.to(tl.int64)[:, None] * N + offs_n[None, :]
    if ACTIVATION is None:
        mask = (slots >= 0)[:, None] & (offs_n < end_n)[None, :]
        tl.store(out_ptrs, tl.load(out_ptrs, mask, 0.0).to(tl.float32) + delta, mask)
    else:
        shrunk_rows, b_rows = shrunk_rows + (PARTS - 1) * RANK, b_rows + N * ALL_RANKS
        up = scale * _delta(shrunk_rows, b_rows, slots, split_stride, RANK, ALL_RANKS, SPLIT_K, BLOCK_R)
        mask = (offs_m < M)[:, None] & (offs_n < N)[None, :]
        gate_ptrs = gate_up + offs_m.to(tl.int64)[:, None] * (2 * N) + offs_n[None, :]
        gate = tl.load(gate_ptrs, mask, 0.0).to(tl.float32) + delta
        up += tl.load(gate_ptrs + N, mask, 0.0).to(tl.float32)
        tl.store(out_ptrs, act_and_mul(gate, up, ACTIVATION), mask)
