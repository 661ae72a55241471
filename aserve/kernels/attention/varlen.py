"""Attention that runs both ways within each of several packed sequences, straight from the QKV projection.

`qkv` is [tokens, 3, heads, head_dim]. Sequence i has the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and unused
entries repeat the last. Tokens after that are padding, whose output may be anything. With a `window`, a token sees that
many neighbours on each side.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.online_softmax import attend_block, initial_state, load_rows
from aserve.kernels.launch import launchable, next_power_of_2

_BLOCK_M = 64  # Each sequence wastes half a tile, and texts to embed are short.


def varlen_attention(qkv: Tensor, cu_seqlens: Tensor, window: int | None = None) -> Tensor:
    """[tokens, heads, head_dim]"""
    run = triton_varlen_attention if qkv.is_cuda else reference_varlen_attention
    return run(qkv, cu_seqlens, window)


def reference_varlen_attention(qkv: Tensor, cu_seqlens: Tensor, window: int | None = None) -> Tensor:
    out = qkv.new_empty((len(qkv), *qkv.shape[2:]))
    for start, end in pairwise(cu_seqlens.unique_consecutive().tolist()):
        q, k, v = qkv[None, start:end].permute(2, 0, 3, 1, 4)
        mask = None
        if window is not None and window < end - start:
            mask = qkv.new_ones((end - start, end - start), dtype=torch.bool).tril_(window).triu_(-window)
        out[start:end] = F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)
    return out


def triton_varlen_attention(qkv: Tensor, cu_seqlens: Tensor, window: int | None = None) -> Tensor:
    """It reads the lengths on the device, so one CUDA graph serves any that fit its tokens."""
    num_tokens, _, heads, head_dim = qkv.shape
    max_seqs = len(cu_seqlens) - 1
    out = qkv.new_empty((num_tokens, heads, head_dim))
    block_d = max(next_power_of_2(head_dim), 16)
    is_wide = block_d * qkv.element_size() > 256  # Such heads would outgrow the shared memory.
    _varlen_attention[(num_tokens // _BLOCK_M + min(max_seqs, num_tokens), heads)](
        out=out,
        qkv=qkv.contiguous(),
        cu_seqlens=cu_seqlens,
        scale=head_dim**-0.5,
        MAX_SEQS=max_seqs,
        HEADS=heads,
        HEAD_DIM=head_dim,
        WINDOW=window,
        BLOCK_SEQS=next_power_of_2(max_seqs),
        BLOCK_M=_BLOCK_M,
        BLOCK_N=32 if is_wide else 64,
        BLOCK_D=block_d,
        num_warps=4,
        num_stages=2 if is_wide else 3,
    )
    return out


def relative_error(heads: int, head_dim: int, window: int | None, device: torch.device, dtype: torch.dtype) -> float:
    """Of the kernel against plain torch, on lengths around the edges of its tiles and of the window."""
    cu_seqlens = torch.tensor([0, 1, _BLOCK_M, 7, 2 * (window or _BLOCK_M) + 9, 0, 0], device="cpu").cumsum(0).int()
    random = torch.Generator().manual_seed(0)
    qkv = torch.randn((int(cu_seqlens[-1]), 3, heads, head_dim), generator=random, device="cpu").to(dtype)
    expected = reference_varlen_attention(qkv.float(), cu_seqlens, window)
    out = triton_varlen_attention(qkv.to(device), cu_seqlens.to(device), window).cpu().float()
    return ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@launchable
@triton.jit
def _varlen_attention(
    out: tl.tensor,
    qkv: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: float,
    MAX_SEQS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SEQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One head of one tile of queries. No tile spans two sequences, so that NaN in one cannot reach another."""
    tile, head = tl.program_id(0), tl.program_id(1)
    # Sequence i's tiles are numbered from `start // BLOCK_M + i`, which leaves room for them all without a scan.
    seqs = tl.arange(0, BLOCK_SEQS)
    first_tiles = tl.load(cu_seqlens + seqs, seqs < MAX_SEQS, 0) // BLOCK_M + seqs
    seq = tl.sum(((first_tiles <= tile) & (seqs < MAX_SEQS)).to(tl.int32)) - 1
    start, end = tl.load(cu_seqlens + seq), tl.load(cu_seqlens + seq + 1)
    q_start = start + (tile - start // BLOCK_M - seq) * BLOCK_M
    if q_start >= end:
        return

    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    queries = qkv + head * HEAD_DIM
    q_pos = q_start + tl.arange(0, BLOCK_M)
    q = load_rows(queries + q_pos.to(tl.int64) * (3 * WIDTH), q_pos < end, HEAD_DIM, BLOCK_D)
    kv = (queries + WIDTH, 3 * WIDTH, 0, queries + 2 * WIDTH, 3 * WIDTH, 0)  # As a cache whose pages hold one token.
    if WINDOW is None:
        kv_start, kv_end = start, end
    else:
        kv_start, kv_end = tl.maximum(start, q_start - WINDOW), tl.minimum(end, q_start + BLOCK_M + WINDOW)
    state = initial_state(BLOCK_M, BLOCK_D)
    for block in range(kv_start, kv_end, BLOCK_N):
        kv_pos = block + tl.arange(0, BLOCK_N)
        exists = kv_pos < kv_end
        if WINDOW is None:
            is_seen = exists[None, :]
        else:
            is_seen = exists[None, :] & (tl.abs(q_pos[:, None] - kv_pos[None, :]) <= WINDOW)
        state = attend_block(
            state,
            (q, q),
            kv,
            page_ids=kv_pos,
            kv_pos=kv_pos,
            load_mask=exists,
            score_mask=is_seen,
            scale=scale,
            SOFTCAP=None,
            PAGE_SIZE=1,
            MAIN_DIM=HEAD_DIM,
            TAIL_DIM=0,
            V_HEAD_DIM=HEAD_DIM,
            LATENT=False,
        )
    acc, _, l_i = state
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    out_ptrs = out + q_pos.to(tl.int64)[:, None] * WIDTH + head * HEAD_DIM + offs_d
    is_real = (q_pos < end)[:, None]
    tl.store(out_ptrs, acc / tl.where(is_real, l_i[:, None], 1.0), is_real & (offs_d < HEAD_DIM))
