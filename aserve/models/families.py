"""The table of supported model types."""

from collections.abc import Callable
from typing import Any

from aserve.errors import StartError
from aserve.layers.scope import Scope
from aserve.models import deepseek, gemma2, llama, minicpm3, mixtral, phi3, qwen3_moe
from aserve.models.config import check_generates_text
from aserve.models.decoder import Decoder

_FAMILIES: dict[str, Callable[[Scope, Any], Decoder]] = {
    "deepseek_v2": deepseek.deepseek,
    "deepseek_v3": deepseek.deepseek,
    "gemma2": gemma2.gemma2,
    "llama": llama.llama,
    "minicpm3": minicpm3.minicpm3,
    "mistral": llama.mistral,
    "mixtral": mixtral.mixtral,
    "phi3": phi3.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": qwen3_moe.qwen3_moe,
}


def check_model_type(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise StartError(
            f"The config's model_type {model_type!r} is not supported; aserve runs {', '.join(_FAMILIES)}."
        )


def find_family(config: Any) -> Callable[[Scope, Any], Decoder]:
    check_generates_text(config)
    return _FAMILIES[config.model_type]
