"""Loads a tokenizer as `AutoTokenizer` would, if possible without it: importing it can take seconds."""

from pathlib import Path
from typing import Any

import orjson
import transformers
from transformers import TokenizersBackend

_PLAIN = "TokenizersBackend"  # Takes tokenizer.json as it is. The other classes rebuild parts of it.
_REBUILDING = ("GPT2Tokenizer", "GemmaTokenizer", "LlamaTokenizer", "Qwen2Tokenizer")

# For some model types transformers overrules the class that the folder names, and for others it follows it.
_OVERRULED = {"qwen2": "Qwen2Tokenizer", **dict.fromkeys(("minicpm3", "mistral", "mixtral", "phi3"), _PLAIN)}
_FOLLOWED = ("gemma2", "llama", "qwen3", "qwen3_moe")
_FOLLOWED_IF_PLAIN = ("deepseek_v2", "deepseek_v3")


class _PlainTokenizer(TokenizersBackend):
    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **arguments: Any) -> dict[str, Any]:
        """Leaves the file to the constructor, which would parse a tokenizer read here a second time to copy it."""
        return arguments


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if name := _class_name(folder):
        return (_PlainTokenizer if name == _PLAIN else getattr(transformers, name)).from_pretrained(str(folder))
    return transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code)


def _class_name(folder: Path) -> str | None:
    """The class for this folder, or None unless that is beyond doubt."""
    config, settings = _read(folder / "config.json"), _read(folder / "tokenizer_config.json")
    named, model_type = settings.get("tokenizer_class"), str(config.get("model_type"))
    is_unusual = "auto_map" in settings or "model_name" in config or (folder / "tekken.json").exists()
    if is_unusual or not isinstance(named, str) or not (folder / "tokenizer.json").is_file():
        return None
    name = _PLAIN if named == "PreTrainedTokenizerFast" else named.removesuffix("Fast")
    if name not in (_PLAIN, *_REBUILDING):
        return None
    if model_type in _OVERRULED:
        return _OVERRULED[model_type]
    if name == "LlamaTokenizer" and "ByteLevel" in str(_read(folder / "tokenizer.json").get("decoder")):
        name = _PLAIN  # That class would drop every space. Older releases see this only in a few hub names.
    return name if model_type in _FOLLOWED or (model_type in _FOLLOWED_IF_PLAIN and name == _PLAIN) else None


def _read(path: Path) -> dict[str, Any]:
    try:
        content = orjson.loads(path.read_bytes())
    except (OSError, ValueError):  # `AutoTokenizer` then does without the file, or says what is wrong with it.
        return {}
    return content if isinstance(content, dict) else {}
