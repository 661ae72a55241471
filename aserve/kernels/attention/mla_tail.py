"""Extends an MLA decode's result by its most recent keys.

With speculation the host knows only a lower bound of each length, so FlashInfer attends up to that bound. This kernel
reads the true lengths on the device and continues the online softmax from FlashInfer's output and log-sum-exp.
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import attend_block, head_shape, load_page_ids, load_rows
from aserve.kernels.launch import cdiv, launchable

_BLOCK_H = tl.constexpr(16)
_BLOCK_N = tl.constexpr(16)


def attend_recent(
    out: Tensor,
    *,
    lse: Tensor,
    seen: Tensor,
    queries: Tensor,
    keys: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
) -> None:
    """Updates `out` [tokens, heads, kv_lora_rank], which holds attention over each token's first `seen` keys.

    `lse` [tokens, heads] is that result's log-sum-exp in base 2. The values are the start of the keys.
    """
    num_tokens, num_heads, head_dim = queries.shape
    shape = head_shape(head_dim, out.shape[2], latent=True)
    _attend_recent[(num_tokens, cdiv(num_heads, _BLOCK_H.value))](
        out=out,
        lse=lse,
        seen=seen,
        queries=queries,
        keys=keys,
        page_table=page_table,
        rows=rows,
        positions=positions,
        scale=scale,
        table_stride=page_table.stride(0),
        q_token_stride=queries.stride(0),
        q_head_stride=queries.stride(1),
        PAGE_STRIDE=keys.stride(0),
        SLOT_STRIDE=keys.stride(2),
        NUM_HEADS=num_heads,
        PAGE_SIZE=keys.shape[2],
        MAIN_DIM=shape.main_dim,
        BLOCK_DMAIN=shape.block_dmain,
        TAIL_DIM=shape.tail_dim,
        BLOCK_DTAIL=shape.block_dtail,
        num_stages=1,
    )


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _attend_recent(
    out: tl.tensor,
    lse: tl.tensor,
    seen: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    scale: float,
    table_stride: int,
    q_token_stride: int,
    q_head_stride: int,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MAIN_DIM: tl.constexpr,
    BLOCK_DMAIN: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    BLOCK_DTAIL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1) * _BLOCK_H + tl.arange(0, _BLOCK_H)
    mask_h = head < NUM_HEADS
    q_ptrs = queries + token * q_token_stride + head * q_head_stride
    out_ptrs = out + (token * NUM_HEADS + head) * MAIN_DIM
    q = (
        load_rows(q_ptrs, mask_h, MAIN_DIM, BLOCK_DMAIN),
        load_rows(q_ptrs + MAIN_DIM, mask_h, TAIL_DIM, BLOCK_DTAIL),
    )
    # A normalized output is a softmax state whose running maximum is the lse and whose running sum is 1.
    state = (
        load_rows(out_ptrs, mask_h, MAIN_DIM, BLOCK_DMAIN).to(tl.float32),
        tl.load(lse + token * NUM_HEADS + head, mask_h, 0.0),
        tl.full((_BLOCK_H,), 1.0, tl.float32),
    )
    pages = page_table + tl.load(rows + token) * table_stride
    kv_end = tl.load(positions + token) + 1
    cache = (keys, PAGE_STRIDE, SLOT_STRIDE, keys, PAGE_STRIDE, SLOT_STRIDE)
    for start_n in range(tl.load(seen + token), kv_end, _BLOCK_N):
        kv_pos = start_n + tl.arange(0, _BLOCK_N)
        page_ids = load_page_ids(pages, kv_pos, kv_end, PAGE_SIZE)
        mask_n = kv_pos < kv_end
        state = attend_block(
            state,
            q,
            cache,
            page_ids,
            kv_pos,
            load_mask=mask_n,
            score_mask=mask_n[None, :],
            scale=scale,
            SOFTCAP=None,
            PAGE_SIZE=PAGE_SIZE,
            MAIN_DIM=MAIN_DIM,
            TAIL_DIM=TAIL_DIM,
            V_HEAD_DIM=MAIN_DIM,
            LATENT=True,
        )
    acc, _, l_i = state
    offs_d = tl.arange(0, BLOCK_DMAIN)[None, :]
    tl.store(out_ptrs[:, None] + offs_d, acc / l_i[:, None], mask_h[:, None] & (offs_d < MAIN_DIM))
