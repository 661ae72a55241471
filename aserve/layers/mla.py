"""Multi-head latent attention. The cache holds one short vector for each token, whatever the number of heads."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch
from aserve.kernels.attention.mla import expand_values, mla_rope_and_cache
from aserve.layers.linear import Linear
from aserve.layers.mla_prefill import MHAPrefill
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.quant.matrix import read_float
from aserve.layers.rope import rope_cache, yarn_score_scale
from aserve.layers.scope import Scope

_LATENT_EPS = 1e-6  # The models' own code ignores the config's epsilon for the two inner norms.


class LatentHeads:
    """What all of a model's latent layers share."""

    def __init__(self, scope: Scope, config: Any, interleaved: bool) -> None:
        rank, rotary = config.kv_lora_rank, config.qk_rope_head_dim
        scale = (config.qk_nope_head_dim + rotary) ** -0.5 * yarn_score_scale(config)
        count = scope.tp_group.cut(config.num_attention_heads, "attention heads").size
        self.spec = AttentionSpec(count, 1, rank + rotary, rank, scope.dtype, scale, latent=True)
        self.cos_sin_cache = rope_cache(scope, config, rotary)
        self.interleaved = interleaved


class MLAAttention:
    def __init__(self, scope: Scope, config: Any, heads: LatentHeads) -> None:
        def by_heads(width: int) -> Shard:
            return scope.tp_group.cut(config.num_attention_heads, "attention heads", width)

        hidden, count, bias = config.hidden_size, heads.spec.heads, config.attention_bias
        rank, query_rank, plain = config.kv_lora_rank, config.q_lora_rank, config.qk_nope_head_dim
        queries = by_heads(plain + config.qk_rope_head_dim)
        latent = {"kv_a_proj_with_mqa": heads.spec.head_dim}
        self.query_up: Linear | None = None
        if query_rank:
            self.down = Linear(scope, hidden, {"q_a_proj": query_rank, **latent}, bias)
            self.query_norm = RMSNorm(scope / "q_a_layernorm", query_rank, _LATENT_EPS)
            self.query_up = Linear(scope, query_rank, {"q_b_proj": queries})
        else:
            self.down = Linear(scope, hidden, {"q_proj": queries, **latent})
            if bias:  # `q_proj` never has one.
                self.down.bias = torch.zeros(len(self.down.weight), dtype=scope.dtype, device=scope.device)
                scope.read_into("kv_a_proj_with_mqa.bias", self.down.bias[queries.size :])
        self.latent_norm = RMSNorm(scope / "kv_a_layernorm", rank, _LATENT_EPS)
        up = read_float(scope, "kv_b_proj.weight", by_heads(plain + config.v_head_dim), rank).view(count, -1, rank)
        self.w_uk, self.w_uv = up[:, :plain].contiguous(), up[:, plain:].contiguous()
        self.output = Linear(scope, by_heads(config.v_head_dim), {"o_proj": hidden}, bias)
        self.heads = heads
        self.tp_group = scope.tp_group
        self.cache = scope.cache(heads.spec)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        spec, storage = self.heads.spec, self.cache.storage
        both = self.down(x, norm)
        queries, latents = both[:, : -spec.head_dim], both[:, -spec.head_dim :]
        if self.query_up is not None:
            queries = self.query_up(queries, self.query_norm)
        queries = queries.unflatten(1, (spec.heads, -1))

        expansion = self._expansion(batch) if batch.max_chunks and not batch.captured else None
        if expansion is None:
            absorbed = self._store(queries, latents, batch, self.w_uk)
            mixed = expand_values(batch.attend[self.cache.group](absorbed, storage), self.w_uv)
        else:
            rotated = self._store(queries, latents, batch, None)
            mixed = expansion.attend_chunks(rotated, storage, self.w_uk, self.w_uv)
            if decodes := batch.layout.decodes:
                absorbed = self._store(queries[:decodes], latents[:decodes], batch, self.w_uk)
                mixed[:decodes] = expand_values(expansion.attend_decodes(absorbed, storage), self.w_uv)
        return self.tp_group.all_reduce(
            self.output(mixed.flatten(1), residual=self.tp_group.once(residual), scale=scale)
        )

    def _store(self, queries: Tensor, latents: Tensor, batch: Batch, w_uk: Tensor | None) -> Tensor:
        """For the first tokens of the step, as many as are given."""
        tokens, heads, norm = latents.shape[0], self.heads, self.latent_norm
        place = (self.cache.storage, batch.page_table, batch.rows[:tokens], batch.positions[:tokens])
        return mla_rope_and_cache(
            queries, latents, w_uk, *place, heads.cos_sin_cache, norm.norm_weight, norm.eps, heads.interleaved
        )

    def _expansion(self, batch: Batch) -> MHAPrefill | None:
        """The first layer decides for each eager step with chunks."""
        if self.heads not in batch.memo:
            page_size = self.cache.storage.shape[3]
            expansion = MHAPrefill(
                replace(batch, memo={}), self.heads.spec, page_size, self.w_uk.shape[1], self.w_uv.shape[1]
            )
            batch.memo[self.heads] = None
            if expansion.pays():
                expansion.prepare()
                batch.memo[self.heads] = expansion
        return batch.memo[self.heads]
