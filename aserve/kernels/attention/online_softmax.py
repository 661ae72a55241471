"""FlashAttention's inner step, shared by prefill and decode: a tile of queries attends to one block of paged KV.

Keys and values are [pages, kv_heads, page_size, head_dim], with any page and head strides. Triton's blocks must be
powers of two, so a key is read as a main part and a tail (96 = 64 + 32, 576 = 512 + 64), each padded on its own. In a
latent (MLA) cache, the value is the key's main part.

The softmax state is `(acc, m_i, l_i)`: the unnormalized output [BLOCK_M, BLOCK_DV], and each row's running maximum
and running sum [BLOCK_M]. Scores are kept in base 2, because the GPU computes exp2 directly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aserve.kernels.launch import next_power_of_2

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, or a row that has seen only masked keys would compute -inf - -inf = NaN.
INITIAL_MAX = tl.constexpr(-1e30)


class HeadShape(NamedTuple):
    """The sizes of a key's two parts and of a value, each with the block that it is padded to."""

    main_dim: int
    block_dmain: int
    tail_dim: int
    block_dtail: int
    v_head_dim: int
    block_dv: int
    latent: bool

    def token_bytes(self, element_size: int) -> int:
        """Shared memory for one token's key and value."""
        key = self.block_dmain + (self.block_dtail if self.tail_dim else 0)
        value = 0 if self.latent else self.block_dv
        return (key + value) * element_size


def head_shape(head_dim: int, v_head_dim: int, latent: bool) -> HeadShape:
    def padded(size: int) -> int:
        return max(next_power_of_2(size), 16)  # tl.dot takes nothing smaller.

    previous_power_of_2 = 1 << (head_dim.bit_length() - 1)
    main_dim = v_head_dim if latent else min(max(previous_power_of_2, 16), head_dim)
    tail_dim = head_dim - main_dim
    return HeadShape(main_dim, padded(main_dim), tail_dim, padded(tail_dim), v_head_dim, padded(v_head_dim), latent)


@triton.jit
def load_rows(row_ptrs: tl.tensor, row_mask: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK_D]: the first DIM elements of each row, with zeros for padding and for masked rows."""
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(row_ptrs[:, None] + offs_d, row_mask[:, None] & ((offs_d < DIM) | (DIM == BLOCK_D)), 0.0)


@triton.jit
def load_page_ids(pages: tl.tensor, kv_pos: tl.tensor, kv_end: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """The page of each position, from one row of the page table.

    Hot loops call this one block ahead: a lookup inside the block would take up half of Triton's pipeline stages.
    """
    return tl.load(pages + kv_pos // PAGE_SIZE, kv_pos < kv_end, 0)


@triton.jit
def kv_pointers(cache: tl.tuple, page_ids: tl.tensor, kv_pos: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """Where each position's key and value start. `cache` is one KV head's pointers and strides, as unpacked here."""
    keys, k_page_stride, k_slot_stride, values, v_page_stride, v_slot_stride = cache
    page, slot = page_ids.to(tl.int64), kv_pos % PAGE_SIZE
    k_ptrs = keys + page * k_page_stride + slot * k_slot_stride
    v_ptrs = values + page * v_page_stride + slot * v_slot_stride
    return k_ptrs, v_ptrs


@triton.jit
def attend_block(
    state: tl.tuple,
    q: tl.tuple,
    cache: tl.tuple,
    page_ids: tl.tensor,
    kv_pos: tl.tensor,
    load_mask: tl.tensor,
    score_mask: tl.tensor,
    scale: float,
    SOFTCAP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MAIN_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    LATENT: tl.constexpr,
) -> tl.tuple:
    """Returns the softmax `state` after the keys at `kv_pos` [BLOCK_N]. `q` is the queries' main part and tail.

    Keys and values outside `load_mask` [BLOCK_N] are never read, so their slots may hold NaN.
    `score_mask` [BLOCK_M, BLOCK_N] says which query sees which key, and is None where all see all.
    """
    acc, m_i, l_i = state
    q_main, q_tail = q
    k_ptrs, v_ptrs = kv_pointers(cache, page_ids, kv_pos, PAGE_SIZE)
    k_main = load_rows(k_ptrs, load_mask, MAIN_DIM, q_main.shape[1]).to(q_main.dtype)
    qk = tl.dot(q_main, tl.trans(k_main), input_precision="ieee")
    if TAIL_DIM > 0:
        k_tail = load_rows(k_ptrs + MAIN_DIM, load_mask, TAIL_DIM, q_tail.shape[1]).to(q_tail.dtype)
        qk = tl.dot(q_tail, tl.trans(k_tail), qk, input_precision="ieee")
    if SOFTCAP is not None:
        qk = 1.0 - 2.0 / (tl.exp2(qk * (2.0 * LOG2_E * scale / SOFTCAP)) + 1.0)  # tanh(qk * scale / SOFTCAP)
        scale = SOFTCAP
    if score_mask is not None:
        qk = tl.where(score_mask, qk, float("-inf"))
    m_new = tl.maximum(m_i, tl.max(qk, 1) * (scale * LOG2_E))
    p = tl.exp2(qk * (scale * LOG2_E) - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    v = k_main if LATENT else load_rows(v_ptrs, load_mask, V_HEAD_DIM, acc.shape[1]).to(k_main.dtype)
    acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
    return acc, m_new, l_i * alpha + tl.sum(p, 1)


@triton.jit
def initial_state(BLOCK_M: tl.constexpr, BLOCK_DV: tl.constexpr) -> tl.tuple:
    acc = tl.zeros((BLOCK_M, BLOCK_DV), tl.float32)
    m_i = tl.full((BLOCK_M,), INITIAL_MAX, tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    return acc, m_i, l_i


@triton.jit
def sink_state(sinks: tl.tensor, BLOCK_DV: tl.constexpr) -> tl.tuple:
    """The state after an attention sink: a key with this logit in each row, and with a value of zero."""
    return tl.zeros((sinks.shape[0], BLOCK_DV), tl.float32), sinks * LOG2_E, tl.full(sinks.shape, 1.0, tl.float32)
