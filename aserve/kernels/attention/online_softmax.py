"""The inner step of both attention kernels: a tile of queries meets one block of paged keys and values.

Keys and values are [pages, heads, page size, width] with any page and head strides. A key is read in two parts whose
padded widths are powers of two, so that any width works. In a latent cache the value is the key's first part.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import next_power_of_2

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a row which has met only masked keys stays free of NaN.


class HeadShape(NamedTuple):
    """The kernels' compile-time description of a head."""

    main: int
    main_block: int
    tail: int
    tail_block: int
    value: int
    value_block: int
    latent: bool


def head_shape(head_dim: int, v_head_dim: int, latent: bool) -> HeadShape:
    main = v_head_dim if latent else min(max(1 << (head_dim.bit_length() - 1), 16), head_dim)
    tail = head_dim - main
    main_block, tail_block, value_block = (max(next_power_of_2(width), 16) for width in (main, tail, v_head_dim))
    return HeadShape(main, main_block, tail, tail_block, v_head_dim, value_block, latent)


def block_bytes(shape: HeadShape, element_size: int) -> int:
    """Shared memory for one token's key and value."""
    tail = shape.tail_block if shape.tail else 0
    return (shape.main_block + tail + (0 if shape.latent else shape.value_block)) * element_size


def cache_strides(keys: Tensor, values: Tensor) -> tuple[int, ...]:
    return (*keys.stride()[:3], *values.stride()[:3])


@triton.jit
def load_part(starts: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + column, wanted[:, None] & ((column < WIDTH) | (WIDTH == BLOCK)), 0.0)


@triton.jit
def find_pages(pages: tl.tensor, key_position: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Loops call this a block ahead: a lookup inside the block would take up half of Triton's pipeline stages."""
    return tl.load(pages + key_position // PAGE_SIZE, key_position < end, 0)


@triton.jit
def locate(cache: tl.tuple, page: tl.tensor, key_position: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """Where each position's key and value start."""
    keys, key_page_stride, key_stride, values, value_page_stride, value_stride = cache
    page, slot = page.to(tl.int64), key_position % PAGE_SIZE
    return keys + page * key_page_stride + slot * key_stride, values + page * value_page_stride + slot * value_stride


@triton.jit
def attend_block(
    state: tl.tuple,
    query: tl.tuple,
    cache: tl.tuple,
    page: tl.tensor,
    key_position: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    scale: float,
    SOFTCAP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
) -> tl.tuple:
    """Advances the online softmax `state`: weighted values, each row's best score in base 2, and its total weight.

    Keys that are not `present` are never read. `visible` is None where every query sees every key.
    """
    mixed, best, total = state
    query_main, query_tail = query
    key_starts, value_starts = locate(cache, page, key_position, PAGE_SIZE)
    key_main = load_part(key_starts, present, MAIN, query_main.shape[1]).to(query_main.dtype)
    scores = tl.dot(query_main, tl.trans(key_main), input_precision="ieee")
    if TAIL > 0:
        key_tail = load_part(key_starts + MAIN, present, TAIL, query_tail.shape[1]).to(query_tail.dtype)
        scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
    if SOFTCAP is not None:
        scores = 1.0 - 2.0 / (tl.exp2(scores * (2.0 * LOG2_E * scale / SOFTCAP)) + 1.0)  # tanh
        scale = SOFTCAP
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_best = tl.maximum(best, tl.max(scores, 1) * (scale * LOG2_E))
    weights = tl.exp2(scores * (scale * LOG2_E) - new_best[:, None])
    decay = tl.exp2(best - new_best)
    value = key_main if LATENT else load_part(value_starts, present, VALUE, mixed.shape[1]).to(key_main.dtype)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
    return mixed, new_best, total * decay + tl.sum(weights, 1)


@triton.jit
def empty_state(ROWS: tl.constexpr, VALUE_BLOCK: tl.constexpr) -> tl.tuple:
    return (
        tl.zeros((ROWS, VALUE_BLOCK), tl.float32),
        tl.full((ROWS,), NO_SCORE, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
