"""Mamba-2 for prompt chunks, in blocks of tokens.

With the state S before a block, G the running sum of dt * A in it, and L[i, j] = exp(G[i] - G[j]) for j <= i:

    Y = exp(G) C S^T + (C B^T * L) (dt X) + D X
    S = exp(G_last) S + (exp(G_last - G) dt X)^T B
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import (
    cdiv,
    chip,
    launchable,
    pdl_launch_dependents,
    pdl_wait,
)
from aserve.kernels.mamba.state import MambaShape, MambaWeights, time_step
from aserve.kernels.recurrent.chunks import (
    BLOCK,
    CHUNK_PROGRAMS,
    blocks_by_chunk,
    chunk_arguments,
    count_block_programs,
    count_chunks,
    dot_size,
    find_block,
    stop_before,
    stop_for,
)
from aserve.kernels.recurrent.conv import convolve_block, save_conv_state
from aserve.kernels.recurrent.state import (
    LIVE,
    PagedState,
    StepIndices,
    initial_slot,
    state_pointers,
)

_BLOCK_P = 32  # A state's rows are independent, so several programs share a head.
_CONV_BLOCK = 128


def mamba_chunks(
    out: Tensor,
    zxbcdt: Tensor,
    weights: MambaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: MambaShape,
    max_chunks: int,
) -> None:
    """Fills the chunks' rows of `out`, and saves their states."""
    inputs, common = zxbcdt[:, shape.inner_size :], chunk_arguments(paged, step, shape)
    xbc = zxbcdt.new_empty((len(zxbcdt), shape.conv_channels))
    _mamba_conv[(cdiv(shape.conv_channels, _CONV_BLOCK), count_block_programs(len(zxbcdt), max_chunks))](
        xbc=xbc,
        x=inputs,
        conv=weights.conv,
        conv_bias=weights.conv_bias,
        X_STRIDE=inputs.stride(0),
        CONV_SIZE=shape.conv_size,
        RING_START=shape.ring_start,
        RING_SIZE=shape.ring_size,
        RING_CHANNELS=shape.ring_channels,
        BLOCK_D=_CONV_BLOCK,
        num_warps=8,
        num_stages=1,
        **common,
    )
    save_conv_state(inputs, paged, step, shape, max_chunks)
    block_p, is_narrow = min(dot_size(shape.head_dim), _BLOCK_P), out.element_size() == 2
    _mamba_scan[(cdiv(shape.head_dim, block_p), shape.num_heads, min(max_chunks, CHUNK_PROGRAMS))](
        out=out,
        zxbcdt=zxbcdt,
        xbc=xbc,
        A_log=weights.A_log,
        dt_bias=weights.dt_bias,
        D=weights.D,
        dt_limits=weights.dt_limits,
        X_STRIDE=zxbcdt.stride(0),
        NUM_HEADS=shape.num_heads,
        NUM_GROUPS=shape.num_groups,
        HEAD_DIM=shape.head_dim,
        STATE_DIM=shape.state_dim,
        BLOCK_P=block_p,
        BLOCK_N=dot_size(shape.state_dim),
        num_warps=4 if is_narrow else 8,
        num_stages=2 if is_narrow and chip(out.device).shared_bytes >= 160 << 10 and shape.state_dim <= 128 else 1,
        **common,
    )


@launchable
@triton.jit(do_not_specialize=["page_table", "slot_positions", "table_stride", "slot_stride"])
def _mamba_conv(
    xbc: tl.tensor,
    x: tl.tensor,
    conv: tl.tensor,
    conv_bias: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    slot_positions: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    table_stride: int,
    slot_stride: int,
    X_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    CONV_CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    RING_START: tl.constexpr,
    RING_SIZE: tl.constexpr,
    RING_CHANNELS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    channels = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    mask = channels < CONV_CHANNELS
    bias = tl.load(conv_bias + channels, mask, 0.0)
    counts = blocks_by_chunk(positions, chunk_bounds, NUM_CHUNKS)
    pdl_wait(PDL)
    for block in range(tl.program_id(1), tl.sum(counts), tl.num_programs(1)):
        first, start, token, is_token = find_block(block, counts, positions, chunk_bounds)
        inputs = (x, X_STRIDE, conv, CONV_CHANNELS)
        ring = (storage, PAGE_SIZE, PAGE_STRIDE, RING_START, RING_SIZE, RING_CHANNELS)
        tables = (rows, page_table, slot_positions, table_stride, slot_stride)
        acc = convolve_block(inputs, ring, tables, channels, mask, first, start, token, is_token, CONV_SIZE)
        acc += bias[None, :]
        out_ptrs = xbc + token[:, None] * CONV_CHANNELS + channels[None, :]
        tl.store(out_ptrs, acc * tl.sigmoid(acc), is_token[:, None] & mask[None, :])


@launchable
@triton.jit(do_not_specialize=["page_table", "slot_positions", "table_stride", "slot_stride"])
def _mamba_scan(
    out: tl.tensor,
    zxbcdt: tl.tensor,
    xbc: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    dt_limits: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    slot_positions: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    table_stride: int,
    slot_stride: int,
    X_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    CONV_CHANNELS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program carries BLOCK_P rows of one head's state through a chunk, and stops wherever a slot wants it.

    It holds them transposed, [BLOCK_N, BLOCK_P], so that every product has at least BLOCK rows for the tensor cores.
    """
    pdl_launch_dependents(PDL)
    INNER_SIZE: tl.constexpr = NUM_HEADS * HEAD_DIM
    head, lane, offs_n = tl.program_id(1), tl.arange(0, BLOCK), tl.arange(0, BLOCK_N)
    offs_p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    mask_p, mask_n = (offs_p < HEAD_DIM) | (HEAD_DIM % BLOCK_P == 0), offs_n < STATE_DIM
    x_channels, state_mask = head * HEAD_DIM + offs_p, mask_n[:, None] & mask_p[None, :]
    b_channels = INNER_SIZE + head // (NUM_HEADS // NUM_GROUPS) * STATE_DIM + offs_n
    A, skip, bias = -tl.exp(tl.load(A_log + head)), tl.load(D + head), tl.load(dt_bias + head)
    pdl_wait(PDL)
    for chunk in range(tl.program_id(2), count_chunks(chunk_bounds, NUM_CHUNKS), tl.num_programs(2)):
        first = tl.load(chunk_bounds + chunk)
        start, offset = tl.load(positions + first), tl.load(rows + first) * table_stride
        end = start + tl.load(chunk_bounds + chunk + 1) - first
        source = page_table + offset + initial_slot(slot_positions + offset, start) * slot_stride
        source_ptrs = state_pointers(storage, source, x_channels * STATE_DIM, mask_p, PAGE_SIZE, PAGE_STRIDE)
        state = tl.load(source_ptrs[None, :] + offs_n[:, None], state_mask & (start > 0), 0.0)
        for slot in range(LIVE + 1):
            stop = stop_for(slot, slot_positions + offset, end)
            if (start < stop) & (stop <= end):
                for block_start in range(stop_before(slot, slot_positions + offset, start, stop), stop, BLOCK):
                    token, is_token = (first + block_start - start + lane).to(tl.int64), block_start + lane < stop
                    raw_dt = tl.load(zxbcdt + token * X_STRIDE + INNER_SIZE + CONV_CHANNELS + head, is_token, 0.0)
                    dt = tl.where(is_token, time_step(raw_dt.to(tl.float32), bias, dt_limits), 0.0)
                    G, G_last = tl.cumsum(A * dt), tl.sum(A * dt)

                    xbc_ptrs = xbc + token[:, None] * CONV_CHANNELS
                    mask_x, mask_b = is_token[:, None] & mask_p[None, :], is_token[:, None] & mask_n[None, :]
                    x = tl.load(xbc_ptrs + x_channels[None, :], mask_x, 0.0)
                    B = tl.load(xbc_ptrs + b_channels[None, :], mask_b, 0.0)
                    C = tl.load(xbc_ptrs + NUM_GROUPS * STATE_DIM + b_channels[None, :], mask_b, 0.0)
                    z = tl.load(zxbcdt + token[:, None] * X_STRIDE + x_channels[None, :], mask_x, 0.0).to(tl.float32)

                    decay = tl.exp(tl.where(lane[None, :] <= lane[:, None], G[:, None] - G[None, :], float("-inf")))
                    scores = tl.dot(C, tl.trans(B), input_precision="ieee") * decay * dt[None, :]
                    y = tl.exp(G)[:, None] * tl.dot(C, state.to(x.dtype), input_precision="ieee")
                    y = tl.dot(scores.to(x.dtype), x, y, input_precision="ieee") + skip * x.to(tl.float32)
                    tl.store(out + token[:, None] * INNER_SIZE + x_channels[None, :], y * z * tl.sigmoid(z), mask_x)
                    decayed = (x * (dt * tl.exp(G_last - G))[:, None]).to(x.dtype)
                    state = tl.dot(tl.trans(B), decayed, state * tl.exp(G_last), input_precision="ieee")
                target = page_table + offset + slot * slot_stride
                target_ptrs = state_pointers(storage, target, x_channels * STATE_DIM, mask_p, PAGE_SIZE, PAGE_STRIDE)
                tl.store(target_ptrs[None, :] + offs_n[:, None], state, state_mask)
