"""Finds a checkpoint and reads everything in it except the weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from aserve.errors import StartError
from aserve.models.config import parse_config
from aserve.models.families import check_model_type

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # As the user gave it.
    revision: str | None
    folder: Path
    config: Any  # A transformers config, with its defaults filled in and its spellings unified.
    generation_config: Mapping[str, Any]

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """Those of the two config files. The tokenizer may name one more."""
        found: set[object] = set()
        for ids in (getattr(self.config, "eos_token_id", None), self.generation_config.get("eos_token_id")):
            found.update(ids if isinstance(ids, list) else [ids])
        return frozenset(token for token in found if isinstance(token, int) and 0 <= token < self.vocab_size)


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    folder = find_folder(name, revision)
    generation_file = folder / "generation_config.json"
    generation_config = read_json(generation_file) if generation_file.exists() else {}
    return Checkpoint(name, revision, folder, _read_config(folder / "config.json"), generation_config)


def find_folder(name: str, revision: str | None = None, patterns: list[str] | None = None) -> Path:
    """A local folder as it is, or a hub model's folder with its configs and tokenizer, or else `patterns`, fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartError(f"{name} is a file; name the folder that holds the checkpoint.")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns or _SMALL_FILES))
    except HFValidationError:
        raise StartError(f"The folder {name} does not exist.") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between releases.
        cause = str(error).strip().partition("\n")[0]
        raise StartError(f"{name} is not a folder, and the hub did not provide it: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, json detects byte-order marks and UTF-16.
    except OSError as error:
        raise StartError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content


def _read_config(path: Path) -> Any:
    if not path.exists() and path.with_name("adapter_config.json").exists():
        raise StartError(f"{path.parent} holds only an adapter; merge it into its base model first.")
    stored = read_json(path)
    check_model_type(stored.get("model_type"))
    return parse_config(stored, path)
