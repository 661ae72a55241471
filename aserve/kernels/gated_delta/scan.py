"""The sequential part of the chunked delta rule. With the state S before a block, and `blocks.py`'s names:

U = solve (V - exp(G) K S)
O = exp(G) Q S + scores U
S = exp(G_last) S + K^T (exp(G_last - G) U)
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul
from aserve.kernels.gated_delta.blocks import Blocks
from aserve.kernels.gated_delta.state import GatedDeltaShape
from aserve.kernels.launch import cdiv, chip, launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.recurrent.chunks import (
    BLOCK,
    CHUNK_PROGRAMS,
    chunk_arguments,
    count_chunks,
    dot_size,
    stop_before,
    stop_for,
)
from aserve.kernels.recurrent.conv import save_conv_state
from aserve.kernels.recurrent.state import (
    LIVE,
    PagedState,
    StepIndices,
    initial_slot,
    state_pointers,
)

_BLOCK_V = 32  # A state's columns are independent, so several programs share a head.
_NORM_ROWS = 32


def scan_chunks(
    out: Tensor,
    qkvz: Tensor,
    blocks: Blocks,
    paged: PagedState,
    step: StepIndices,
    shape: GatedDeltaShape,
    max_chunks: int,
) -> None:
    """Fills the chunks' rows of `out`, before the norm, and saves their states."""
    chunk_programs, block_v = min(max_chunks, CHUNK_PROGRAMS), min(dot_size(shape.head_v_dim), _BLOCK_V)
    save_conv_state(qkvz, paged, step, shape, max_chunks)
    roomy = out.element_size() == 2 and chip(out.device).shared_bytes >= 160 << 10
    _scan[(cdiv(shape.head_v_dim, block_v), shape.num_v_heads, chunk_programs)](
        out=out,
        qkv=blocks.qkv,
        log_decays=blocks.log_decays,
        solve=blocks.solve,
        scores=blocks.scores,
        NUM_K_HEADS=shape.num_k_heads,
        NUM_V_HEADS=shape.num_v_heads,
        K_DIM=shape.head_k_dim,
        V_DIM=shape.head_v_dim,
        BLOCK_K=dot_size(shape.head_k_dim),
        BLOCK_V=block_v,
        num_warps=4 if out.element_size() == 2 else 8,
        num_stages=2 if roomy else 1,
        **chunk_arguments(paged, step, shape),
    )


def gated_norm(out: Tensor, z: Tensor, weight: Tensor, chunk_bounds: Tensor, eps: float, gate_activation: str) -> None:
    """In place, for the chunks' tokens: each head's RMSNorm, times the activation of `z`."""
    heads = out.shape[1] // len(weight)
    _gated_norm[(cdiv(len(out) * heads, _NORM_ROWS),)](
        out=out,
        z=z,
        weight=weight,
        chunk_bounds=chunk_bounds,
        eps=eps,
        Z_STRIDE=z.stride(0),
        NUM_CHUNKS=len(chunk_bounds) - 1,
        NUM_HEADS=heads,
        V_DIM=len(weight),
        GATE_ACTIVATION=gate_activation,
        BLOCK_M=_NORM_ROWS,
        BLOCK_V=next_power_of_2(len(weight)),
        **pdl_options(out.device),
    )


@launchable
@triton.jit(do_not_specialize=["page_table", "slot_positions", "table_stride", "slot_stride"])
def _scan(
    out: tl.tensor,
    qkv: tl.tensor,
    log_decays: tl.tensor,
    solve: tl.tensor,
    scores: tl.tensor,
    storage: tl.tensor,
    page_table: tl.tensor,
    slot_positions: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chunk_bounds: tl.tensor,
    table_stride: int,
    slot_stride: int,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    CONV_CHANNELS: tl.constexpr,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program carries BLOCK_V columns of one head's state through a chunk, and stops wherever a slot wants it."""
    pdl_launch_dependents(PDL)
    head, lane, offs_k = tl.program_id(1), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    mask_k, mask_v = offs_k < K_DIM, offs_v < V_DIM
    state_rows, state_mask = (head * K_DIM + offs_k) * V_DIM, mask_k[:, None] & mask_v
    q_channels = head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM + offs_k[None, :]
    pdl_wait(PDL)
    for chunk in range(tl.program_id(2), count_chunks(chunk_bounds, NUM_CHUNKS), tl.num_programs(2)):
        first = tl.load(chunk_bounds + chunk)
        start, offset = tl.load(positions + first), tl.load(rows + first) * table_stride
        end = start + tl.load(chunk_bounds + chunk + 1) - first
        source = page_table + offset + initial_slot(slot_positions + offset, start) * slot_stride
        source_ptrs = state_pointers(storage, source, state_rows, mask_k, PAGE_SIZE, PAGE_STRIDE)
        state = tl.load(source_ptrs[:, None] + offs_v, state_mask & (start > 0), 0.0)
        for slot in range(LIVE + 1):
            stop = stop_for(slot, slot_positions + offset, end)
            if (start < stop) & (stop <= end):
                done = stop_before(slot, slot_positions + offset, start, stop)
                for block_start in range(done // BLOCK * BLOCK, tl.where(done < stop, stop, 0), BLOCK):
                    is_token = (block_start + lane >= start) & (block_start + lane < stop)
                    token = (first + block_start - start + lane).to(tl.int64)[:, None]
                    qkv_ptrs, mask = qkv + token * CONV_CHANNELS, is_token[:, None]
                    q = tl.load(qkv_ptrs + q_channels, mask & mask_k[None, :], 0.0)
                    k = tl.load(qkv_ptrs + NUM_K_HEADS * K_DIM + q_channels, mask & mask_k[None, :], 0.0)
                    v = tl.load(qkv_ptrs + 2 * NUM_K_HEADS * K_DIM + head * V_DIM + offs_v, mask & mask_v, 0.0)
                    offs_square = (token * NUM_V_HEADS + head) * BLOCK + lane[None, :]
                    G = tl.load(log_decays + token * NUM_V_HEADS + head, mask, 0.0)
                    last_token = first + tl.minimum(block_start + BLOCK, stop) - 1 - start
                    G_last = tl.load(log_decays + last_token * NUM_V_HEADS + head)

                    narrow_state = state.to(q.dtype)
                    errors = v - tl.exp(G) * tl.dot(k, narrow_state, input_precision="ieee")
                    u = tl.dot(tl.load(solve + offs_square, mask, 0.0), errors.to(q.dtype), input_precision="ieee")
                    y = tl.exp(G) * tl.dot(q, narrow_state, input_precision="ieee")
                    y = tl.dot(tl.load(scores + offs_square, mask, 0.0), u.to(q.dtype), y, input_precision="ieee")
                    tl.store(out + (token * NUM_V_HEADS + head) * V_DIM + offs_v, y, mask & mask_v)
                    decayed = (u * tl.exp(G_last - G)).to(q.dtype)
                    state = tl.dot(tl.trans(k), decayed, state * tl.exp(G_last), input_precision="ieee")
                target = page_table + offset + slot * slot_stride
                target_ptrs = state_pointers(storage, target, state_rows, mask_k, PAGE_SIZE, PAGE_STRIDE)
                tl.store(target_ptrs[:, None] + offs_v, state, state_mask)


@launchable
@triton.jit
def _gated_norm(
    out: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    chunk_bounds: tl.tensor,
    eps: float,
    Z_STRIDE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    GATE_ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    offs_m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    offs_v, token = tl.arange(0, BLOCK_V)[None, :], offs_m // NUM_HEADS
    mask = (token >= tl.load(chunk_bounds)) & (token < tl.load(chunk_bounds + NUM_CHUNKS)) & (offs_v < V_DIM)
    pdl_wait(PDL)
    y = tl.load(out + offs_m * V_DIM + offs_v, mask, 0.0).to(tl.float32)
    gate = tl.load(z + token * Z_STRIDE + offs_m % NUM_HEADS * V_DIM + offs_v, mask, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / V_DIM + eps) * tl.load(weight + offs_v, offs_v < V_DIM, 0.0)
    tl.store(out + offs_m * V_DIM + offs_v, act_and_mul(gate, y, GATE_ACTIVATION), mask)
