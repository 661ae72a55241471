"""The table of supported model types."""

from collections.abc import Callable, Mapping
from typing import Any

from aserve.checkpoint.config import check_generates_text
from aserve.checkpoint.folder import Checkpoint, read_checkpoint
from aserve.layers.scope import Scope
from aserve.models.decoder import Decoder
from aserve.models.families import deepseek, gemma, gemma4, gpt_oss, llama, minicpm3, mixtral, phi3, qwen3_5, qwen3_moe

_FAMILIES: dict[str, Callable[[Scope, Any], Decoder]] = {
    "deepseek_v2": deepseek.deepseek,
    "deepseek_v3": deepseek.deepseek,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
    "llama": llama.llama,
    "minicpm3": minicpm3.minicpm3,
    "mistral": llama.mistral,
    "mixtral": mixtral.mixtral,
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
}


def open_checkpoint(name: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    return read_checkpoint(name, revision, _FAMILIES, overrides)


def find_family(config: Any) -> Callable[[Scope, Any], Decoder]:
    check_generates_text(config)
    return _FAMILIES[config.model_type]
