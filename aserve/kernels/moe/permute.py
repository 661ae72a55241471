"""What the grouped GEMMs of every weight format share: sorting pairs by expert, and summing their results by token.

`topk_ids` and `topk_weights` are [tokens, slots], as `route` returns them. A pair is one slot of one token, numbered
`token * slots + slot`.
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.gemm.linear import store_result
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import (
    cdiv,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)

_SORT_BLOCK = 2048
_SUM_BLOCK = 1024


def expert_load(topk_ids: Tensor, num_experts: int, num_shared: int) -> int:
    """The smallest power of two above the number of tokens that the average routed expert gets."""
    num_tokens, num_slots = topk_ids.shape
    return next_power_of_2(num_tokens * (num_slots - num_shared) // (num_experts - num_shared) + 1)


def sort_by_expert(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns each expert's pairs [experts, tokens], and how many of those entries are filled [experts]."""
    num_tokens, num_slots = topk_ids.shape
    expert_pairs = topk_ids.new_empty((num_experts, num_tokens))
    expert_counts = topk_ids.new_empty(num_experts)
    _sort_by_expert[(num_experts,)](
        expert_pairs=expert_pairs,
        expert_counts=expert_counts,
        topk_ids=topk_ids,
        num_tokens=num_tokens,
        NUM_SLOTS=num_slots,
        BLOCK=_SORT_BLOCK,
        **pdl_options(topk_ids.device),
    )
    return expert_pairs, expert_counts


def max_expert_tiles(num_pairs: int, num_experts: int, tiling: Tiling) -> int:
    """Bounds a grouped GEMM's tiles along M without knowing the counts: each expert may leave one partly filled."""
    return min(num_pairs // tiling.block_m + num_experts, num_pairs)


def moe_sum(out: Tensor, expert_out: Tensor, topk_weights: Tensor, accumulate: bool, scale: float) -> None:
    """Sums `expert_out` [pairs, hidden_size] over each token's slots, weighted."""
    num_tokens, num_slots = topk_weights.shape
    hidden_size = out.shape[1]
    _moe_sum[(num_tokens, cdiv(hidden_size, _SUM_BLOCK))](
        out=out,
        expert_out=expert_out,
        topk_weights=topk_weights,
        scale=scale,
        NUM_SLOTS=num_slots,
        HIDDEN_SIZE=hidden_size,
        ACCUMULATE=accumulate,
        BLOCK=_SUM_BLOCK,
        **pdl_options(out.device),
    )


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _sort_by_expert(
    expert_pairs: tl.tensor,
    expert_counts: tl.tensor,
    topk_ids: tl.tensor,
    num_tokens: int,
    NUM_SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each expert's program scans all of `topk_ids`, so that no atomics are needed."""
    pdl_launch_dependents(PDL)
    expert = tl.program_id(0)
    pdl_wait(PDL)
    count = tl.zeros((), tl.int32)
    for start in range(0, num_tokens * NUM_SLOTS, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_mine = tl.load(topk_ids + pair, pair < num_tokens * NUM_SLOTS, -1) == expert
        tl.store(expert_pairs + expert * num_tokens + count + tl.cumsum(is_mine.to(tl.int32)) - 1, pair, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    tl.store(expert_counts + expert, count)


@triton.jit
def find_expert_tile(
    expert_counts: tl.tensor,
    pid_m: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """The expert that owns tile `pid_m`, and the tile's BLOCK_M offsets into that expert's pairs.

    The grid is only an upper bound: a surplus tile gets an expert of NUM_EXPERTS or more.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    tiles_per_expert = tl.cdiv(tl.load(expert_counts + experts, experts < NUM_EXPERTS, 0), BLOCK_M)
    is_earlier = tl.cumsum(tiles_per_expert) <= pid_m
    expert = tl.sum(is_earlier.to(tl.int32))
    tile = pid_m - tl.sum(tl.where(is_earlier, tiles_per_expert, 0))
    return expert, tile * BLOCK_M + tl.arange(0, BLOCK_M)


@launchable
@triton.jit
def _moe_sum(
    out: tl.tensor,
    expert_out: tl.tensor,
    topk_weights: tl.tensor,
    scale: float,
    NUM_SLOTS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token = tl.program_id(0).to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < HIDDEN_SIZE
    pdl_wait(PDL)
    acc = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(NUM_SLOTS):
        pair = token * NUM_SLOTS + slot
        topk_weight = tl.load(topk_weights + pair)
        acc += topk_weight * tl.load(expert_out + pair * HIDDEN_SIZE + offs, mask, 0.0).to(tl.float32)
    store_result(out + token * HIDDEN_SIZE + offs, acc * scale, mask, ACCUMULATE)
