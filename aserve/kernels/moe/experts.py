"""Fused MoE: the experts' gated MLPs, and their weighted sum.

`gate_up` is [experts, 2 * intermediate_size, hidden_size] and `down` [experts, hidden_size, intermediate_size].
For an activation without a gate, `gate_up` has only the up projection's rows.
`topk_ids`, `topk_weights` and pairs are as in permute.py.

A single token streams its experts through two GEMVs, unless they have biases. Otherwise the pairs are sorted by
expert on the device and take two grouped GEMMs. Nothing is read back to the host and nothing is atomic, so a step can
be captured and always gives the same bits.
"""

import functools

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul, is_gated
from aserve.kernels.gemm.linear import store_result, weight_rows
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
)
from aserve.kernels.moe.permute import expert_load, find_expert_tile, max_expert_tiles, moe_sum, sort_by_expert
from aserve.kernels.moe.reference import mix_experts

# In this module's tilings, `block_n` counts weight rows: a gate row and its up row are two.
GATE_UP_GEMV_TILING = Tiling(1, 2, 1024, num_warps=4)
DOWN_GEMV_TILING = Tiling(1, 4, 2048, num_warps=8)


@custom_op("out")
def reference_fused_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    num_shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    def project(y: Tensor, expert: int, index: int) -> Tensor:
        return F.linear(y, (gate_up, down)[index][expert])

    mix_experts(out, x, topk_ids, topk_weights, project, (gate_up_bias, down_bias), activation, accumulate, scale)


@custom_op("out")
def triton_fused_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    num_shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    """`out = scale * sum(topk_weights * experts(x))`, added to `out` if it is to `accumulate`."""
    num_tokens, num_slots = topk_ids.shape
    num_experts, hidden_size, intermediate_size = down.shape
    intermediate = x.new_empty((num_tokens * num_slots, intermediate_size))
    if num_tokens == 1 and gate_up_bias is None:
        gate_up_gemv(intermediate, x, topk_ids, topk_weights, gate_up, num_shared, activation, GATE_UP_GEMV_TILING)
        down_gemv(out, intermediate, topk_ids, down, accumulate, scale, DOWN_GEMV_TILING)
        return
    load = expert_load(topk_ids, num_experts, num_shared)
    tiling, down_tiling = _grouped_tilings(load, x.element_size(), chip(x.device))
    expert_pairs, expert_counts = sort_by_expert(topk_ids, num_experts)
    expert_out = x.new_empty((num_tokens * num_slots, hidden_size))
    grouped_gemm(intermediate, x, gate_up, expert_pairs, expert_counts, tiling, activation, gate_up_bias)
    grouped_gemm(expert_out, intermediate, down, expert_pairs, expert_counts, down_tiling, bias=down_bias)
    moe_sum(out, expert_out, topk_weights, accumulate, scale)


@functools.cache
def _grouped_tilings(load: int, element_size: int, device: Chip) -> tuple[Tiling, Tiling]:
    """For gate_up and for down, at an `expert_load`."""
    if element_size == 2 and device.capability == 90 and load <= 16:
        down_tiling = Tiling(16 if load <= 8 else 32, 64, 128, num_warps=4, num_stages=4)
        return Tiling(16, 64, 256, num_warps=4, num_stages=3), down_tiling
    return (_grouped_tiling(load, element_size, device),) * 2


def _grouped_tiling(load: int, element_size: int, device: Chip) -> Tiling:
    if element_size > 2:
        return Tiling(16, 64, 32, num_warps=4, num_stages=2)
    if load <= 8:
        return Tiling(16, 64, 128, num_warps=4, num_stages=4)
    if load <= 64 and device.shared_bytes >= 200 << 10:
        return Tiling(64, 128, 128, num_warps=4, num_stages=4)
    if load <= 64 or device.shared_bytes < 160 << 10:
        return Tiling(64, 128, 64, num_warps=4, num_stages=4)
    if device.shared_bytes < 200 << 10:
        return Tiling(128, 128, 64, num_warps=8, num_stages=3)
    return Tiling(128, 256, 64, num_warps=8, num_stages=4)


def gate_up_gemv(
    intermediate: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    num_shared: int,
    activation: str,
    tiling: Tiling,
) -> None:
    """Fills `intermediate` [slots, intermediate_size] with one token's activations, already times `topk_weights`."""
    num_slots, intermediate_size = intermediate.shape
    num_experts, num_weight_rows, hidden_size = gate_up.shape
    _gate_up_gemv[(cdiv(num_weight_rows, tiling.block_n), num_slots)](
        intermediate=intermediate,
        x=x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        gate_up=gate_up,
        NUM_ROUTED=num_experts - num_shared,
        NUM_SHARED=num_shared,
        N=intermediate_size,
        K=hidden_size,
        ACTIVATION=activation,
        BLOCK_N=tiling.block_n // 2 if is_gated(activation) else tiling.block_n,
        BLOCK_K=min(tiling.block_k, next_power_of_2(hidden_size)),
        num_warps=tiling.num_warps,
        **pdl_options(x.device),
    )


def down_gemv(
    out: Tensor, intermediate: Tensor, topk_ids: Tensor, down: Tensor, accumulate: bool, scale: float, tiling: Tiling
) -> None:
    """Fills `out` [1, hidden_size] with the sum of one token's down projections."""
    num_slots, intermediate_size = intermediate.shape
    hidden_size = out.shape[1]
    _down_gemv[(cdiv(hidden_size, tiling.block_n),)](
        out=out,
        intermediate=intermediate,
        topk_ids=topk_ids,
        down=down,
        scale=scale,
        NUM_SLOTS=num_slots,
        N=hidden_size,
        K=intermediate_size,
        ACCUMULATE=accumulate,
        BLOCK_N=tiling.block_n,
        BLOCK_K=min(tiling.block_k, next_power_of_2(num_slots * intermediate_size)),
        num_warps=tiling.num_warps,
        **pdl_options(out.device),
    )


def grouped_gemm(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    expert_pairs: Tensor,
    expert_counts: Tensor,
    tiling: Tiling,
    activation: str | None = None,
    bias: Tensor | None = None,
) -> None:
    """`out` has a row for each pair. `x` has one for each pair too, or else one for each token."""
    num_pairs, N = out.shape
    num_experts, num_weight_rows, K = weight.shape
    _grouped_gemm[(max_expert_tiles(num_pairs, num_experts, tiling) * cdiv(num_weight_rows, tiling.block_n),)](
        out=out,
        x=x,
        weight=weight,
        bias=bias,
        expert_pairs=expert_pairs,
        expert_counts=expert_counts,
        num_tokens=expert_pairs.shape[1],
        PAIRS_PER_X_ROW=num_pairs // x.shape[0],
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        N=N,
        K=K,
        ACTIVATION=activation,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n // 2 if is_gated(activation) else tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **pdl_options(x.device),
    )


@launchable
@triton.jit
def _gate_up_gemv(
    intermediate: tl.tensor,
    x: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    gate_up: tl.tensor,
    NUM_ROUTED: tl.constexpr,
    NUM_SHARED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    ROWS_PER_OUTPUT: tl.constexpr = 1 if ACTIVATION == "relu2" else 2
    slot = tl.program_id(1)
    expert = NUM_ROUTED + slot  # Shared experts are known in advance, so their weights load while the router works.
    if slot >= NUM_SHARED:
        pdl_wait(PDL)
        expert = tl.maximum(tl.load(topk_ids + slot), 0)  # Padding has NO_EXPERT, and may use any weights.
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    w_rows = weight_rows(tl.program_id(0) * BLOCK_N, N, BLOCK_N, GATED=ROWS_PER_OUTPUT == 2)
    w_row_ptrs = gate_up + expert.to(tl.int64) * (ROWS_PER_OUTPUT * N * K) + w_rows[:, None] * K
    w_tile = tl.load(w_row_ptrs + offs_k, offs_k < K, 0.0, eviction_policy="evict_first")
    pdl_wait(PDL)

    topk_weight = tl.load(topk_weights + slot)
    acc = tl.zeros(w_tile.shape, tl.float32)
    for start_k in tl.static_range(0, K, BLOCK_K):
        mask_k = offs_k < K - start_k
        if start_k > 0:
            w_tile = tl.load(w_row_ptrs + start_k + offs_k, mask_k, 0.0, eviction_policy="evict_first")
        acc += w_tile.to(tl.float32) * tl.load(x + start_k + offs_k, mask_k, 0.0).to(tl.float32)
    if ROWS_PER_OUTPUT == 2:
        gate, up = tl.split(tl.reshape(tl.sum(acc, 1), (BLOCK_N, 2)))
    else:
        gate = tl.sum(acc, 1)
        up = gate
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(intermediate + slot * N + offs_n, act_and_mul(gate, up, ACTIVATION) * topk_weight, offs_n < N)


@launchable
@triton.jit
def _down_gemv(
    out: tl.tensor,
    intermediate: tl.tensor,
    topk_ids: tl.tensor,
    down: tl.tensor,
    scale: float,
    NUM_SLOTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One GEMV over NUM_SLOTS * K: the token's experts are read as if their matrices lay side by side."""
    pdl_launch_dependents(PDL)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_row_ptrs = down + tl.minimum(offs_n, N - 1)[:, None] * K
    pdl_wait(PDL)

    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start_k in tl.static_range(0, NUM_SLOTS * K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        # A block may span several slots. `shift` moves each column from its slot to its expert's matrix.
        shift = tl.zeros((1, BLOCK_K), tl.int64)
        for slot in tl.static_range(NUM_SLOTS):
            if slot * K < start_k + BLOCK_K and start_k < (slot + 1) * K:
                expert = tl.maximum(tl.load(topk_ids + slot), 0).to(tl.int64)
                shift = tl.where(offs_k < slot * K, shift, (expert * N - slot) * K)
        mask_k = offs_k < NUM_SLOTS * K
        offs_w = shift + offs_k
        if K % 16 == 0:  # Not every version of Triton can tell that the shifted loads may still be vectorized.
            offs_w = tl.max_contiguous(tl.multiple_of(offs_w, (1, 16)), (1, 16))
        w_tile = tl.load(w_row_ptrs + offs_w, mask_k, 0.0, eviction_policy="evict_first")
        acc += w_tile.to(tl.float32) * tl.load(intermediate + offs_k, mask_k, 0.0).to(tl.float32)
    store_result(out + offs_n, tl.sum(acc, 1) * scale, offs_n < N, ACCUMULATE)


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_gemm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    expert_pairs: tl.tensor,
    expert_counts: tl.tensor,
    num_tokens: int,
    PAIRS_PER_X_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    ROWS_PER_OUTPUT: tl.constexpr = 1 if ACTIVATION is None or ACTIVATION == "relu2" else 2
    n_blocks = (N + BLOCK_N - 1) // BLOCK_N
    # Adjacent programs work for the same expert, so they share data in L2.
    pid_m, pid_n = tl.program_id(0) // n_blocks, tl.program_id(0) % n_blocks
    pdl_wait(PDL)
    expert, offs_m = find_expert_tile(expert_counts, pid_m, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert >= NUM_EXPERTS:
        return
    mask_m = offs_m < tl.load(expert_counts + expert)
    pair = tl.load(expert_pairs + expert * num_tokens + offs_m, mask_m, 0)

    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = weight_rows(pid_n * BLOCK_N, N, BLOCK_N, GATED=ROWS_PER_OUTPUT == 2)
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x + (pair // PAIRS_PER_X_ROW).to(tl.int64)[:, None] * K + offs_k[None, :]
    weight += expert.to(tl.int64) * (ROWS_PER_OUTPUT * N * K)
    w_ptrs = weight + w_rows[None, :] * K + offs_k[:, None]
    acc = tl.zeros((BLOCK_M, ROWS_PER_OUTPUT * BLOCK_N), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        mask_k = (offs_k < K - start_k) | (K % BLOCK_K == 0)
        x_tile = tl.load(x_ptrs + start_k, mask_m[:, None] & mask_k[None, :], 0.0)
        w_tile = tl.load(w_ptrs + start_k, mask_k[:, None], 0.0)
        acc = tl.dot(x_tile, w_tile, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + expert * (ROWS_PER_OUTPUT * N) + w_rows).to(tl.float32)[None, :]
    if ROWS_PER_OUTPUT == 2:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N, 2)))
        acc = act_and_mul(gate, up, ACTIVATION)
    elif ACTIVATION is not None:
        acc = act_and_mul(acc, acc, ACTIVATION)
    out_ptrs = out + pair.to(tl.int64)[:, None] * N + offs_n[None, :]
    tl.store(out_ptrs, acc, mask_m[:, None] & (offs_n < N)[None, :])
