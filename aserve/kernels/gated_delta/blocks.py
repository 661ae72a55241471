"""The part of the chunked delta rule that needs no state, so that all blocks of tokens run side by side.

Blocks are aligned to positions, not to a chunk's start, so that a state can be saved at any multiple of BLOCK. With G
the running sum of the log decays in a block, and D[i, j] = exp(G[i] - G[j]) for j <= i, each block and head gets

    solve  = (I + strictly_lower(beta K K^T * D))^-1 diag(beta)
    scores = Q K^T * D
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.gated_delta.state import L2_EPS, GatedDeltaShape, GatedDeltaWeights, log_decay
from aserve.kernels.launch import launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.recurrent.chunks import (
    BLOCK,
    blocks_by_chunk,
    count_block_programs,
    dot_size,
    find_block,
)
from aserve.kernels.recurrent.conv import convolve_block
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)

_BLOCK_BITS = tl.constexpr(6)


class Blocks(NamedTuple):
    qkv: Tensor  # [tokens, conv_channels], after the convolution, with q and k normalized.
    log_decays: Tensor  # G, [tokens, num_v_heads]
    solve: Tensor  # [tokens, num_v_heads, BLOCK]
    scores: Tensor  # [tokens, num_v_heads, BLOCK]


def prepare_blocks(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: GatedDeltaShape,
    max_chunks: int,
) -> Blocks:
    tokens, heads = len(qkvz), shape.num_v_heads
    blocks = Blocks(
        qkv=qkvz.new_empty((tokens, shape.conv_channels)),
        log_decays=qkvz.new_empty((tokens, heads), dtype=torch.float32),
        solve=qkvz.new_empty((tokens, heads, BLOCK.value)),
        scores=qkvz.new_empty((tokens, heads, BLOCK.value)),
    )
    block_programs = count_block_programs(tokens, max_chunks)
    common = {
        "qkv": blocks.qkv,
        "positions": step.positions,
        "chunk_bounds": step.chunk_bounds,
        "NUM_CHUNKS": len(step.chunk_bounds) - 1,
        "NUM_K_HEADS": shape.num_k_heads,
        "NUM_V_HEADS": heads,
        "K_DIM": shape.head_k_dim,
        "V_DIM": shape.head_v_dim,
        **pdl_options(qkvz.device),
    }
    _causal_conv[(2 * shape.num_k_heads + heads, block_programs)](
        qkvz=qkvz,
        conv_weight=weights.conv,
        storage=paged.storage,
        page_table=paged.page_table,
        slot_positions=paged.slot_positions,
        rows=step.rows,
        table_stride=paged.page_table.stride(0),
        slot_stride=paged.page_table.stride(1),
        QKVZ_STRIDE=qkvz.stride(0),
        PAGE_SIZE=paged.storage.shape[1],
        PAGE_STRIDE=paged.storage.stride(0),
        CONV_SIZE=shape.conv_size,
        RING_SIZE=shape.ring_size,
        BLOCK_D=next_power_of_2(max(shape.head_k_dim, shape.head_v_dim)),
        num_warps=8,
        num_stages=1,
        **common,
    )
    _solve_blocks[(heads, block_programs)](
        log_decays=blocks.log_decays,
        solve=blocks.solve,
        scores=blocks.scores,
        ba=ba,
        A_log=weights.A_log,
        dt_bias=weights.dt_bias,
        BA_STRIDE=ba.stride(0),
        BLOCK_K=dot_size(shape.head_k_dim),
        num_stages=1,
        **common,
    )
    return blocks


@launchable
@triton.jit(do_not_specialize=["page_table", "slot_positions", "table_stride", "slot_stride"])
def _causal_conv(
    qkv: tl.tensor,
    qkvz: tl.tensor,
    conv_weight: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    slot_positions: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    table_stride: int,
    slot_stride: int,
    QKVZ_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program serves one head of q, k or v, which `head` counts in that order."""
    pdl_launch_dependents(PDL)
    CONV_CHANNELS: tl.constexpr = 2 * NUM_K_HEADS * K_DIM + NUM_V_HEADS * V_DIM
    RING_START: tl.constexpr = NUM_V_HEADS * K_DIM * V_DIM
    RING_CHANNELS: tl.constexpr = CONV_CHANNELS + 2 * NUM_V_HEADS
    head, offs_d = tl.program_id(0), tl.arange(0, BLOCK_D)
    is_value = head >= 2 * NUM_K_HEADS
    channels = head * K_DIM + tl.maximum(head - 2 * NUM_K_HEADS, 0) * (V_DIM - K_DIM) + offs_d
    mask_d = (offs_d < tl.where(is_value, V_DIM, K_DIM)) | (K_DIM == BLOCK_D and V_DIM == BLOCK_D)
    counts = blocks_by_chunk(positions, chunk_bounds, NUM_CHUNKS)
    pdl_wait(PDL)
    for block in range(tl.program_id(1), tl.sum(counts), tl.num_programs(1)):
        first, start, token, is_token = find_block(block, counts, positions, chunk_bounds)
        inputs = (qkvz, QKVZ_STRIDE, conv_weight, CONV_CHANNELS)
        ring = (storage, PAGE_SIZE, PAGE_STRIDE, RING_START, RING_SIZE, RING_CHANNELS)
        tables = (rows, page_table, slot_positions, table_stride, slot_stride)
        acc = convolve_block(inputs, ring, tables, channels, mask_d, first, start, token, is_token, CONV_SIZE)
        acc *= tl.sigmoid(acc)
        if not is_value:
            acc *= tl.rsqrt(tl.sum(acc * acc, 1, keep_dims=True) + L2_EPS) * tl.where(
                head < NUM_K_HEADS, K_DIM**-0.5, 1.0
            )
        tl.store(qkv + token[:, None] * CONV_CHANNELS + channels[None, :], acc, is_token[:, None] & mask_d[None, :])


@launchable
@triton.jit
def _solve_blocks(
    log_decays: tl.tensor,
    solve: tl.tensor,
    scores: tl.tensor,
    qkv: tl.tensor,
    ba: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    BA_STRIDE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    CONV_CHANNELS: tl.constexpr = 2 * NUM_K_HEADS * K_DIM + NUM_V_HEADS * V_DIM
    # The inverse's entries are near 1 at most, so float16 holds them with three more bits than bfloat16.
    DOT_TYPE: tl.constexpr = tl.float32 if qkv.dtype.element_ty == tl.float32 else tl.float16
    head, offs_k = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    counts = blocks_by_chunk(positions, chunk_bounds, NUM_CHUNKS)
    pdl_wait(PDL)
    for block in range(tl.program_id(1), tl.sum(counts), tl.num_programs(1)):
        _first, _start, token, is_token = find_block(block, counts, positions, chunk_bounds)
        beta = tl.sigmoid(tl.load(ba + token * BA_STRIDE + head, is_token, 0.0).to(tl.float32))
        a = tl.load(ba + token * BA_STRIDE + NUM_V_HEADS + head, is_token, 0.0).to(tl.float32)
        G = tl.cumsum(tl.where(is_token, log_decay(a, tl.load(A_log + head), tl.load(dt_bias + head)), 0.0))
        tl.store(log_decays + token * NUM_V_HEADS + head, G, is_token)
        decay = tl.exp(tl.where(j <= i, G[:, None] - G[None, :], float("-inf")))

        q_ptrs = qkv + token[:, None] * CONV_CHANNELS + head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM + offs_k
        mask = is_token[:, None] & (offs_k < K_DIM)
        q, k = tl.load(q_ptrs, mask, 0.0), tl.load(q_ptrs + NUM_K_HEADS * K_DIM, mask, 0.0)
        offs_out = (token[:, None] * NUM_V_HEADS + head) * BLOCK + j
        tl.store(scores + offs_out, tl.dot(q, tl.trans(k), input_precision="ieee") * decay, is_token[:, None])

        # Each round doubles the diagonal blocks that are inverted: [[A, 0], [C, B]]^-1 has -B^-1 C A^-1 in C's place.
        lower = tl.where(j < i, tl.dot(k, tl.trans(k), input_precision="ieee") * decay * beta[:, None], 0.0)
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
        for bit in range(1, _BLOCK_BITS):
            corners, inverted = tl.where((i ^ j) >> bit == 1, lower, 0.0).to(DOT_TYPE), inverse.to(DOT_TYPE)
            product = tl.dot(corners, inverted, input_precision="ieee").to(DOT_TYPE)
            inverse -= tl.dot(inverted, product, input_precision="ieee")
        tl.store(solve + offs_out, inverse * beta[None, :], is_token[:, None])
