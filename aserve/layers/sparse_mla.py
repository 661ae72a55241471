"""DeepSeek sparse attention (DSA): latent attention over only the keys that a small indexer ranks best."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.attention.base import Batch, KVCache
from aserve.errors import StartError
from aserve.kernels.attention.indexer import indexer_rope_and_cache, select_keys
from aserve.kernels.attention.mla import expand_values
from aserve.kernels.attention.sparse_mla import sparse_mla
from aserve.kernels.attention.sparse_selfcheck import SparseShape, sparse_error
from aserve.layers.linear import Linear
from aserve.layers.mla import MLAAttention, MLARope
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope

_KEY_EPS = 1e-6


class Indexer:
    """Every rank has all of it. Its keys have a cache of their own in the pool."""

    def __init__(self, scope: Scope, config: Any, attention: MLAAttention, interleaved: bool) -> None:
        heads, head_dim = config.index_n_heads, config.index_head_dim
        self.wq_b = Linear(scope, config.q_lora_rank, {"wq_b": heads * head_dim})
        self.wk_weights_proj = Linear(scope, config.hidden_size, {"wk": head_dim, "weights_proj": heads})
        self.k_norm = [scope.param("k_norm.weight", head_dim, dummy_value=1.0), scope.param("k_norm.bias", head_dim)]
        self.cos_sin_cache, self.interleaved = attention.rope.cos_sin_cache, interleaved
        spec = replace(attention.attn.spec, heads=heads, head_dim=head_dim, v_head_dim=0, scale=1.0)
        self.attn = scope.attention_layer(spec)

    def __call__(self, x: Tensor, norm: RMSNorm | None, q_latent: Tensor, q_norm: RMSNorm, batch: Batch) -> Tensor:
        """[tokens, top_k]. The scores lack the model's constant factors, which change no ranking."""
        spec, cache = self.attn.spec, self.attn.cache
        assert spec.top_k is not None
        paged = (cache.storage, cache.page_table, batch.rows, batch.positions)
        keys, weights = self.wk_weights_proj(x, norm).split([spec.head_dim, spec.heads], dim=1)
        keys = F.layer_norm(keys, (spec.head_dim,), self.k_norm[0], self.k_norm[1], _KEY_EPS)
        queries = self.wq_b(q_latent, q_norm).unflatten(1, (spec.heads, -1))
        queries = indexer_rope_and_cache(queries, keys, *paged, self.cos_sin_cache, self.interleaved)
        return select_keys(queries, weights, *paged, spec.top_k)


class SparseMLAAttention(MLAAttention):
    def __init__(
        self,
        scope: Scope,
        config: Any,
        rope: MLARope,
        *,
        indexer_interleaved: bool,
        has_indexer: bool = True,
        shares_selection: bool = False,
    ) -> None:
        """A layer without an indexer reads the keys that an earlier layer with `shares_selection` selected."""
        if not config.q_lora_rank or config.index_head_dim < config.qk_rope_head_dim:
            raise StartError("The indexer needs a q_lora_rank, and an index_head_dim of at least qk_rope_head_dim.")
        super().__init__(scope, config, rope, top_k=config.index_topk)
        self.indexer = Indexer(scope / "indexer", config, self, indexer_interleaved) if has_indexer else None
        self.shares_selection = shares_selection
        if not has_indexer:
            scope.weights.ignored_prefixes.append(f"{scope.prefix}indexer.")
        shape = SparseShape(
            heads=self.attn.spec.heads,
            kv_lora_rank=config.kv_lora_rank,
            rope_dim=config.qk_rope_head_dim,
            index_heads=config.index_n_heads,
            index_head_dim=config.index_head_dim,
            top_k=config.index_topk,
            interleaved=indexer_interleaved,
        )
        scope.kernel_checks.setdefault(
            "Sparse attention and its indexer", partial(_kernel_error, shape, self.attn.cache)
        )

    def _attend(
        self, x: Tensor, norm: RMSNorm | None, q_latent: Tensor, queries: Tensor, latents: Tensor, batch: Batch
    ) -> Tensor:
        spec, cache = self.attn.spec, self.attn.cache
        if self.indexer is None:
            selected = batch.memo[Indexer]
        else:
            selected = self.indexer(x, norm, q_latent, self.q_a_layernorm, batch)
            if self.shares_selection:
                batch.memo[Indexer] = selected
        absorbed = self._rope_and_cache(queries, latents, batch, self.w_uk)
        step = (cache.page_table, batch.rows, batch.positions)
        return expand_values(
            sparse_mla(absorbed, cache.storage, selected, *step, spec.v_head_dim, spec.scale), self.w_uv
        )


def _kernel_error(shape: SparseShape, cache: KVCache, dtype: torch.dtype) -> float:
    return sparse_error(shape, cache.storage, dtype)
