"""An MLP's gate, up and activation for a large M in one persistent TMA kernel, on Hopper.

It multiplies about as fast as cuBLAS, and spares the round trip of the [M, 2 * N] product through memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.activation import act_and_mul
from aserve.kernels.launch import chip, launchable, pdl_launch_dependents, pdl_options, pdl_wait

BLOCK_M, BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)  # BLOCK_N counts outputs.
GROUP_M = tl.constexpr(16)
_MIN_M = 1024


def is_hopper_gated_supported(out: Tensor, x: Tensor, weight: Tensor) -> bool:
    """TMA needs every row to begin at a multiple of 16 bytes."""
    return (
        len(x) >= _MIN_M
        and chip(x.device).capability == 90
        and all(
            matrix.element_size() == 2 and matrix.stride(0) % 8 == 0 and matrix.data_ptr() % 16 == 0
            for matrix in (out, x, weight)
        )
    )


def hopper_gated_linear(out: Tensor, x: Tensor, weight: Tensor, activation: str) -> None:
    """`out` [M, N] from `x` [M, K] and `weight` [2 * N, K]."""
    (M, K), N, num_sms = x.shape, out.shape[1], chip(x.device).num_sms
    _hopper_gated_gemm[(num_sms,)](
        out=TensorDescriptor.from_tensor(out, [BLOCK_M.value, BLOCK_N.value]),
        x=TensorDescriptor.from_tensor(x, [BLOCK_M.value, BLOCK_K.value]),
        weight=TensorDescriptor.from_tensor(weight.view(2, N, K), [2, BLOCK_N.value, BLOCK_K.value]),
        M=M,
        N=N,
        K=K,
        ACTIVATION=activation,
        NUM_SMS=num_sms,
        num_warps=8,
        num_stages=4,
        **pdl_options(x.device),
    )


@triton.jit
def _tile_origin(tile: tl.tensor, m_blocks: tl.tensor, N_BLOCKS: tl.constexpr) -> tl.tuple:
    """Tiles go down GROUP_M blocks of rows before they go across, so that those rows stay in L2."""
    first_m = tile // (GROUP_M * N_BLOCKS) * GROUP_M
    in_group, group_m = tile - first_m * N_BLOCKS, tl.minimum(m_blocks - first_m, GROUP_M)
    return (first_m + in_group % group_m) * BLOCK_M, in_group // group_m * BLOCK_N


@launchable
@triton.jit(do_not_specialize=["M"])
def _hopper_gated_gemm(
    out: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_SMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """TMA fills loads past an edge with zeros and drops such stores, so nothing is masked."""
    pdl_launch_dependents(PDL)
    N_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    m_blocks = tl.cdiv(M, BLOCK_M)
    pdl_wait(PDL)
    stored_tile = tl.program_id(0) - NUM_SMS  # A counter of its own lets the next tile's loads overlap the epilogue.
    for tile in tl.range(tl.program_id(0), m_blocks * N_BLOCKS, NUM_SMS, flatten=True):
        start_m, start_n = _tile_origin(tile, m_blocks, N_BLOCKS)
        acc = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for block in range((K + BLOCK_K - 1) // BLOCK_K):
            w_tile = weight.load([0, start_n, block * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(x.load([start_m, block * BLOCK_K]), w_tile.T, acc)
        stored_tile += NUM_SMS
        start_m, start_n = _tile_origin(stored_tile, m_blocks, N_BLOCKS)
        gate, up = tl.split(acc.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1))
        out.store([start_m, start_n], act_and_mul(gate, up, ACTIVATION).to(out.dtype))
