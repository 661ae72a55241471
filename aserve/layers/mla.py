"""Multi-head latent attention. The cache holds one short vector for each token, whatever the number of heads."""

from typing import Any

from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch
from aserve.kernels.attention.mla import expand_values, mla_rope_and_cache
from aserve.layers.linear import Linear
from aserve.layers.mla_prefill import MHAPrefill
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.rope import rope_cache, yarn_score_scale
from aserve.layers.scope import Scope

_LATENT_EPS = 1e-6  # The models' own code ignores the config's epsilon for the two inner norms.


class MLARope:
    """The rotary embedding that all of a model's latent layers share."""

    def __init__(self, scope: Scope, config: Any, interleaved: bool) -> None:
        self.cos_sin_cache = rope_cache(scope, config, config.qk_rope_head_dim)
        self.interleaved = interleaved


class MLAAttention:
    def __init__(self, scope: Scope, config: Any, rope: MLARope, top_k: int | None = None) -> None:
        self.tp_group = tp_group = scope.tp_group
        self.rope = rope
        hidden_size, bias = config.hidden_size, config.attention_bias
        kv_lora_rank, q_lora_rank = config.kv_lora_rank, config.q_lora_rank
        qk_head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        latent_dim = kv_lora_rank + config.qk_rope_head_dim

        def by_heads(dim: int) -> Shard:
            return tp_group.shard(config.num_attention_heads, "attention heads", dim)

        self.q_b_proj: Linear | None = None
        if q_lora_rank:
            self.qkv_a_proj = Linear(
                scope, hidden_size, {"q_a_proj": q_lora_rank, "kv_a_proj_with_mqa": latent_dim}, bias
            )
            self.q_a_layernorm = RMSNorm(scope / "q_a_layernorm", q_lora_rank, _LATENT_EPS)
            self.q_b_proj = Linear(scope, q_lora_rank, {"q_b_proj": by_heads(qk_head_dim)})
        else:
            outputs: dict[str, int | Shard] = {"q_proj": by_heads(qk_head_dim), "kv_a_proj_with_mqa": latent_dim}
            self.qkv_a_proj = Linear(scope, hidden_size, outputs, bias and ["kv_a_proj_with_mqa"])
        self.kv_a_layernorm = RMSNorm(scope / "kv_a_layernorm", kv_lora_rank, _LATENT_EPS)

        heads = by_heads(1).size
        self.w_uk = scope.empty(heads, config.qk_nope_head_dim, kv_lora_rank)
        self.w_uv = scope.empty(heads, config.v_head_dim, kv_lora_rank)
        loader, shard = scope.matrix_loader, by_heads(config.qk_nope_head_dim + config.v_head_dim)
        kv_b_proj = loader.source("kv_b_proj.weight", (shard.whole, kv_lora_rank), shard)
        scope.declare(lambda tensors: [loader.float_param(tensors, kv_b_proj, self._absorb)])

        self.o_proj = Linear(scope, by_heads(config.v_head_dim), {"o_proj": hidden_size}, bias)
        scale = qk_head_dim**-0.5 * yarn_score_scale(config)
        spec = AttentionSpec(heads, 1, latent_dim, kv_lora_rank, scope.dtype, scale, latent=True, top_k=top_k)
        self.attn = scope.attention_layer(spec)

    def _absorb(self, kv_b_proj: Tensor) -> None:
        """Parts it into each head's up-projections for keys and for values."""
        by_head = kv_b_proj.unflatten(0, (len(self.w_uk), -1))
        self.w_uk.copy_(by_head[:, : self.w_uk.shape[1]])
        self.w_uv.copy_(by_head[:, self.w_uk.shape[1] :])

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        spec = self.attn.spec
        both = self.qkv_a_proj(x, norm)
        q_latent, latents = both[:, : -spec.head_dim], both[:, -spec.head_dim :]
        queries = q_latent if self.q_b_proj is None else self.q_b_proj(q_latent, self.q_a_layernorm)
        out = self._attend(x, norm, q_latent, queries.unflatten(1, (spec.heads, -1)), latents, batch)
        residual = self.tp_group.on_first_rank(residual)
        return self.tp_group.all_reduce(self.o_proj(out.flatten(1), residual=residual, scale=scale))

    def _attend(
        self, x: Tensor, norm: RMSNorm | None, q_latent: Tensor, queries: Tensor, latents: Tensor, batch: Batch
    ) -> Tensor:
        """[tokens, heads, v_head_dim]. Only an indexer needs the first three arguments."""
        storage = self.attn.cache.storage
        mha = self._mha_prefill(batch) if batch.max_chunks and not batch.captured else None
        if mha is None:
            absorbed = self._rope_and_cache(queries, latents, batch, self.w_uk)
            out = expand_values(batch.attend(self.attn, absorbed), self.w_uv)
        else:
            rotated = self._rope_and_cache(queries, latents, batch, None)
            out = mha.attend_chunks(rotated, storage, self.w_uk, self.w_uv)
            if decodes := batch.layout.num_decode_tokens:
                absorbed = self._rope_and_cache(queries[:decodes], latents[:decodes], batch, self.w_uk)
                out[:decodes] = expand_values(mha.attend_decodes(absorbed, storage), self.w_uv)
        return out

    def _rope_and_cache(self, queries: Tensor, latents: Tensor, batch: Batch, w_uk: Tensor | None) -> Tensor:
        """For the first tokens of the step, as many as are given. With `w_uk`, the queries come back absorbed."""
        tokens, cache = latents.shape[0], self.attn.cache
        return mla_rope_and_cache(
            queries,
            latents,
            w_uk,
            cache.storage,
            cache.page_table,
            batch.rows[:tokens],
            batch.positions[:tokens],
            self.rope.cos_sin_cache,
            self.kv_a_layernorm.weight,
            self.kv_a_layernorm.eps,
            self.rope.interleaved,
        )

    def _mha_prefill(self, batch: Batch) -> MHAPrefill | None:
        """The first layer of each cache group decides, for an eager step with chunks, whether they run as MHA."""
        key = (MHAPrefill, self.attn.spec, self.attn.cache.group)
        if key not in batch.memo:
            mha = MHAPrefill(batch, self.attn, qk_nope_head_dim=self.w_uk.shape[1], v_head_dim=self.w_uv.shape[1])
            batch.memo[key] = None
            if mha.is_cheaper():
                mha.prepare()
                batch.memo[key] = mha
        return batch.memo[key]
