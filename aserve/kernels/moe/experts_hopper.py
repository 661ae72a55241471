"""The experts' grouped GEMM on Hopper, for steps that give each expert many tokens. Its arguments are as in experts.py.

An expert's K is short, so a program for each tile would spend much of its time filling and draining its pipeline.
"""

from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from aserve.kernels.activation import act_and_mul, is_gated
from aserve.kernels.gemm.hopper_pipeline import (
    BLOCK_K,
    BLOCK_M,
    HALF_N,
    WARPGROUP_M,
    allocate,
    descriptor,
    load_weights,
    multiply_tile,
    skip_tile,
)
from aserve.kernels.launch import chip, launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait


@dataclass(frozen=True)
class _Config:
    num_experts: int
    block_experts: int
    pairs_per_x_row: int
    n: int  # An expert's outputs.
    k: int  # Its inputs.
    block_n: int  # A tile's outputs.
    weight_rows: int  # 2 * n if gated.
    activation: str | None


def hopper_grouped_gemm(
    out: Tensor, x: Tensor, weight: Tensor, expert_pairs: Tensor, expert_counts: Tensor, activation: str | None = None
) -> None:
    num_experts, weight_rows, K = weight.shape
    config = _Config(
        num_experts=num_experts,
        block_experts=max(next_power_of_2(num_experts), 32),
        pairs_per_x_row=len(out) // len(x),
        n=out.shape[1],
        k=K,
        block_n=HALF_N.value * (1 if is_gated(activation) else 2),
        weight_rows=weight_rows,
        activation=activation,
    )
    _hopper_grouped_gemm[(chip(x.device).num_sms,)](
        out=out,
        x=x,
        weight=descriptor(weight.flatten(0, 1), HALF_N, BLOCK_K),
        expert_pairs=expert_pairs,
        expert_counts=expert_counts,
        num_tokens=expert_pairs.shape[1],
        CONFIG=config,
        num_warps=4,
        **pdl_options(x.device),
    )


@launchable
@gluon.jit(do_not_specialize=["num_tokens"])
def _hopper_grouped_gemm(
    out: gl.tensor,
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    expert_pairs: gl.tensor,
    expert_counts: gl.tensor,
    num_tokens: int,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    ring, out_tiles = allocate(weight.dtype, 1 + 128)  # The TMA's bytes, and each of the producer's threads.
    routed = (expert_pairs, expert_counts, num_tokens)
    pdl_wait(PDL)
    gl.warp_specialize(
        [
            (_consume, (out, out_tiles.index(0), ring, routed, CONFIG, 0)),
            (_consume, (out, out_tiles.index(1), ring, routed, CONFIG, 1)),
            (_produce, (x, weight, ring, routed, CONFIG)),
        ],
        [4, 4],
        [216, 72],
    )


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _count_tiles(routed: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """For each expert, the tiles up to and including its own, and then their total. Every warp holds all of them."""
    expert = gl.arange(0, CONFIG.block_experts, gl.BlockedLayout([CONFIG.block_experts // 32], [32], [4], [0]))
    counts = gl.load(routed[1] + expert, expert < CONFIG.num_experts, 0)
    ends = gl.associative_scan((counts + BLOCK_M - 1) // BLOCK_M, 0, _add) * gl.cdiv(CONFIG.n, CONFIG.block_n)
    return ends, gl.max(ends, 0)


@gluon.jit
def _find_tile(tile: gl.tensor, ends: gl.tensor, routed: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """Its expert, its first output, a pointer to its pairs, and how many pairs the expert has from there on."""
    expert_pairs, expert_counts, num_tokens = routed
    expert = gl.sum((ends <= tile).to(gl.int32), 0)
    tile -= gl.max(gl.where(ends <= tile, ends, 0), 0)
    n_blocks = gl.cdiv(CONFIG.n, CONFIG.block_n)
    start_m, start_n = tile // n_blocks * BLOCK_M, tile % n_blocks * CONFIG.block_n
    return expert, start_n, expert_pairs + expert * num_tokens + start_m, gl.load(expert_counts + expert) - start_m


@gluon.jit
def _produce(
    x: gl.tensor, weight: tma.tensor_descriptor, ring: gl.tuple, routed: gl.tuple, CONFIG: gl.constexpr
) -> None:
    """TMA cannot gather, so each thread copies its part of the tokens' rows."""
    K: gl.constexpr = CONFIG.k
    HALF_STRIDE: gl.constexpr = CONFIG.n if CONFIG.weight_rows > CONFIG.n else HALF_N
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    offs_m = gl.arange(0, BLOCK_M, gl.SliceLayout(1, layout))[:, None]
    offs_k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, layout))[None, :]
    ends, num_tiles = _count_tiles(routed, CONFIG)
    step = 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        expert, start_n, pairs, num_pairs = _find_tile(tile, ends, routed, CONFIG)
        x_rows = gl.load(pairs + offs_m, offs_m < num_pairs, 0) // CONFIG.pairs_per_x_row
        x_ptrs, first_row = x + x_rows.to(gl.int64) * K + offs_k, expert * CONFIG.weight_rows + start_n
        for start_k in range(0, K, BLOCK_K):
            x_tile, is_full = load_weights(ring, step, weight, (first_row, first_row + HALF_STRIDE), start_k, 0)
            mask = (offs_m < num_pairs) & ((offs_k < K - start_k) | (K % BLOCK_K == 0))
            async_copy.async_copy_global_to_shared(x_tile, x_ptrs + start_k, mask, cache_modifier=".cg")
            async_copy.mbarrier_arrive(is_full, increment_count=False)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _consume(
    out: gl.tensor,
    out_tile: gl.shared_memory_descriptor,
    ring: gl.tuple,
    routed: gl.tuple,
    CONFIG: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    N: gl.constexpr = CONFIG.n
    K_BLOCKS: gl.constexpr = (CONFIG.k + BLOCK_K - 1) // BLOCK_K
    ACTIVATION: gl.constexpr = CONFIG.activation
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    offs_m = CONSUMER * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, layout))[:, None]
    ends, num_tiles = _count_tiles(routed, CONFIG)
    step = 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        _, start_n, pairs, num_pairs = _find_tile(tile, ends, routed, CONFIG)
        if num_pairs > CONSUMER * WARPGROUP_M:
            pair = gl.load(pairs + offs_m, offs_m < num_pairs, 0)
            halves = multiply_tile(ring, step, K_BLOCKS, CONSUMER)
            for half in gl.static_range(CONFIG.block_n // HALF_N):
                y = halves[half]
                if ACTIVATION is not None:
                    y = act_and_mul(y, halves[1] if CONFIG.weight_rows > N else y, ACTIVATION)
                out_tile.store(y.to(out_tile.dtype))  # Through shared memory, so that each thread writes 16 bytes.
                offs_n = (
                    gl.multiple_of(start_n, HALF_N)
                    + half * HALF_N
                    + gl.arange(0, HALF_N, gl.SliceLayout(0, layout))[None, :]
                )
                gl.store(
                    out + pair.to(gl.int64) * N + offs_n, out_tile.load(layout), (offs_m < num_pairs) & (offs_n < N)
                )
        else:
            skip_tile(ring, step, K_BLOCKS)
        step += K_BLOCKS
