"""Finds a checkpoint and reads everything in it except the weights."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from aserve.checkpoint.config import parse_config
from aserve.errors import StartError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # As the user gave it.
    revision: str | None
    folder: Path
    config: Any  # A transformers config, with its defaults filled in and its spellings unified.
    generation_config: Mapping[str, Any]
    eos_token_ids: frozenset[int]  # Those of the two config files. The tokenizer may name one more.

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size


def read_checkpoint(name: str, revision: str | None, model_types: Collection[str]) -> Checkpoint:
    """A config of a type outside `model_types` is refused before it is parsed."""
    folder = find_folder(name, revision)
    config_file, generation_file = folder / "config.json", folder / "generation_config.json"
    config = _read_config(config_file, model_types)
    generation_config = read_json(generation_file) if os.path.lexists(generation_file) else {}
    ends = _token_ids(getattr(config, "eos_token_id", None), config_file)
    ends += _token_ids(generation_config.get("eos_token_id"), generation_file)
    known_ends = frozenset(token for token in ends if 0 <= token < config.vocab_size)
    return Checkpoint(name, revision, folder, config, generation_config, known_ends)


def find_folder(name: str, revision: str | None = None, patterns: list[str] | None = None) -> Path:
    """A local folder as it is, or a hub model's folder with its configs and tokenizer, or else `patterns`, fetched."""
    path = Path(os.path.expanduser(name))  # Unlike Path's own, this accepts a user who does not exist.
    try:
        if path.is_dir():
            os.stat(f"{path}/.")  # This takes the right to enter it.
            return path
        if path.exists():
            raise StartError(f"{name} is a file; name the folder that holds the checkpoint.")
    except OSError as error:
        if path.is_absolute() or os.path.lexists(path):  # Otherwise it may be only the working folder that is closed.
            raise unreadable(path, error) from error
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
        raise unreadable(path, error) from error
    except ValueError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content


def unreadable(path: Path, error: OSError) -> StartError:
    """A container's user and mounts are the usual causes."""
    if isinstance(error, FileNotFoundError) and path.is_symlink():
        return StartError(
            f"{path} is a link to {path.readlink()}, which is missing; copy or mount the files themselves."
        )
    whom = f" to the user {os.geteuid()}" if isinstance(error, PermissionError) else ""
    return StartError(f"{path} cannot be read: {error.strerror or error}{whom}.")


def _token_ids(stored: Any, path: Path) -> list[int]:
    ids = [token for token in (stored if isinstance(stored, list) else [stored]) if token is not None]
    if not all(type(token) is int or (type(token) is float and token.is_integer()) for token in ids):
        raise StartError(f"{path} has eos_token_id {stored!r}, but it must be a whole number or a list of them.")
    return list(map(int, ids))


def _read_config(path: Path, model_types: Collection[str]) -> Any:
    if not path.exists() and path.with_name("adapter_config.json").exists():
        raise StartError(f"{path.parent} holds only an adapter; merge it into its base model first.")
    stored = read_json(path)
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in model_types:
        raise StartError(
            f"The config's model_type {model_type!r} is not supported; aserve runs {', '.join(model_types)}."
        )
    return parse_config(stored, path)
