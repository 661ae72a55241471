"""The table of rotary cosines and sines, for each published way of scaling them."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.layers.scope import Scope

logger = logging.getLogger(__name__)


def trained_context(config: Any) -> int:
    rope = config.rope_parameters
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Users add YaRN without raising the stated maximum.
        return max(config.max_position_embeddings, int(_original_context(config) * rope["factor"]))
    return config.max_position_embeddings


def yarn_score_scale(config: Any) -> float:
    """Latent attention applies YaRN's magnitude to whole scores, since only a part of each key rotates."""
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _yarn_magnitude(_stretch(config), rope["mscale_all_dim"]) ** 2


def rope_cache(scope: Scope, config: Any, get_head_dim: int) -> Tensor:
    """[positions, rotated width] in float32: cosines, then sines."""
    rope = config.rope_parameters
    width = int(get_head_dim * (rope.get("partial_rotary_factor") or 1.0))
    if width % 2 or not 0 < width <= get_head_dim:
        raise StartError(f"The config would rotate {width} of a head's {get_head_dim} values, but RoPE turns pairs.")
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    magnitude = 1.0
    match rope.get("rope_type", "default"):
        case "default" | "dynamic":  # Dynamic scaling only acts beyond the trained context.
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            turns = _original_context(config) * frequencies / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1))
        case "yarn":
            frequencies, magnitude = _yarn(config, frequencies)
        case "longrope":
            frequencies, magnitude = _longrope(config, frequencies, scope)
        case unknown:
            raise StartError(f"The RoPE type {unknown!r} is not supported.")
    if scope.device.type == "meta":  # Arithmetic there would import torch's compiler, which takes seconds.
        return scope.empty(scope.context_length, width, dtype=torch.float32)
    positions = torch.arange(scope.context_length, dtype=torch.float32, device=scope.device)
    cos_sin_cache = torch.outer(positions, frequencies.to(scope.device))
    return torch.cat([cos_sin_cache.cos(), cos_sin_cache.sin()], dim=1).mul_(magnitude)


def _original_context(config: Any) -> int:
    return (
        getattr(config, "original_max_position_embeddings", None)
        or config.rope_parameters.get("original_max_position_embeddings")
        or config.max_position_embeddings
    )


def _stretch(config: Any) -> float:
    return config.rope_parameters.get("factor") or config.max_position_embeddings / _original_context(config)


def _yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _yarn(config: Any, frequencies: Tensor) -> tuple[Tensor, float]:
    rope, factor, pairs = config.rope_parameters, _stretch(config), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(_original_context(config) / (2 * math.pi * times)) / math.log(rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, device="cpu") - low) / (high - low or 0.001)).clamp(0, 1)

    magnitude = _yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = _yarn_magnitude(factor, rope["mscale"]) / _yarn_magnitude(factor, rope["mscale_all_dim"])
    return torch.lerp(frequencies, frequencies / factor, stretched), rope.get("attention_factor") or magnitude


def _longrope(config: Any, frequencies: Tensor, scope: Scope) -> tuple[Tensor, float]:
    """One set of factors serves every request, so that cached keys never mix the two."""
    rope, factor, original = config.rope_parameters, _stretch(config), _original_context(config)
    kind = "long" if scope.context_length > original else "short"
    factors = rope[f"{kind}_factor"]
    positive = isinstance(factors, list) and all(isinstance(entry, int | float) and entry > 0 for entry in factors)
    if not positive or len(factors) != len(frequencies):
        raise StartError(f"LongRoPE's {kind}_factor must be a list of {len(frequencies)} positive numbers.")
    if rope["long_factor"] != rope["short_factor"] and scope.device.type != "meta":
        logger.info("LongRoPE uses its %s factors; --context-length %d or less selects the short ones.", kind, original)
    magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return frequencies / torch.tensor(factors, device="cpu"), rope.get("attention_factor") or magnitude
