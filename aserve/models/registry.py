"""The table of supported model types."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from aserve.checkpoint.config import check_generates_text, check_is_causal
from aserve.checkpoint.folder import Checkpoint, read_checkpoint
from aserve.checkpoint.pooling import read_pooling
from aserve.errors import StartError
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder
from aserve.models.families import (
    deepseek,
    deepseek_v32,
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    minicpm3,
    minimax_m2,
    ministral3,
    mixtral,
    nemotron_h,
    phi3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from aserve.models.pooling import bert, modernbert
from aserve.models.pooling.encoder import EncoderFamily
from aserve.settings.engine import EngineSettings

_FAMILIES: dict[str, Callable[[Scope, Any], Decoder]] = {
    "deepseek_v2": deepseek.deepseek,
    "deepseek_v3": deepseek.deepseek,
    "deepseek_v32": deepseek_v32.deepseek_v32,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "glm4_moe": glm4_moe.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "glm_moe_dsa": deepseek_v32.deepseek_v32,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite4,
    "llama": llama.llama,
    "minicpm3": minicpm3.minicpm3,
    "minimax_m2": minimax_m2.minimax_m2,
    "ministral3": ministral3.ministral3,
    "mistral": llama.mistral,
    "mixtral": mixtral.mixtral,
    "nemotron_h": nemotron_h.nemotron_h,
    "phi3": phi3.phi3,
    "qwen2": llama.qwen2,
    "qwen2_5_vl_text": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen3_moe.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_5,
    "qwen3_vl_moe_text": qwen3_moe.qwen3_moe,
    "qwen3_vl_text": llama.qwen3,
    "smollm3": smollm3.smollm3,
}
ENCODERS: dict[str, EncoderFamily] = {
    "bert": bert.BERT,
    "modernbert": modernbert.MODERNBERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.ROBERTA,
}


def open_served_checkpoint(settings: EngineSettings) -> Checkpoint:
    return open_checkpoint(settings.model, settings.revision, settings.hf_overrides, settings.runner)


def open_checkpoint(
    name: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None, runner: str = "auto"
) -> Checkpoint:
    checkpoint = read_checkpoint(name, revision, [*_FAMILIES, *ENCODERS], overrides)
    is_encoder = checkpoint.config.model_type in ENCODERS
    has_causal_head = (checkpoint.config.architectures or [""])[0].endswith(("ForCausalLM", "LMHeadModel"))
    if is_encoder and has_causal_head and getattr(checkpoint.config, "is_decoder", False):
        checkpoint = replace(checkpoint, is_native=False)
    if not checkpoint.is_native:  # The fallback only generates.
        if runner == "pooling" or (runner == "auto" and (checkpoint.folder / "modules.json").exists()):
            raise StartError(f"aserve has no code of its own for a {checkpoint.config.model_type}, so it cannot pool.")
        return checkpoint
    return replace(checkpoint, pooling=read_pooling(checkpoint.folder, checkpoint.config, is_encoder, runner))


def find_family(config: Any) -> Callable[[Scope, Any], Decoder]:
    """For a model that is to generate."""
    check_generates_text(config)
    return find_decoder(config)


def find_decoder(config: Any) -> Callable[[Scope, Any], Decoder]:
    if config.model_type in ENCODERS:
        raise StartError(f"A {config.model_type} is an encoder, which cannot generate.")
    check_is_causal(config)
    return _FAMILIES[config.model_type]
