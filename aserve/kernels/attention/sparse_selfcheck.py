"""Compares the indexer's and sparse attention's kernels with plain torch, on a model's own shapes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.attention import indexer, sparse_mla
from aserve.kernels.launch import cdiv


class SparseShape(NamedTuple):
    heads: int
    kv_lora_rank: int
    rope_dim: int
    index_heads: int
    index_head_dim: int
    top_k: int
    interleaved: bool  # The indexer's rotary pairs.


_Kernels = tuple[Callable[..., None], Callable[..., None], Callable[..., None]]
_TRITON = (indexer.triton_indexer_rope_and_cache, indexer.triton_select_keys, sparse_mla.triton_sparse_mla)
_TORCH = (indexer.reference_indexer_rope_and_cache, indexer.reference_select_keys, sparse_mla.reference_sparse_mla)


def sparse_error(shape: SparseShape, pool: Tensor, dtype: torch.dtype) -> float:
    """The largest relative error of any head's output, or 1 if a selection differs.

    `pool` is any layer's cache, for its device, type and page size.
    """
    selected, out = _run(_TRITON, shape, pool, dtype)
    expected_selected, expected = _run(_TORCH, shape, pool.new_empty((0, *pool.shape[1:]), device="cpu"), dtype)
    if not torch.equal(selected, expected_selected):
        return 1.0
    return ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def _run(kernels: _Kernels, shape: SparseShape, pool: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Tokens on both sides of `top_k`, in one context on shuffled pages."""
    rope_and_cache, select_keys, attend = kernels
    random, device, page_size = torch.Generator().manual_seed(0), pool.device, pool.shape[3]
    last, latent_dim = 2 * shape.top_k + 300, shape.kv_lora_rank + shape.rope_dim
    pages = cdiv(last + 1, page_size)
    positions = torch.tensor([0, 9, shape.top_k - 1, shape.top_k, last - 1, last], device=device).unique().int()
    page_table = torch.randperm(pages, generator=random, dtype=torch.int32, device="cpu")[None].to(device)
    step, count = (page_table, torch.zeros_like(positions), positions), len(positions)

    def draw(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        """Small whole numbers, so that a score is exact in any order of summing."""
        return torch.randint(-2, 3, size, generator=random, device="cpu").to(dtype).to(device)

    index_cache = draw(pages, 1, 1, page_size, shape.index_head_dim, dtype=pool.dtype)
    raw_queries, keys = draw(count, shape.index_heads, shape.index_head_dim), draw(count, shape.index_head_dim)
    queries, cos_sin_cache = torch.empty_like(raw_queries), draw(last + 1, shape.rope_dim, dtype=torch.float32)
    rope_and_cache(queries, raw_queries, keys, index_cache, *step, cos_sin_cache, shape.interleaved)
    selected = positions.new_empty((count, shape.top_k))
    select_keys(selected, queries, draw(count, shape.index_heads), index_cache, *step)
    out, cache = queries.new_empty((count, shape.heads, shape.kv_lora_rank)), draw(pages, 1, 1, page_size, latent_dim)
    attend(out, draw(count, shape.heads, latent_dim), cache.to(pool.dtype), selected, *step, latent_dim**-0.5)
    return selected.cpu(), out.cpu().float()
