"""Loads a tokenizer with `AutoTokenizer`, unless it is a plain tokenizer.json, which that would parse twice.

The second parse holds the GIL for almost a second with a vocabulary like Llama 3's, while the engine thread starts.
"""

from pathlib import Path
from typing import Any

import orjson
from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)


class _PlainTokenizer(TokenizersBackend):
    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **arguments: Any) -> dict[str, Any]:
        """Leaves the file to the constructor, which would parse a tokenizer read here again in order to copy it."""
        return arguments


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if _is_plain(folder):
        return _PlainTokenizer.from_pretrained(str(folder))
    return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code)


def _is_plain(folder: Path) -> bool:
    """Whether tokenizer.json is to be taken as it is. A family's own tokenizer class rebuilds parts of it."""
    config, tokenizer_config = _read(folder / "config.json"), _read(folder / "tokenizer_config.json")
    has_own_rules = "auto_map" in tokenizer_config or "model_name" in config or (folder / "tekken.json").exists()
    class_name = tokenizer_config.get("tokenizer_class")
    if has_own_rules or not class_name or not (folder / "tokenizer.json").is_file():
        return False
    if (model_type := str(config.get("model_type"))) in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        class_name = TOKENIZER_MAPPING_NAMES[model_type]
    if class_name in ("LlamaTokenizer", "LlamaTokenizerFast"):
        # That class drops every space of a byte-level vocabulary, and transformers 5.17 does not notice.
        return "ByteLevel" in str(_read(folder / "tokenizer.json").get("decoder"))
    return class_name in ("TokenizersBackend", "PreTrainedTokenizerFast")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = orjson.loads(path.read_bytes())
    except (OSError, ValueError):  # `AutoTokenizer` then does without the file, or says what is wrong with it.
        return {}
    return content if isinstance(content, dict) else {}
