"""What the engine's settings mean for a pooling model, and which of them it refuses."""

from typing import Any

from aserve.checkpoint.pooling import PoolingConfig
from aserve.errors import StartError
from aserve.settings.engine import EngineSettings

_LEAST_STEP_TOKENS = 1024  # On a CPU, smaller products are slower, and larger activations leave its caches.


def check_pooling_settings(settings: EngineSettings, config: Any, pooling: PoolingConfig, on_gpu: bool) -> None:
    refused: list[tuple[str, object, str]] = [
        ("--tp", settings.tp_size > 1, "a pooling model runs on one device"),
        ("--enable-lora", settings.has_lora, "a pooling model takes no adapters"),
        ("--speculative-algorithm", settings.speculative_algorithm, "a pooling model has no decodes"),
        ("--enable-torch-compile", settings.enable_torch_compile, "it compiles decodes, and a pooling model has none"),
    ]
    if pooling.is_encoder:
        if getattr(config, "quantization_config", None):
            raise StartError("The checkpoint is quantized, but aserve runs encoders only with float weights.")
        backend = "triton" if on_gpu else "torch"
        refused += [
            ("--quantization", settings.quantization, "encoders run only with float weights"),
            ("--kv-cache-dtype", settings.kv_cache_dtype != "auto", "an encoder has no KV pool"),
            ("--kv-cache-memory-bytes", settings.kv_cache_memory_bytes, "an encoder has no KV pool"),
            (
                "--attention-backend",
                settings.attention_backend not in ("auto", backend),
                f"this encoder uses {backend}",
            ),
        ]
    for flag, is_given, cause in refused:
        if is_given:
            raise StartError(f"{flag} is refused, because {cause}; drop it.")


def encoder_step_tokens(settings: EngineSettings, budget: int, context_length: int) -> int:
    """`budget` is what a decoder would get."""
    if settings.chunked_prefill_size is None:
        return max(budget, context_length, _LEAST_STEP_TOKENS)
    if budget < context_length:
        raise StartError(
            f"An encoder takes a whole input in one step; raise --chunked-prefill-size to {context_length}, or lower "
            "--context-length."
        )
    return budget
