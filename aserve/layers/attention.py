from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import AttentionSpec, Batch, KVCache
from aserve.kernels.activation import apply_gate
from aserve.kernels.attention.rope import rope_and_cache
from aserve.layers.linear import Linear
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope


def get_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Attention:
    """Grouped-query attention with rotary positions."""

    def __init__(
        self,
        scope: Scope,
        config: Any,
        cos_sin_cache: Tensor,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        qk_norm_offset: float = 0.0,
        v_norm: bool = False,
        k_eq_v: bool = False,
        output_gate: bool = False,
        sinks: bool = False,
        shared_cache: KVCache | None = None,
        fused: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        bidirectional_images: bool = False,
        in_features: int | None = None,
    ) -> None:
        """`fused` says that the checkpoint stores q, k and v as one projection, and `k_eq_v` that it has no v.

        With an `output_gate`, each head's rows of `q_proj` are followed by as many for a sigmoid gate on its output.
        With a `shared_cache`, the layer reads an earlier one's keys and values.
        """
        self.tp_group = tp_group = scope.tp_group
        num_heads, head_dim = config.num_attention_heads, get_head_dim(config)
        q = tp_group.shard(num_heads, "attention heads", head_dim)
        kv = tp_group.shard_or_replicate(config.num_key_value_heads or num_heads, "key-value heads", head_dim)
        projections = () if shared_cache else ("k_proj",) if k_eq_v else ("k_proj", "v_proj")
        outputs = {"qkv_proj": q + kv + kv} if fused else {"q_proj": q} | dict.fromkeys(projections, kv)
        self.kv_parts, self.v_norm, self.gate_size = len(projections), v_norm, q.size * output_gate
        if output_gate:  # The gates come first, so that q, k and v stay adjacent.
            both = tp_group.shard(num_heads, "attention heads", 2 * head_dim).deinterleave([head_dim] * 2)
            outputs["q_proj"] = replace(
                both, spans=both.spans[len(both.spans) // 2 :] + both.spans[: len(both.spans) // 2]
            )
        if shared_cache:
            scope.weights.ignored_prefixes += [scope.prefix + name for name in ("k_", "v_")]
        self.qkv_proj = Linear(scope, in_features or config.hidden_size, outputs, qkv_bias)
        self.o_proj = Linear(scope, q, {"o_proj": config.hidden_size}, output_bias)
        self.cos_sin_cache = cos_sin_cache
        self.eps = config.rms_norm_eps
        self.qk_norm_weights = None
        if qk_norm:
            self.qk_norm_weights = _declare_qk_norms(scope, head_dim, qk_norm_offset, has_keys=not shared_cache)
        spec = AttentionSpec(
            heads=q.size // head_dim,
            kv_heads=kv.size // head_dim,
            head_dim=head_dim,
            v_head_dim=head_dim,
            dtype=scope.dtype,
            scale=scale or head_dim**-0.5,
            window=window if window and window < scope.context_length else None,
            softcap=softcap,
            bidirectional_images=bidirectional_images,
        )
        sink_logits = None
        if sinks:
            sink_logits = scope.param("sinks", tp_group.shard(num_heads, "attention heads"), dtype=torch.float32)
        self.attn = scope.attention_layer(spec, shared_cache, sink_logits)

    def __call__(
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        cache, projected = self.attn.cache, self.qkv_proj(x, norm)
        queries = rope_and_cache(
            projected[:, self.gate_size :] if self.gate_size else projected,
            cache.storage,
            cache.page_table,
            batch.rows,
            batch.positions,
            self.cos_sin_cache,
            self.qk_norm_weights,
            self.eps,
            self.kv_parts,
            self.v_norm,
            batch.rope_offsets,
            batch.images.mrope_offsets if batch.images else None,
        )
        out = batch.attend(self.attn, queries).flatten(1)
        if self.gate_size:
            out = apply_gate(projected[:, : self.gate_size], out, "sigmoid")
        return self.tp_group.all_reduce(self.o_proj(out, residual=self.tp_group.on_first_rank(residual), scale=scale))


def _declare_qk_norms(scope: Scope, head_dim: int, offset: float, has_keys: bool) -> Tensor:
    weights = scope.empty(2, head_dim, dtype=torch.float32)
    for name, row in zip(("q_norm", "k_norm") if has_keys else ("q_norm",), weights, strict=False):
        scope.param(f"{name}.weight", head_dim, into=row, transform=lambda stored: stored.float() + offset)
    return weights
