"""The short causal convolution before a recurrent layer, and the ring that holds its history."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import (
    cdiv,
    launchable,
    pdl_launch_dependents,
    pdl_wait,
)
from aserve.kernels.recurrent.chunks import (
    BLOCK,
    CHUNK_PROGRAMS,
    chunk_arguments,
    count_chunks,
    stop_for,
)
from aserve.kernels.recurrent.state import (
    LIVE,
    PagedState,
    StateShape,
    StepIndices,
    initial_slot,
    state_pointers,
)

_RING_BLOCK = 512


def save_conv_state(x: Tensor, paged: PagedState, step: StepIndices, shape: StateShape, max_chunks: int) -> None:
    """Rows of `x` begin with the convolution's inputs. Call it once nothing needs the chunks' old history."""
    _save_conv_state[(cdiv(shape.conv_channels, _RING_BLOCK), min(max_chunks, CHUNK_PROGRAMS))](
        x=x,
        X_STRIDE=x.stride(0),
        CONV_SIZE=shape.conv_size,
        RING_START=shape.ring_start,
        RING_SIZE=shape.ring_size,
        RING_CHANNELS=shape.ring_channels,
        BLOCK_D=_RING_BLOCK,
        num_stages=1,
        **chunk_arguments(paged, step, shape),
    )


@triton.jit
def _ring_pointers(ring: tl.tuple, channels: tl.tensor, mask: tl.tensor, position: tl.tensor) -> tl.tensor:
    storage, pages, PAGE_SIZE, PAGE_STRIDE, RING_START, RING_SIZE, RING_CHANNELS = ring
    index = RING_START + position % RING_SIZE * RING_CHANNELS + channels
    return state_pointers(storage, pages, index, mask, PAGE_SIZE, PAGE_STRIDE)


@triton.jit
def raw_input(
    x_ptrs: tl.tensor, ring: tl.tuple, channels: tl.tensor, mask: tl.tensor, position: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """The raw input at `position`: from the step if that is `start` or later, else from the ring, or zeros before 0."""
    in_ring = mask & (position >= 0) & (position < start)
    recalled = tl.load(_ring_pointers(ring, channels, in_ring, position), in_ring, 0.0)
    return recalled + tl.load(x_ptrs, mask & (position >= start), 0.0).to(tl.float32)


@triton.jit
def convolve_token(
    x: tl.tensor,
    conv: tl.tuple,
    ring: tl.tuple,
    channels: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    CONV_SIZE: tl.constexpr,
    bias: tl.tensor = None,
) -> tl.tensor:
    """The causal convolution and its SiLU. `x` is where the row of `position` is, or would be, in the step."""
    weight, CONV_CHANNELS, X_STRIDE = conv
    acc = tl.zeros(channels.shape, tl.float32)
    for back in tl.static_range(CONV_SIZE):
        raw = raw_input(x - back * X_STRIDE + channels, ring, channels, mask, position - back, start)
        acc += raw * tl.load(weight + (CONV_SIZE - 1 - back) * CONV_CHANNELS + channels, mask, 0.0)
    if bias is not None:
        acc += tl.load(bias + channels, mask, 0.0)
    return acc * tl.sigmoid(acc)


@triton.jit
def remember(x_ptrs: tl.tensor, ring: tl.tuple, channels: tl.tensor, mask: tl.tensor, position: tl.tensor) -> None:
    tl.store(_ring_pointers(ring, channels, mask, position), tl.load(x_ptrs, mask).to(tl.float32), mask)


@triton.jit
def convolve_block(
    inputs: tl.tuple,
    ring: tl.tuple,
    tables: tl.tuple,
    channels: tl.tensor,
    mask_d: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    CONV_SIZE: tl.constexpr,
) -> tl.tensor:
    """[BLOCK, channels], before any bias and the SiLU, for a block as `find_block` gives it."""
    x, X_STRIDE, weight, CONV_CHANNELS = inputs
    storage, PAGE_SIZE, PAGE_STRIDE, RING_START, RING_SIZE, RING_CHANNELS = ring
    rows, page_table, slot_positions, table_stride, slot_stride = tables
    last_tap = weight + (CONV_SIZE - 1) * CONV_CHANNELS + channels
    acc = tl.zeros((BLOCK, channels.shape[0]), tl.float32)
    for back in tl.static_range(CONV_SIZE):
        mask = (is_token & (token - back >= first))[:, None] & mask_d[None, :]
        raw = tl.load(x + (token - back)[:, None] * X_STRIDE + channels[None, :], mask, 0.0)
        acc += raw.to(tl.float32) * tl.load(last_tap - back * CONV_CHANNELS, mask_d, 0.0)[None, :]
    if (start > 0) & (tl.min(token) < first + CONV_SIZE - 1):  # Its first tokens reach back before the chunk.
        row = tl.load(rows + first)
        pages = page_table + row * table_stride + initial_slot(slot_positions + row * table_stride, start) * slot_stride
        for age in tl.static_range(1, CONV_SIZE):
            index = (start - age) % RING_SIZE * RING_CHANNELS + channels
            exists = mask_d & (start >= age)
            ring_ptrs = state_pointers(storage, pages, RING_START + index, exists, PAGE_SIZE, PAGE_STRIDE)
            recalled = tl.load(ring_ptrs, exists, 0.0)
            for back in tl.static_range(age, CONV_SIZE):
                term = recalled * tl.load(last_tap - back * CONV_CHANNELS, mask_d, 0.0)
                acc += tl.where((token - back == first - age)[:, None], term[None, :], 0.0)
    return acc


@launchable
@triton.jit(do_not_specialize=["page_table", "slot_positions", "table_stride", "slot_stride"])
def _save_conv_state(
    x: tl.tensor,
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
    """A chunk shorter than the convolution's history carries the rest over from the state that it started from."""
    pdl_launch_dependents(PDL)
    channels = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    pdl_wait(PDL)
    for chunk in range(tl.program_id(1), count_chunks(chunk_bounds, NUM_CHUNKS), tl.num_programs(1)):
        first = tl.load(chunk_bounds + chunk)
        start, offset = tl.load(positions + first), tl.load(rows + first) * table_stride
        end = start + tl.load(chunk_bounds + chunk + 1) - first
        source = page_table + offset + initial_slot(slot_positions + offset, start) * slot_stride
        for slot in range(LIVE + 1):
            stop = stop_for(slot, slot_positions + offset, end)
            if (start < stop) & (stop <= end):
                for age in tl.static_range(1, CONV_SIZE):
                    position = stop - age
                    mask = (channels < CONV_CHANNELS) & (position >= 0)
                    index = RING_START + position % RING_SIZE * RING_CHANNELS + channels
                    source_ptrs = state_pointers(storage, source, index, mask, PAGE_SIZE, PAGE_STRIDE)
                    raw = tl.load(source_ptrs, mask & (position < start), 0.0)
                    x_ptrs = x + (first + position - start).to(tl.int64) * X_STRIDE + channels
                    raw += tl.load(x_ptrs, mask & (position >= start), 0.0).to(tl.float32)
                    target = page_table + offset + slot * slot_stride
                    tl.store(state_pointers(storage, target, index, mask, PAGE_SIZE, PAGE_STRIDE), raw, mask)
                tl.debug_barrier()  # The next slot may be the source.
