"""Gated DeltaNet for decodes, in one kernel: the convolution, the delta rule, and the gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul
from aserve.kernels.gated_delta.state import L2_EPS, GatedDeltaShape, GatedDeltaWeights, log_decay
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
from aserve.kernels.recurrent.conv import convolve_token, raw_input, remember
from aserve.kernels.recurrent.state import (
    LIVE,
    PagedState,
    StepIndices,
    state_pointers,
)

_PROGRAMS_PER_SM = 32  # Beyond this, each program loops over several tokens.


def gated_delta_decode(
    out: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: GatedDeltaShape,
    eps: float,
    gate_activation: str,
    commits: bool,
) -> None:
    token_programs = min(len(out), cdiv(_PROGRAMS_PER_SM * chip(out.device).num_sms, shape.num_v_heads))
    _gated_delta_decode[(shape.num_v_heads, token_programs)](
        out=out,
        qkvz=qkvz,
        ba=ba,
        conv_weight=weights.conv,
        A_log=weights.A_log,
        dt_bias=weights.dt_bias,
        norm_weight=weights.norm,
        storage=paged.storage,
        live_pages=paged.page_table[:, LIVE.value],
        rows=step.rows,
        positions=step.positions,
        chunk_bounds=step.chunk_bounds,
        state_lengths=step.state_lengths,
        eps=eps,
        table_stride=paged.page_table.stride(0),
        QKVZ_STRIDE=qkvz.stride(0),
        BA_STRIDE=ba.stride(0),
        PAGE_SIZE=paged.storage.shape[1],
        PAGE_STRIDE=paged.storage.stride(0),
        NUM_K_HEADS=shape.num_k_heads,
        NUM_V_HEADS=shape.num_v_heads,
        K_DIM=shape.head_k_dim,
        V_DIM=shape.head_v_dim,
        CONV_SIZE=shape.conv_size,
        RING_SIZE=shape.ring_size,
        GATE_ACTIVATION=gate_activation,
        COMMITS=commits,
        BLOCK_K=next_power_of_2(shape.head_k_dim),
        BLOCK_V=next_power_of_2(shape.head_v_dim),
        num_warps=4,  # Two programs then fit an SM, and one loads its state while the other computes.
        num_stages=1,
        **pdl_options(out.device),
    )


@launchable
@triton.jit(do_not_specialize=["live_pages", "table_stride"])
def _gated_delta_decode(
    out: tl.tensor,
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv_weight: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    storage: tl.tensor,
    live_pages: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    state_lengths: tl.tensor,
    eps: float,
    table_stride: int,
    QKVZ_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
    GATE_ACTIVATION: tl.constexpr,
    COMMITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program holds one head's whole state [K_DIM, V_DIM]. A request's first token does the work of its drafts."""
    pdl_launch_dependents(PDL)
    CONV_CHANNELS: tl.constexpr = 2 * NUM_K_HEADS * K_DIM + NUM_V_HEADS * V_DIM
    RING_START: tl.constexpr = NUM_V_HEADS * K_DIM * V_DIM
    RING_CHANNELS: tl.constexpr = CONV_CHANNELS + 2 * NUM_V_HEADS
    head = tl.program_id(0)
    offs_k, offs_v = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    mask_k, mask_v = offs_k < K_DIM, offs_v < V_DIM
    # q and k go together: Triton would repeat the loads of a vector shorter than the block in every lane that uses it.
    qk_heads = head // (NUM_V_HEADS // NUM_K_HEADS) + tl.arange(0, 2) * NUM_K_HEADS
    qk_channels = qk_heads[None, :] * K_DIM + offs_k[:, None]
    mask_qk = tl.broadcast_to(mask_k[:, None], qk_channels.shape)
    v_channels = 2 * NUM_K_HEADS * K_DIM + head * V_DIM + offs_v
    ba_channels = head + tl.arange(0, 2) * NUM_V_HEADS

    num_decodes = tl.load(chunk_bounds)
    for first in tl.range(tl.program_id(1), num_decodes, tl.num_programs(1), disable_licm=True):
        row = tl.load(rows + first)
        if (row != 0) & (row != tl.load(rows + first - 1, first > 0, 0)):
            start = tl.load(positions + first)
            pages = live_pages + row * table_stride
            state_rows, state_mask = (head * K_DIM + offs_k) * V_DIM, mask_k[:, None] & mask_v[None, :]
            if PDL:  # The state goes only as far as L2 for now, since the convolution needs the registers.
                prefetch_rows(state_pointers(storage, pages, state_rows, mask_k, PAGE_SIZE, PAGE_STRIDE), V_DIM)
            state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
            covered, count = start, 1
            if state_lengths is not None:
                covered = tl.load(state_lengths + first)
                token = first + tl.arange(0, triton.next_power_of_2(RING_SIZE))
                count = tl.sum((tl.load(rows + token, token < num_decodes, 0) == row).to(tl.int32))

            pdl_wait(PDL)
            ring = (storage, pages, PAGE_SIZE, PAGE_STRIDE, RING_START, RING_SIZE, RING_CHANNELS)
            for step in tl.range(1 if state_lengths is None else start + count - covered, disable_licm=True):
                position = covered + step
                token_index = first + position - start
                x = qkvz + token_index * QKVZ_STRIDE
                conv = (conv_weight, CONV_CHANNELS, QKVZ_STRIDE)
                qk = convolve_token(x, conv, ring, qk_channels, mask_qk, position, start, CONV_SIZE)
                v = convolve_token(x, conv, ring, v_channels, mask_v, position, start, CONV_SIZE)
                ba_ptrs = ba + token_index * BA_STRIDE + ba_channels
                gates = raw_input(ba_ptrs, ring, CONV_CHANNELS + ba_channels, ba_channels >= 0, position, start)
                b, a = tl.split(gates)
                q, k = tl.split(qk * tl.rsqrt(tl.sum(qk * qk, 0, keep_dims=True) + L2_EPS))

                if step == 0:
                    source_ptrs = state_pointers(storage, pages, state_rows, mask_k, PAGE_SIZE, PAGE_STRIDE)
                    state = tl.load(source_ptrs[:, None] + offs_v[None, :], state_mask, 0.0)
                state *= tl.exp(log_decay(a, tl.load(A_log + head), tl.load(dt_bias + head)))
                u = tl.sigmoid(b) * (v - tl.sum(state * k[:, None], 0))
                state += k[:, None] * u[None, :]
                if COMMITS and position == start:  # The pointers are found again, since registers are scarce.
                    target_ptrs = state_pointers(storage, pages, state_rows, mask_k, PAGE_SIZE, PAGE_STRIDE)
                    tl.store(target_ptrs[:, None] + offs_v[None, :], state, state_mask)
                if position >= start:
                    y = tl.sum(state * q[:, None], 0) * K_DIM**-0.5
                    y *= tl.rsqrt(tl.sum(y * y) / V_DIM + eps) * tl.load(norm_weight + offs_v, mask_v, 0.0)
                    z = tl.load(x + NUM_V_HEADS * V_DIM + v_channels, mask_v, 0.0).to(tl.float32)
                    out_ptrs = out + (token_index * NUM_V_HEADS + head) * V_DIM + offs_v
                    tl.store(out_ptrs, act_and_mul(z, y, GATE_ACTIVATION), mask_v)
                    # Heads that share a key head all write the same q and k.
                    remember(x + qk_channels, ring, qk_channels, mask_qk, position)
                    remember(x + v_channels, ring, v_channels, mask_v, position)
                    remember(ba_ptrs, ring, CONV_CHANNELS + ba_channels, ba_channels >= 0, position)
    pdl_wait(PDL)  # Even a program with no work waits, or the next kernel could overtake the one before this.
