"""The table of supported model types."""

from collections.abc import Callable
from typing import Any

from aserve.errors import StartError
from aserve.layers.scope import Scope
from aserve.models import gemma2, llama, phi3
from aserve.models.decoder import Decoder

_FAMILIES: dict[str, Callable[[Scope, Any], Decoder]] = {
    "gemma2": gemma2.gemma2,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "phi3": phi3.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
}


def find_family(config: Any) -> Callable[[Scope, Any], Decoder]:
    if config.model_type not in _FAMILIES:
        raise StartError(f"The model type {config.model_type!r} is not supported; aserve runs {', '.join(_FAMILIES)}.")
    if quantization := getattr(config, "quantization_config", None):
        method = quantization.get("quant_method")
        raise StartError(f"The checkpoint is quantized ({method}), which is not supported; use its float version.")
    return _FAMILIES[config.model_type]
