"""How a kernel finds a step's chunks, their blocks of tokens, and the positions at which it must save a state."""

from typing import Any

import triton
import triton.language as tl

from aserve.kernels.launch import cdiv, next_power_of_2, pdl_options
from aserve.kernels.recurrent.state import LIVE, PagedState, StateShape, StepIndices

BLOCK = tl.constexpr(64)
CHUNK_PROGRAMS = 4  # Each loops over further chunks.


def count_block_programs(tokens: int, max_chunks: int) -> int:
    """A chunk may add a block at each end. Most steps have few chunks, so programs loop over such further blocks."""
    return cdiv(tokens, BLOCK.value) + min(max_chunks, CHUNK_PROGRAMS)


def chunk_arguments(paged: PagedState, step: StepIndices, shape: StateShape) -> dict[str, Any]:
    """Those that every kernel takes which reads or saves the states of chunks."""
    return {
        "storage": paged.storage,
        "page_table": paged.page_table,
        "slot_positions": paged.slot_positions,
        "rows": step.rows,
        "positions": step.positions,
        "chunk_bounds": step.chunk_bounds,
        "table_stride": paged.page_table.stride(0),
        "slot_stride": paged.page_table.stride(1),
        "PAGE_SIZE": paged.storage.shape[1],
        "PAGE_STRIDE": paged.storage.stride(0),
        "NUM_CHUNKS": len(step.chunk_bounds) - 1,
        "CONV_CHANNELS": shape.conv_channels,
        **pdl_options(paged.storage.device),
    }


def dot_size(size: int) -> int:
    return max(next_power_of_2(size), 16)


@triton.jit
def blocks_by_chunk(positions: tl.tensor, chunk_bounds: tl.tensor, NUM_CHUNKS: tl.constexpr) -> tl.tensor:
    chunk = tl.arange(0, triton.next_power_of_2(NUM_CHUNKS))
    first = tl.load(chunk_bounds + chunk, chunk < NUM_CHUNKS, 0)
    length = tl.load(chunk_bounds + chunk + 1, chunk < NUM_CHUNKS, 0) - first
    return tl.cdiv(tl.load(positions + first, length > 0, 0) % BLOCK + length, BLOCK)


@triton.jit
def find_block(block: tl.tensor, counts: tl.tensor, positions: tl.tensor, chunk_bounds: tl.tensor) -> tl.tuple:
    """Its chunk's first token and position, and for each of its BLOCK lanes the token and whether it is one."""
    is_earlier = tl.cumsum(counts) <= block
    chunk = tl.sum(is_earlier.to(tl.int32))
    first, end = tl.load(chunk_bounds + chunk), tl.load(chunk_bounds + chunk + 1)
    start = tl.load(positions + first)
    token = first - start % BLOCK + (block - tl.sum(tl.where(is_earlier, counts, 0))) * BLOCK + tl.arange(0, BLOCK)
    return first, start, token.to(tl.int64), (token >= first) & (token < end)


@triton.jit
def count_chunks(chunk_bounds: tl.tensor, NUM_CHUNKS: tl.constexpr) -> tl.tensor:
    chunk, end = tl.arange(0, triton.next_power_of_2(NUM_CHUNKS)), tl.load(chunk_bounds + NUM_CHUNKS)
    return tl.sum((tl.load(chunk_bounds + chunk, chunk < NUM_CHUNKS, end) < end).to(tl.int32))


@triton.jit
def stop_for(slot: tl.tensor, slot_positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The position whose state belongs in `slot`, for a chunk that ends at `end`."""
    return tl.where(slot == LIVE, end, tl.load(slot_positions + slot))


@triton.jit
def stop_before(slot: tl.tensor, slot_positions: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Where a chunk from `start` stopped last on its way to `stop`, the position for `slot`."""
    done = start
    for earlier in tl.static_range(LIVE):
        position = tl.load(slot_positions + earlier)
        done = tl.where((earlier < slot) & (position <= stop), tl.maximum(done, position), done)
    return done
