"""An MLP's gate and up projections for many rows on Hopper, with the activation in the epilogue.

cuBLAS would write both projections to memory, for a second kernel to read back.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from aserve.kernels.activation import act_and_mul
from aserve.kernels.gemm.hopper_pipeline import (
    BLOCK_K,
    BLOCK_M,
    HALF_N,
    WARPGROUP_M,
    allocate,
    descriptor,
    load_weights,
    multiply_tile,
)
from aserve.kernels.launch import cdiv, chip, launchable, pdl_launch_dependents, pdl_options, pdl_wait

_GROUP_M = 32


def hopper_gated_linear(out: Tensor, x: Tensor, weight: Tensor, activation: str) -> None:
    _hopper_gated_gemm[(chip(x.device).num_sms,)](
        out=descriptor(out, WARPGROUP_M, HALF_N),
        x=descriptor(x, BLOCK_M, BLOCK_K),
        weight=descriptor(weight, HALF_N, BLOCK_K),
        m_blocks=cdiv(len(x), BLOCK_M.value),
        N=out.shape[1],
        K_BLOCKS=cdiv(x.shape[1], BLOCK_K.value),
        ACTIVATION=activation,
        GROUP_M=_GROUP_M,
        num_warps=4,
        **pdl_options(x.device),
    )


@launchable
@gluon.jit(do_not_specialize=["m_blocks"])
def _hopper_gated_gemm(
    out: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    m_blocks: int,
    N: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GROUP_M: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    ring, out_tiles = allocate(x.dtype, 1)
    pdl_wait(PDL)
    gl.warp_specialize(
        [
            (_consume, (out, out_tiles.index(0), ring, m_blocks, N, K_BLOCKS, GROUP_M, ACTIVATION, 0)),
            (_consume, (out, out_tiles.index(1), ring, m_blocks, N, K_BLOCKS, GROUP_M, ACTIVATION, 1)),
            (_produce, (x, weight, ring, m_blocks, N, K_BLOCKS, GROUP_M)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _tile_origin(tile: gl.tensor, m_blocks: gl.tensor, N: gl.constexpr, GROUP_M: gl.constexpr) -> gl.tuple:
    """Tiles go down GROUP_M blocks of rows before they go across, so that those rows stay in L2."""
    group_tiles = GROUP_M * gl.cdiv(N, HALF_N)
    first_m = tile // group_tiles * GROUP_M
    group_m = gl.minimum(m_blocks - first_m, GROUP_M)
    return (first_m + tile % group_tiles % group_m) * BLOCK_M, tile % group_tiles // group_m * HALF_N


@gluon.jit
def _produce(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    ring: gl.tuple,
    m_blocks: gl.tensor,
    N: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    GROUP_M: gl.constexpr,
) -> None:
    step = 0
    for tile in range(gl.program_id(0), m_blocks * gl.cdiv(N, HALF_N), gl.num_programs(0)):
        start_m, start_n = _tile_origin(tile, m_blocks, N, GROUP_M)
        for start_k in range(0, K_BLOCKS * BLOCK_K, BLOCK_K):
            x_tile, is_full = load_weights(ring, step, weight, (start_n, N + start_n), start_k, x.block_type.nbytes)
            tma.async_copy_global_to_shared(x, [start_m, start_k], is_full, x_tile)
            step += 1


@gluon.jit
def _consume(
    out: tma.tensor_descriptor,
    out_tile: gl.shared_memory_descriptor,
    ring: gl.tuple,
    m_blocks: gl.tensor,
    N: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    GROUP_M: gl.constexpr,
    ACTIVATION: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    step = 0
    for tile in range(gl.program_id(0), m_blocks * gl.cdiv(N, HALF_N), gl.num_programs(0)):
        gate, up = multiply_tile(ring, step, K_BLOCKS, CONSUMER)
        step += K_BLOCKS
        y = act_and_mul(gate, up, ACTIVATION).to(out.dtype)
        tma.store_wait(0)  # For the tile before.
        out_tile.store(y)
        hopper.fence_async_shared()
        start_m, start_n = _tile_origin(tile, m_blocks, N, GROUP_M)
        tma.async_copy_shared_to_global(out, [start_m + CONSUMER * WARPGROUP_M, start_n], out_tile)
    tma.store_wait(0)
