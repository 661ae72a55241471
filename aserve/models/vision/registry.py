"""The table of model types that see, and whether a checkpoint has all that seeing takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING

from aserve.checkpoint.files import list_tensors
from aserve.checkpoint.folder import Checkpoint, read_json
from aserve.checkpoint.tensors import tower_names
from aserve.errors import StartError, first_line
from aserve.models.fallback.choice import uses_fallback
from aserve.models.vision import gemma3, gemma4, idefics3, qwen
from aserve.models.vision.base import Vision
from aserve.settings.engine import EngineSettings

_FAMILIES: dict[str, type[Vision]] = {
    "gemma3": gemma3.Gemma3Vision,
    "gemma4": gemma4.Gemma4Vision,
    "gemma4_unified": gemma4.Gemma4UnifiedVision,
    "idefics3": idefics3.Idefics3Vision,
    **dict.fromkeys(qwen.TOWERS, qwen.QwenVision),
}
_QUANTIZED = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight", "scales")


class VisionChoice(NamedTuple):
    vision: Vision | None = None
    note: str = ""  # Why a multimodal checkpoint serves only text, as a clause.


def choose_vision(settings: EngineSettings, checkpoint: Checkpoint) -> VisionChoice:
    stored = read_json(checkpoint.folder / "config.json")
    model_type = (settings.hf_overrides or {}).get("model_type", stored.get("model_type"))
    family = _FAMILIES.get(model_type)
    if family is None:
        return VisionChoice(note=f"aserve has no vision tower for {model_type}" if "vision_config" in stored else "")
    if settings.language_model_only:
        return VisionChoice(note="--language-model-only is set")
    if uses_fallback(settings, checkpoint):
        return VisionChoice(note="the transformers fallback runs only the text model")
    if checkpoint.pooling:
        return VisionChoice(note="aserve pools only text")
    if not stored.get("vision_config"):
        return VisionChoice(note="the config has no vision_config")
    if (processor_config := _processor_config(checkpoint)) is None:
        return VisionChoice(note="the checkpoint has no preprocessor_config.json")
    if settings.load_format != "dummy" and (names := list_tensors(checkpoint)):
        if not (own := tower_names(names, family.prefixes)):
            return VisionChoice(note="the checkpoint has no vision weights")
        if any(name.endswith(_QUANTIZED) for name in own):
            return VisionChoice(note="the checkpoint's vision tower is quantized")
    try:
        config = CONFIG_MAPPING[model_type].from_dict(stored)
        config.text_config = checkpoint.config
        config.vision_config._attn_implementation = "sdpa"
        vision = family(config, _with_overrides(processor_config, settings.mm_processor_kwargs or {}))
    except Exception as error:  # transformers validates with errors of many types.
        raise unusable_tower(error) from error
    if vision.image_token_id >= checkpoint.vocab_size:
        return VisionChoice(note=f"the config's image token {vision.image_token_id} lies outside its vocabulary")
    return VisionChoice(vision)


def unused_processor_kwargs(settings: EngineSettings, vision: Vision) -> list[str]:
    return sorted((settings.mm_processor_kwargs or {}).keys() - vision.processor.valid_kwargs.__annotations__.keys())


def unusable_tower(error: Exception) -> StartError:
    return StartError(
        f"The vision tower or its image processor cannot run ({first_line(error).rstrip('.')}); correct their configs "
        "or --mm-processor-kwargs, or pass --language-model-only."
    )


def _processor_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """transformers 5 saves it within the processor's config, and earlier releases in a file of its own."""
    combined, own = checkpoint.folder / "processor_config.json", checkpoint.folder / "preprocessor_config.json"
    if combined.exists() and isinstance(nested := read_json(combined).get("image_processor"), dict):
        return nested
    return read_json(own) if own.exists() else None


def _with_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    outranked = ("min_pixels", "max_pixels") if "size" in overrides else ()  # Older names, which would win.
    kept = {name: value for name, value in stored.items() if value is not None and name not in outranked}
    return kept | dict(overrides)
