"""Mamba-2 for decodes, in one kernel: the convolution, the state's update, and the gate."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import (
    cdiv,
    chip,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch_rows,
)
from aserve.kernels.mamba.state import MambaShape, MambaWeights, time_step
from aserve.kernels.recurrent.conv import convolve_token, raw_input, remember
from aserve.kernels.recurrent.state import (
    LIVE,
    PagedState,
    StepIndices,
    state_pointers,
)

_BLOCK_P = 32  # A state's rows are independent, so several programs share a head.
_PROGRAMS_PER_SM = 32  # Beyond this, each program loops over several tokens.


def mamba_decode(
    out: Tensor,
    zxbcdt: Tensor,
    weights: MambaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: MambaShape,
    commits: bool,
) -> None:
    block_p = min(next_power_of_2(shape.head_dim), _BLOCK_P)
    parts = cdiv(shape.head_dim, block_p)
    token_programs = min(len(out), cdiv(_PROGRAMS_PER_SM * chip(out.device).num_sms, parts * shape.num_heads))
    _mamba_decode[(parts, shape.num_heads, token_programs)](
        out=out,
        zxbcdt=zxbcdt,
        **weights._asdict(),
        storage=paged.storage,
        live_pages=paged.page_table[:, LIVE.value],
        **step._asdict(),
        table_stride=paged.page_table.stride(0),
        X_STRIDE=zxbcdt.stride(0),
        PAGE_SIZE=paged.storage.shape[1],
        PAGE_STRIDE=paged.storage.stride(0),
        NUM_HEADS=shape.num_heads,
        NUM_GROUPS=shape.num_groups,
        HEAD_DIM=shape.head_dim,
        STATE_DIM=shape.state_dim,
        CONV_SIZE=shape.conv_size,
        RING_SIZE=shape.ring_size,
        COMMITS=commits,
        BLOCK_P=block_p,
        BLOCK_N=next_power_of_2(shape.state_dim),
        num_warps=4,
        num_stages=1,
        **pdl_options(out.device),
    )


@launchable
@triton.jit(do_not_specialize=["live_pages", "table_stride"])
def _mamba_decode(
    out: tl.tensor,
    zxbcdt: tl.tensor,
    conv: tl.tensor,
    conv_bias: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    dt_limits: tl.tensor,
    storage: tl.tensor,
    live_pages: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    state_lengths: tl.tensor,
    table_stride: int,
    X_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
    COMMITS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program holds BLOCK_P rows of one head's state. A request's first token does the work of its drafts."""
    pdl_launch_dependents(PDL)
    INNER_SIZE: tl.constexpr = NUM_HEADS * HEAD_DIM
    CONV_CHANNELS: tl.constexpr = INNER_SIZE + 2 * NUM_GROUPS * STATE_DIM
    RING_START: tl.constexpr = INNER_SIZE * STATE_DIM
    RING_CHANNELS: tl.constexpr = CONV_CHANNELS + NUM_HEADS
    head, offs_p, offs_n = tl.program_id(1), tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    mask_p, mask_n = (offs_p < HEAD_DIM) | (HEAD_DIM % BLOCK_P == 0), offs_n < STATE_DIM
    x_channels, dt_channel = head * HEAD_DIM + offs_p, CONV_CHANNELS + head
    # B and C are convolved as one tile, which halves the chain of dependent loads.
    bc_groups = head // (NUM_HEADS // NUM_GROUPS) + tl.arange(0, 2) * NUM_GROUPS
    bc_channels = INNER_SIZE + bc_groups[None, :] * STATE_DIM + offs_n[:, None]
    mask_bc, state_mask = tl.broadcast_to(mask_n[:, None], bc_channels.shape), mask_p[:, None] & mask_n[None, :]
    A, skip, bias = -tl.exp(tl.load(A_log + head)), tl.load(D + head), tl.load(dt_bias + head)

    num_decodes = tl.load(chunk_bounds)
    for first in tl.range(tl.program_id(2), num_decodes, tl.num_programs(2), disable_licm=True):
        row = tl.load(rows + first)
        if (row != 0) & (row != tl.load(rows + first - 1, first > 0, 0)):
            pages, start = live_pages + row * table_stride, tl.load(positions + first)
            row_ptrs = state_pointers(storage, pages, x_channels * STATE_DIM, mask_p, PAGE_SIZE, PAGE_STRIDE)
            if PDL:
                prefetch_rows(row_ptrs, STATE_DIM)
            covered, count = start, 1
            if state_lengths is not None:
                covered, count = tl.load(state_lengths + first), _count_tokens(rows, first, num_decodes, RING_SIZE)

            pdl_wait(PDL)
            state = tl.load(row_ptrs[:, None] + offs_n[None, :], state_mask, 0.0)
            ring = (storage, pages, PAGE_SIZE, PAGE_STRIDE, RING_START, RING_SIZE, RING_CHANNELS)
            for step in tl.range(1 if state_lengths is None else start + count - covered, disable_licm=True):
                position = covered + step
                token = first + position - start
                inputs, taps = zxbcdt + token * X_STRIDE + INNER_SIZE, (conv, CONV_CHANNELS, X_STRIDE)
                x = convolve_token(inputs, taps, ring, x_channels, mask_p, position, start, CONV_SIZE, conv_bias)
                bc = convolve_token(inputs, taps, ring, bc_channels, mask_bc, position, start, CONV_SIZE, conv_bias)
                B, C = tl.split(bc)
                raw_dt = raw_input(inputs + dt_channel, ring, dt_channel, head >= 0, position, start)
                dt = time_step(raw_dt, bias, dt_limits)

                state = state * tl.exp(A * dt) + (x * dt)[:, None] * B[None, :]
                if COMMITS and position == start:
                    tl.store(row_ptrs[:, None] + offs_n[None, :], state, state_mask)
                if position >= start:
                    y = tl.sum(state * C[None, :], 1) + skip * x
                    z = tl.load(zxbcdt + token * X_STRIDE + x_channels, mask_p, 0.0).to(tl.float32)
                    tl.store(out + token * INNER_SIZE + x_channels, y * z * tl.sigmoid(z), mask_p)
                    remember(inputs + x_channels, ring, x_channels, mask_p, position)
                    if tl.program_id(0) == 0:
                        remember(inputs + dt_channel, ring, dt_channel, head >= 0, position)
                        if head % (NUM_HEADS // NUM_GROUPS) == 0:
                            remember(inputs + bc_channels, ring, bc_channels, mask_bc, position)
    pdl_wait(PDL)  # Even a program with no work waits, or the next kernel could overtake the one before this.


@triton.jit
def _count_tokens(rows: tl.tensor, first: tl.tensor, num_decodes: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """A request's token at `first`, and its drafts."""
    token = first + tl.arange(0, triton.next_power_of_2(MOST))
    return tl.sum((tl.load(rows + token, token < num_decodes, 0) == tl.load(rows + first)).to(tl.int32))
