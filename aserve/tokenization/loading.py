"""Loads a tokenizer with `AutoTokenizer`, unless it is a plain tokenizer.json, which that would parse twice.

The second parse holds the GIL for almost a second with a vocabulary like Llama 3's, while the engine thread starts.
"""

import logging
from pathlib import Path
from typing import Any

import orjson
from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

from aserve.errors import first_line

logger = logging.getLogger(__name__)

_FILES_WITH_BOS = ("tokenizer.model", "tekken.json")  # They cannot say so, but their models expect one.
_TEKKEN_ENDS = {"bos_token": "<s>", "eos_token": "</s>"}


class _PlainTokenizer(TokenizersBackend):
    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **arguments: Any) -> dict[str, Any]:
        """Leaves the file to the constructor, which would parse a tokenizer read here again in order to copy it."""
        return arguments


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if _is_plain(folder):
        return _PlainTokenizer.from_pretrained(str(folder))
    arguments: dict[str, Any] = {}
    if (folder / "tekken.json").exists():
        # With mistral_common installed, transformers would pick a wrapper of it, which has no template or added tokens.
        arguments = {"mistral_format": False} | ({} if (folder / "tokenizer_config.json").exists() else _TEKKEN_ENDS)
    try:
        return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code, **arguments)
    except ImportError as error:
        if not (trust_remote_code and (folder / "tokenizer.json").is_file()):
            raise
        logger.warning("Using tokenizer.json, since the tokenizer's own code cannot be imported: %s", first_line(error))
        return _PlainTokenizer.from_pretrained(str(folder))


def honour_special_token_flags(tokenizer: Any, folder: Path) -> None:
    """transformers 5 drops `add_bos_token` and `add_eos_token` if there is a tokenizer.json, which may add neither."""
    if not isinstance(tokenizer, TokenizersBackend):
        return
    config, ids = _read(folder / "tokenizer_config.json"), tokenizer.encode("a")
    if not (folder / "tokenizer.json").exists() and any((folder / name).exists() for name in _FILES_WITH_BOS):
        config.setdefault("add_bos_token", True)
    now = {"bos": ids[:1] == [tokenizer.bos_token_id], "eos": ids[-1:] == [tokenizer.eos_token_id]}
    flags = {end: config.get(f"add_{end}_token") for end in now if getattr(tokenizer, f"{end}_token") is not None}
    if (wanted := now | {end: flag for end, flag in flags.items() if isinstance(flag, bool)}) != now:
        for end, flag in wanted.items():
            setattr(tokenizer, f"add_{end}_token", flag)


def adopt_processor_template(tokenizer: Any, folder: Path) -> None:
    """A model that sees may have its template only in the file that transformers' processors read."""
    if not getattr(tokenizer, "chat_template", None):
        template = _read(folder / "chat_template.json").get("chat_template")
        tokenizer.chat_template = template if isinstance(template, str) else None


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
