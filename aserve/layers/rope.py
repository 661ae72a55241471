"""The table of rotary cosines and sines, for each published way of scaling them."""

import logging
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.layers.scope import Scope

logger = logging.getLogger(__name__)


def trained_context(config: Any) -> int:
    """The default context. People add YaRN or linear scaling to a config without raising its stated maximum."""
    rope = config.rope_parameters
    if rope.get("rope_type") in ("yarn", "linear") and rope.get("factor"):
        return max(config.max_position_embeddings, int(_original_context(config) * rope["factor"]))
    return config.max_position_embeddings


def longest_context(config: Any) -> int:
    """Dynamic scaling reaches beyond the default context, but only on request, since that changes short prompts too."""
    rope = config.rope_parameters
    factor = rope.get("factor") or 1.0 if rope.get("rope_type") == "dynamic" else 1.0
    return max(trained_context(config), int(config.max_position_embeddings * factor))


def yarn_score_scale(config: Any) -> float:
    """Latent attention applies YaRN's magnitude to whole scores, since only a part of each key rotates."""
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _yarn_mscale(_scaling_factor(config), rope["mscale_all_dim"]) ** 2


def rope_cache(scope: Scope, config: Any, head_dim: int, allow_partial: bool = False) -> Tensor:
    """[positions, rotary_dim] in float32: cosines, then sines.

    `allow_partial` is for a family whose own code can leave a part of each head unrotated.
    """
    rope = config.rope_parameters
    rotary_dim = int(head_dim * (rope.get("partial_rotary_factor") or 1.0))
    rotating_pairs = rotary_dim // 2
    if rope.get("rope_type") == "proportional":  # Pairs span the whole head, and the slowest of them stand still.
        rotary_dim = head_dim
    if rotary_dim != head_dim and not allow_partial:
        raise StartError(f"The config has a partial_rotary_factor, but a {config.model_type} rotates whole heads.")
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise StartError(f"The config would rotate {rotary_dim} of a head's {head_dim} values, but RoPE turns pairs.")
    inv_freq = 1.0 / rope["rope_theta"] ** (
        torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
    )
    mscale = 1.0
    match rope.get("rope_type", "default"):
        case "default":
            pass
        case "dynamic":
            inv_freq = _dynamic(config, inv_freq, scope)
        case "linear":
            inv_freq /= rope["factor"]
        case "proportional":
            inv_freq /= rope.get("factor") or 1.0
            inv_freq[rotating_pairs:] = 0
        case "llama3":
            turns = _original_context(config) * inv_freq / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            inv_freq = torch.lerp(inv_freq / rope["factor"], inv_freq, kept.clamp(0, 1))
        case "yarn":
            inv_freq, mscale = _yarn(config, inv_freq)
        case "longrope":
            inv_freq, mscale = _longrope(config, inv_freq, scope)
        case unknown:
            raise StartError(f"The RoPE type {unknown!r} is not supported.")
    cos_sin_cache = torch.empty((scope.context_length, rotary_dim), dtype=torch.float32, device=scope.device)
    scope.on_finalize(partial(_fill, cos_sin_cache, inv_freq, mscale))
    return cos_sin_cache


def rope_caches_by_layer_type(scope: Scope, config: Any, head_dim_of: Callable[[int], int]) -> dict[str, Tensor]:
    """For a config whose `rope_parameters` has an entry for each type of layer. `head_dim_of` takes a layer's index."""
    caches = {}
    for layer_type in dict.fromkeys(config.layer_types):
        if not isinstance(rope := config.rope_parameters.get(layer_type), dict) or "rope_theta" not in rope:
            raise StartError(f"The config's rope_parameters lack a rope_theta for {layer_type}.")
        own = SimpleNamespace(
            rope_parameters=rope, model_type=config.model_type, max_position_embeddings=config.max_position_embeddings
        )
        caches[layer_type] = rope_cache(scope, own, head_dim_of(config.layer_types.index(layer_type)))
    return caches


def _fill(cos_sin_cache: Tensor, inv_freq: Tensor, mscale: float) -> None:
    positions = torch.arange(len(cos_sin_cache), dtype=torch.float32, device=cos_sin_cache.device)
    angles = torch.outer(positions, inv_freq.to(cos_sin_cache.device))
    torch.cat([angles.cos(), angles.sin()], dim=1, out=cos_sin_cache).mul_(mscale)


def _original_context(config: Any) -> int:
    return (
        getattr(config, "original_max_position_embeddings", None)
        or config.rope_parameters.get("original_max_position_embeddings")
        or config.max_position_embeddings
    )


def _scaling_factor(config: Any) -> float:
    return config.rope_parameters.get("factor") or config.max_position_embeddings / _original_context(config)


def _yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _dynamic(config: Any, inv_freq: Tensor, scope: Scope) -> Tensor:
    """The theta that transformers takes for a sequence as long as the context, so that cached keys never mix two."""
    trained, factor, pairs = config.max_position_embeddings, config.rope_parameters["factor"], len(inv_freq)
    if scope.context_length <= trained:
        return inv_freq
    notice = f"Dynamic RoPE is scaled for the whole context; --context-length {trained} or less leaves it unscaled."
    scope.on_finalize(partial(logger.info, notice))
    stretch = factor * scope.context_length / trained - (factor - 1)
    return inv_freq / stretch ** (torch.arange(pairs, device="cpu") / (pairs - 1))


def _yarn(config: Any, inv_freq: Tensor) -> tuple[Tensor, float]:
    rope, factor, pairs = config.rope_parameters, _scaling_factor(config), len(inv_freq)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(_original_context(config) / (2 * math.pi * times)) / math.log(rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, device="cpu") - low) / (high - low or 0.001)).clamp(0, 1)

    mscale = _yarn_mscale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale = _yarn_mscale(factor, rope["mscale"]) / _yarn_mscale(factor, rope["mscale_all_dim"])
    return torch.lerp(inv_freq, inv_freq / factor, stretched), rope.get("attention_factor") or mscale


def _longrope(config: Any, inv_freq: Tensor, scope: Scope) -> tuple[Tensor, float]:
    """One set of factors serves every request, so that cached keys never mix the two."""
    rope, factor, original = config.rope_parameters, _scaling_factor(config), _original_context(config)
    kind = "long" if scope.context_length > original else "short"
    factors = rope[f"{kind}_factor"]
    positive = isinstance(factors, list) and all(isinstance(entry, int | float) and entry > 0 for entry in factors)
    if not positive or len(factors) != len(inv_freq):
        raise StartError(f"LongRoPE's {kind}_factor must be a list of {len(inv_freq)} positive numbers.")
    if rope["long_factor"] != rope["short_factor"]:
        notice = f"LongRoPE uses its {kind} factors; --context-length {original} or less selects the short ones."
        scope.on_finalize(partial(logger.info, notice))  # Only a model that is really loaded says so.
    mscale = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return inv_freq / torch.tensor(factors, device="cpu"), rope.get("attention_factor") or mscale
