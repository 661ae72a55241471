"""Whether a checkpoint runs on transformers' modules, on which of them, and which settings that rules out."""

from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING

from aserve.checkpoint.auto_config import is_causal_lm, read_auto_config
from aserve.checkpoint.config import check_generates_text, check_is_causal
from aserve.checkpoint.folder import Checkpoint, find_folder
from aserve.errors import StartError, first_line
from aserve.layers.rope import trained_context
from aserve.settings.engine import EngineSettings

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}


@dataclass
class Fallback:
    model_class: Any
    config: Any  # transformers' own reading of the text model's config.
    token_bytes: int = 0  # An estimate of a token's activations, once the model has been built.
    eager_cause: str = ""  # Why no step is captured, as a clause. The start's self-check may still find a cause.

    def refusal(self, cause: str) -> StartError:
        return StartError(f"{self.model_class.__name__} cannot run through the transformers fallback, because {cause}.")

    @property
    def longest_context(self) -> int:
        """Beyond it transformers picks RoPE's frequencies by a step's last position, which may be another request's."""
        config = self.config
        if not (longest := getattr(config, "max_position_embeddings", None)):
            raise self.refusal("its config states no max_position_embeddings")
        rope = getattr(config, "rope_parameters", None) or {}
        if "rope_type" in rope:
            longest = trained_context(config)
        for own in (rope, *rope.values()):  # There may be one for each type of layer.
            if isinstance(own, dict) and own.get("rope_type") == "longrope":
                longest = min(longest, own.get("original_max_position_embeddings") or longest)
        return longest


def uses_fallback(settings: EngineSettings, checkpoint: Checkpoint) -> bool:
    return settings.model_impl == "transformers" or not checkpoint.is_native


def choose_fallback(settings: EngineSettings, checkpoint: Checkpoint) -> Fallback | None:
    """None if aserve's own code runs the model."""
    if not uses_fallback(settings, checkpoint):
        return None
    if settings.model_impl == "native":
        raise StartError(
            f"aserve has no code of its own for a {checkpoint.stored_config['model_type']}; drop --model-impl native."
        )
    _check_settings(settings, checkpoint)
    fallback = _find_modules(settings, checkpoint)
    config = fallback.config
    if (checkpoint.config.architectures or [None])[0] != fallback.model_class.__name__:
        check_generates_text(checkpoint.config)
    check_is_causal(config)
    if getattr(config, "is_encoder_decoder", False):
        raise fallback.refusal("it is the decoder of a model that needs its encoder")
    if getattr(fallback.model_class, "_is_stateful", False):
        raise fallback.refusal("it keeps state other than keys and values")
    if other := sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        raise fallback.refusal(f"its {other[0]} layers are neither full nor sliding attention")
    return fallback


def _check_settings(settings: EngineSettings, checkpoint: Checkpoint) -> None:
    algorithm = settings.speculative_algorithm
    unsupported = {
        "a model that pools": checkpoint.pooling,
        "a quantized checkpoint": any(
            entries.get(name)
            for entries in (checkpoint.stored_config, vars(checkpoint.config), settings.hf_overrides or {})
            for name in ("quantization_config", "compression_config")
        ),
        "--quantization": settings.quantization,
        "--enable-lora": settings.has_lora,
        "--tp": settings.tp_size > 1,
        "--enable-torch-compile": settings.enable_torch_compile,
        f"--speculative-algorithm {algorithm}": algorithm not in (None, "NGRAM", "STANDALONE"),
    }
    for what, is_given in unsupported.items():
        if is_given:
            raise StartError(f"This model runs through the transformers fallback, which does not support {what}.")


def _find_modules(settings: EngineSettings, checkpoint: Checkpoint) -> Fallback:
    """A checkpoint's own code runs only for a type that transformers lacks."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    stored, folder, overrides = checkpoint.stored_config, checkpoint.folder, settings.hf_overrides or {}
    model_type = stored["model_type"]
    if model_type in CONFIG_MAPPING:
        whole, text = read_auto_config(folder, stored, overrides)
        known = [config for config in (text, whole) if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING]
        if known:
            return Fallback(MODEL_FOR_CAUSAL_LM_MAPPING[type(known[0])], text)
    if not is_causal_lm(stored):
        raise StartError(f"transformers has no causal language model for a {model_type}; drop --model-impl.")
    if not settings.trust_remote_code:
        raise StartError(f"Only the checkpoint's own code knows a {model_type}; pass --trust-remote-code to run it.")
    find_folder(checkpoint.name, checkpoint.revision, ["*.py"])
    _, text = read_auto_config(folder, stored, overrides, trust_remote_code=True)
    try:
        return Fallback(get_class_from_dynamic_module(stored["auto_map"]["AutoModelForCausalLM"], folder), text)
    except Exception as error:
        raise StartError(f"The checkpoint's own code cannot be imported ({first_line(error)}).") from error
