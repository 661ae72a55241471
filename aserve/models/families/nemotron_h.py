"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP, or experts."""

from typing import Any

from torch import Tensor

from aserve.attention.base import Batch
from aserve.errors import StartError
from aserve.kernels.mamba.state import MambaShape
from aserve.kernels.moe.routing import Routing
from aserve.layers.attention import Attention, get_head_dim
from aserve.layers.mamba import Mamba2
from aserve.layers.mlp import SquaredReluMLP
from aserve.layers.moe.experts import SquaredReluExperts
from aserve.layers.moe.layer import FusedMoE, LatentMoE, Router
from aserve.layers.nope import nope_cache
from aserve.layers.norm import RMSNorm
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder, Sublayer


def nemotron_h(scope: Scope, config: Any) -> Decoder:
    cos_sin_cache = nope_cache(scope, get_head_dim(config))
    return Decoder(
        scope, config, lambda layer, index: NemotronLayer(layer, config, cos_sin_cache, config.layer_types[index])
    )


class NemotronLayer:
    def __init__(self, scope: Scope, config: Any, cos_sin_cache: Tensor, layer_type: str) -> None:
        self.norm = RMSNorm(scope / "norm", config.hidden_size, config.rms_norm_eps)
        self.mixer = _mixer(scope / "mixer", config, cos_sin_cache, layer_type)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.mixer(hidden, batch, self.norm, hidden)


def _mixer(scope: Scope, config: Any, cos_sin_cache: Tensor, layer_type: str) -> Sublayer:
    if layer_type == "full_attention":
        return Attention(scope, config, cos_sin_cache)
    if layer_type == "linear_attention":
        shape = MambaShape(
            config.mamba_num_heads, config.n_groups, config.mamba_head_dim, config.ssm_state_size, config.conv_kernel
        )
        biases = {"bias": config.use_bias, "conv_bias": config.use_conv_bias}
        return Mamba2(scope, config, shape, activation=config.mamba_hidden_act, **biases)
    if config.mlp_hidden_act != "relu2":
        raise StartError(f"The config's mlp_hidden_act is {config.mlp_hidden_act!r}, but only relu2 is supported.")
    if layer_type == "mlp":
        return SquaredReluMLP(scope, config.hidden_size, config.intermediate_size, config.mlp_bias)
    return _experts(scope, config)


def _experts(scope: Scope, config: Any) -> Sublayer:
    hidden_size, latent_size = config.hidden_size, config.moe_latent_size
    shared_size = config.moe_shared_expert_intermediate_size
    is_apart = latent_size or config.mlp_bias  # The shared MLP is then unlike the routed experts.
    experts = SquaredReluExperts(
        scope,
        hidden_size=latent_size or hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        shared_size=0 if is_apart else shared_size,
    )
    routing = Routing(
        config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        scale=float(config.routed_scaling_factor),
        sigmoid=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
        group_leaders=2,
    )
    router = Router(scope, routing, experts, correction_bias="gate.e_score_correction_bias", hidden_size=hidden_size)
    if is_apart:
        shared_mlp = SquaredReluMLP(scope / "shared_experts", hidden_size, shared_size, config.mlp_bias)
        if latent_size:
            return LatentMoE(scope, router, experts, shared_mlp, config.mlp_bias)
        experts.shared_mlp = shared_mlp
    return FusedMoE(router, experts)
