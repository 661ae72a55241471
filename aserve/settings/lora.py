"""The adapters that a start names, in the spellings of SGLang and vLLM."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from aserve.errors import StartError
from aserve.settings.convert import convert


class StartAdapter(NamedTuple):
    name: str
    path: str
    pinned: bool = False


def adapters_as_text(given: object) -> object:
    """Python callers and YAML files may also give a dict from names to paths, or objects in a list."""
    if isinstance(given, Mapping):
        given = [{"name": name, "path": path} for name, path in given.items()]
    if not isinstance(given, list | tuple):
        return given
    return [json.dumps(dict(item), default=str) if isinstance(item, Mapping) else item for item in given] or None


def parse_adapter(text: str) -> StartAdapter:
    """NAME=PATH, a path that is also the name, or a JSON object."""
    if (entries := convert(text, Mapping)) is None:
        name, separator, path = text.partition("=")
        entries = {"name": name, "path": path if separator else name}
    name, path = (convert(entries.get(f"lora_{key}", entries.get(key)), str) for key in ("name", "path"))
    pinned = convert(entries.get("pinned", False), bool)
    unknown = entries.keys() - {"name", "path", "lora_name", "lora_path", "pinned", "base_model_name"}
    if not name or not path or pinned is None or unknown:
        raise StartError(f"--lora-paths takes NAME=PATH, or JSON with lora_name, lora_path and pinned, not {text!r}.")
    return StartAdapter(name, path, pinned)
