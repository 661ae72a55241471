"""Gemma 4: a Gemma 3 with wider heads in its full layers. Some sizes add experts beside each MLP, and others share KV
between layers and give each layer an embedding of its own.
"""

from typing import Any

import torch
from torch import Tensor

from aserve.attention.base import Batch, KVCache
from aserve.errors import StartError
from aserve.kernels.activation import apply_gate
from aserve.kernels.moe.routing import Routing
from aserve.kernels.norm import rms_norm_of_two
from aserve.layers.attention import Attention
from aserve.layers.embedding import VocabParallelEmbedding
from aserve.layers.linear import Linear
from aserve.layers.moe.experts import Experts
from aserve.layers.moe.layer import FusedMoE, Router
from aserve.layers.norm import RMSNorm
from aserve.layers.rope import rope_caches_by_layer_type
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder
from aserve.models.families.gemma import GemmaLayer, embedding_scale
from aserve.models.families.llama import layer_window


class Gemma4Layer(GemmaLayer):
    def __init__(self, scope: Scope, config: Any, self_attn: Attention, mlp_size: int) -> None:
        super().__init__(scope, config, self_attn, mlp_size, norm_offset=0.0)
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.layer_scalar = scope.param("layer_scalar", 1, dtype=torch.float32, dummy_value=1.0)
        self.moe = _moe(scope, config) if getattr(config, "enable_moe_block", False) else None
        if self.moe:
            self.pre_moe_norm = RMSNorm(scope / "pre_feedforward_layernorm_2", hidden_size, eps)
            self.post_mlp_norm = RMSNorm(scope / "post_feedforward_layernorm_1", hidden_size, eps)
            self.post_moe_norm = RMSNorm(scope / "post_feedforward_layernorm_2", hidden_size, eps)
        if size := _per_layer_size(config):
            self.per_layer_input_gate = Linear(scope, hidden_size, {"per_layer_input_gate": size})
            self.per_layer_projection = Linear(scope, size, {"per_layer_projection": hidden_size})
            self.post_per_layer_input_norm = RMSNorm(scope / "post_per_layer_input_norm", hidden_size, eps)

    def feed_forward(self, hidden: Tensor, batch: Batch, per_layer_input: Tensor | None = None) -> Tensor:
        out, norm = self.mlp(hidden, batch, self.pre_feedforward_layernorm), self.post_feedforward_layernorm
        out_scale = self.layer_scalar if per_layer_input is None else None
        if self.moe is None:
            hidden = norm(out, hidden, out_scale)
        else:
            weights = [self.post_mlp_norm.weight, self.post_moe_norm.weight, norm.weight]
            hidden = rms_norm_of_two(
                out, self.moe(hidden, batch, self.pre_moe_norm), weights, norm.eps, hidden, out_scale
            )
        if per_layer_input is None:
            return hidden
        gated = apply_gate(self.per_layer_input_gate(hidden), per_layer_input, self.mlp.activation)
        return self.post_per_layer_input_norm(self.per_layer_projection(gated), hidden, self.layer_scalar)


class PerLayerEmbedding:
    """From the tokens and their embeddings to [tokens, layers, hidden_size_per_layer_input]."""

    def __init__(self, scope: Scope, config: Any) -> None:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise StartError("The config's vocab_size_per_layer_input is less than its vocab_size.")
        self.size = size = _per_layer_size(config)
        total, vocab_size = config.num_hidden_layers * size, config.vocab_size_per_layer_input
        self.embed_tokens = VocabParallelEmbedding(
            scope, vocab_size, total, name="model.embed_tokens_per_layer.weight", scale=embedding_scale(size, scope)
        )
        self.projection = Linear(scope / "model", config.hidden_size, {"per_layer_model_projection": total})
        self.norm = RMSNorm(scope / "model.per_layer_projection_norm", size, config.rms_norm_eps)

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        projected = self.projection(embedded, scale=embedded.shape[1] ** -0.5).view(-1, self.size)
        summed = self.norm(projected, residual=self.embed_tokens(tokens).view(-1, self.size))
        return summed.mul_(0.5**0.5).view(len(tokens), -1, self.size)


def gemma4(scope: Scope, config: Any) -> Decoder:
    ropes = rope_caches_by_layer_type(scope, config, lambda index: config.per_layer_config[index].head_dim)
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    if set(config.layer_types[: max(first_shared, 0)]) != set(config.layer_types):
        raise StartError("The config's num_kv_shared_layers leaves a type of layer with no KV to share.")
    caches: dict[str, KVCache] = {}  # The latest of each type of layer.

    def make_layer(scope: Scope, index: int) -> Gemma4Layer:
        layer_type, shares_kv = config.layer_types[index], index >= first_shared
        self_attn = Attention(
            scope / "self_attn",
            config.per_layer_config[index],
            ropes[layer_type],
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            v_norm=True,
            k_eq_v=config.attention_k_eq_v and layer_type == "full_attention",
            shared_cache=caches[layer_type] if shares_kv else None,
            scale=1.0,
            window=layer_window(config, index),
            bidirectional_images=config.use_bidirectional_attention == "vision" and layer_type == "sliding_attention",
        )
        caches[layer_type] = self_attn.attn.cache
        mlp_size = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        return Gemma4Layer(scope, config, self_attn, mlp_size)

    return Decoder(
        scope,
        config,
        make_layer,
        embed_scale=embedding_scale(config.hidden_size, scope),
        logit_softcap=config.final_logit_softcapping,
        per_layer_embedding=PerLayerEmbedding(scope, config) if _per_layer_size(config) else None,
    )


def _per_layer_size(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", 0) or 0


def _moe(scope: Scope, config: Any) -> FusedMoE:
    hidden_size = config.hidden_size
    if not (config.num_experts and config.moe_intermediate_size):
        raise StartError("The config has enable_moe_block, but lacks num_experts or moe_intermediate_size.")
    experts = Experts(
        scope,
        hidden_size=hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        activation=config.hidden_activation,
    )
    routing = Routing(config.top_k_experts, normalize=True)
    router = Router(scope / "router", routing, experts, "proj", expert_scales="per_expert_scale")
    scale = scope.param(
        "router.scale", hidden_size, dtype=torch.float32, transform=lambda w: w.float() * hidden_size**-0.5
    )
    return FusedMoE(router, experts, router_norm_weight=scale)
