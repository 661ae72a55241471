"""A config as transformers itself reads it, for a model that runs on transformers' modules."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from aserve.checkpoint.overrides import apply_overrides
from aserve.errors import StartError, first_line

_WRAPPER_ENTRIES = ("architectures", "dtype", "eos_token_id", "tie_word_embeddings")  # They outrank the text model's.


def is_causal_lm(stored: Mapping[str, Any]) -> bool:
    """Whether transformers, or else the checkpoint's own code, has a causal language model for this config."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type, auto_map = stored["model_type"], stored.get("auto_map")
    if not isinstance(model_type, str):
        return False
    if model_type in CONFIG_MAPPING:
        return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return isinstance(auto_map, dict) and {"AutoConfig", "AutoModelForCausalLM"} <= auto_map.keys()


def read_auto_config(
    folder: Path, stored: Mapping[str, Any], overrides: Mapping[str, Any], trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """The whole config, and its text model's with the overrides. Untrusted, an unknown type is read as plain data."""
    model_type = stored["model_type"]
    is_known = model_type in CONFIG_MAPPING
    try:
        if is_known and "model_type" in overrides:
            whole = CONFIG_MAPPING[model_type].from_pretrained(folder)
        elif is_known or trust_remote_code:
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=not is_known)
        else:
            whole = PreTrainedConfig.from_dict(copy.deepcopy(dict(stored)))
        text = getattr(whole, "text_config", None)
        text = text if isinstance(text, PreTrainedConfig) else whole
        if overrides and type(text) is not PreTrainedConfig:
            entries = copy.deepcopy(dict(stored)) if text is whole else text.to_dict()
            text = type(text).from_dict(apply_overrides(entries, overrides, dir(text)))
    except StartError:
        raise
    except Exception as error:  # The config classes validate with errors of many types.
        raise StartError(f"transformers cannot read {folder / 'config.json'} ({first_line(error)}).") from error
    for name in _WRAPPER_ENTRIES if text is not whole else ():
        if stored.get(name) is not None and name not in overrides:
            setattr(text, name, getattr(whole, name))
    if type(getattr(text, "vocab_size", None)) is not int:
        raise StartError(f"{folder / 'config.json'} states no vocab_size, so it describes no model of text.")
    return whole, text
