"""Latent attention over the keys that an indexer has selected. Decodes and prompt tokens take the same kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import attend_block, head_shape, initial_state, load_rows
from aserve.kernels.launch import cdiv, chip, custom_op, launchable

_MAX_SPLITS = tl.constexpr(16)
_MAX_KEYS = 1 << 14  # Gathered at once by the torch form.


def sparse_mla(
    queries: Tensor,
    cache: Tensor,
    selected: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    kv_lora_rank: int,
    scale: float,
) -> Tensor:
    """From absorbed `queries` [tokens, heads, latent] to [tokens, heads, kv_lora_rank].

    `selected` [tokens, top_k] holds ascending positions. Those past a token's own are left out.
    """
    out = queries.new_empty((*queries.shape[:2], kv_lora_rank))
    run = triton_sparse_mla if queries.is_cuda else reference_sparse_mla
    run(out, queries, cache, selected, page_table, rows, positions, scale)
    return out


@custom_op("out")
def reference_sparse_mla(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    selected: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
) -> None:
    page_size, selected = cache.shape[3], selected[:, : int(positions.max()) + 1]
    for tokens in torch.arange(len(out), device=out.device).split(max(_MAX_KEYS // selected.shape[1], 1)):
        own = positions[tokens, None]
        written = torch.minimum(selected[tokens], own)  # Free slots may hold NaN.
        keys = cache[page_table[rows[tokens, None], written // page_size], 0, 0, written % page_size].float()
        scores = (queries[tokens].float() @ keys.mT * scale).masked_fill_((selected[tokens] > own)[:, None], -torch.inf)
        out[tokens] = (scores.softmax(-1) @ keys[..., : out.shape[2]]).to(out.dtype)


@custom_op("out")
def triton_sparse_mla(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    selected: Tensor,
    page_table: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
) -> None:
    (num_tokens, num_heads, head_dim), top_k = queries.shape, selected.shape[1]
    shape, is_narrow = head_shape(head_dim, out.shape[2], latent=True), queries.element_size() == 2
    has_room = chip(out.device).shared_bytes > 128 << 10
    block_h, block_n = (32 if num_heads > 16 and has_room else 16, 32) if is_narrow else (16, 16)
    head_blocks = cdiv(num_heads, block_h)
    # Few tokens would leave most of the chip idle, so their keys are split between programs.
    splits = min(cdiv(chip(out.device).num_sms, num_tokens * head_blocks), cdiv(top_k, block_n), _MAX_SPLITS.value)
    parts = out if splits == 1 else out.new_empty((num_tokens, splits, *out.shape[1:]))
    lse = out.new_empty((num_tokens, splits, num_heads), dtype=torch.float32)
    _sparse_mla[(num_tokens, head_blocks, splits)](
        parts=parts,
        lse=lse,
        queries=queries.contiguous(),
        cache=cache,
        selected=selected,
        page_table=page_table,
        rows=rows,
        positions=positions,
        scale=scale,
        table_stride=page_table.stride(0),
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[3],
        NUM_HEADS=num_heads,
        TOP_K=top_k,
        MAIN_DIM=shape.main_dim,
        BLOCK_DMAIN=shape.block_dmain,
        TAIL_DIM=shape.tail_dim,
        BLOCK_DTAIL=shape.block_dtail,
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        num_warps=block_h // 4,
        num_stages=2 if is_narrow and has_room else 1,
    )
    if splits > 1:
        _merge_sparse_splits[(num_tokens, num_heads)](
            out=out, parts=parts, lse=lse, splits=splits, DIM=shape.main_dim, BLOCK_D=shape.block_dmain
        )


@launchable
@triton.jit(do_not_specialize=["table_stride"])
def _sparse_mla(
    parts: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    selected: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    scale: float,
    table_stride: int,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    MAIN_DIM: tl.constexpr,
    BLOCK_DMAIN: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    BLOCK_DTAIL: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Leaves each split's normalized output in `parts` [tokens, splits, heads, MAIN_DIM], with its `lse` in base 2."""
    HEAD_DIM: tl.constexpr = MAIN_DIM + TAIL_DIM
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    is_head, q_ptrs = head < NUM_HEADS, queries + (token * NUM_HEADS + head) * HEAD_DIM
    q_main = load_rows(q_ptrs, is_head, MAIN_DIM, BLOCK_DMAIN)
    q_tail = load_rows(q_ptrs + MAIN_DIM, is_head, TAIL_DIM, BLOCK_DTAIL)
    pages = page_table + tl.load(rows + token) * table_stride
    num_keys = tl.minimum(tl.load(positions + token) + 1, TOP_K)
    state = initial_state(BLOCK_H, BLOCK_DMAIN)
    for start_n in range(split * BLOCK_N, num_keys, splits * BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        is_key = offs_n < num_keys
        kv_pos = tl.load(selected + token * TOP_K + offs_n, is_key, 0)
        state = attend_block(
            state,
            (q_main, q_tail),
            (cache, PAGE_STRIDE, HEAD_DIM, cache, PAGE_STRIDE, HEAD_DIM),
            page_ids=tl.load(pages + kv_pos // PAGE_SIZE),
            kv_pos=kv_pos,
            load_mask=is_key,
            score_mask=is_key[None, :],
            scale=scale,
            SOFTCAP=None,
            PAGE_SIZE=PAGE_SIZE,
            MAIN_DIM=MAIN_DIM,
            TAIL_DIM=TAIL_DIM,
            V_HEAD_DIM=MAIN_DIM,
            LATENT=True,
        )
    acc, m_i, l_i = state
    l_i = tl.where(l_i > 0.0, l_i, 1.0)  # A split without keys has an output of zeros, and no weight.
    part, offs_d = (token * splits + split) * NUM_HEADS + head, tl.arange(0, BLOCK_DMAIN)[None, :]
    tl.store(parts + part[:, None] * MAIN_DIM + offs_d, acc / l_i[:, None], is_head[:, None] & (offs_d < MAIN_DIM))
    tl.store(lse + part, m_i + tl.log2(l_i), is_head)


@launchable
@triton.jit(do_not_specialize=["splits"])
def _merge_sparse_splits(
    out: tl.tensor, parts: tl.tensor, lse: tl.tensor, splits: int, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    token, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    split, offs_d = tl.arange(0, _MAX_SPLITS), tl.arange(0, BLOCK_D)
    part = (token * splits + split) * num_heads + head
    own_lse = tl.load(lse + part, split < splits, float("-inf"))
    shares = tl.exp2(own_lse - tl.max(own_lse))
    merged = tl.sum(load_rows(parts + part * DIM, split < splits, DIM, BLOCK_D).to(tl.float32) * shares[:, None], 0)
    tl.store(out + (token * num_heads + head) * DIM + offs_d, merged / tl.sum(shares), offs_d < DIM)
