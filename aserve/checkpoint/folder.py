"""Finds a checkpoint and reads everything in it except the weights."""

import copy
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from aserve.checkpoint.auto_config import read_auto_config
from aserve.checkpoint.config import is_native_type, parse_config
from aserve.checkpoint.pooling import PoolingConfig
from aserve.errors import StartError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken"]
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_CONFIGS = {"config.json", "generation_config.json", *_QUANTIZATION_FILES}
_GGUF = "is in the GGUF format, which aserve does not read; name the model that it was converted from"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # As the user gave it.
    revision: str | None  # The commit that a hub model's name led to, so that all its files are of one. Else None.
    folder: Path
    config: Any  # A transformers config, with its defaults filled in and its spellings unified.
    stored_config: Mapping[str, Any]  # All of config.json, without overrides. A wrapper describes its towers here.
    generation_config: Mapping[str, Any]
    eos_token_ids: frozenset[int]  # Those of the two config files. The tokenizer may name one more.
    pooling: PoolingConfig | None = None  # None for a model that generates.
    is_native: bool = True  # Otherwise only the transformers fallback can run it.

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def has_only_configs(self) -> bool:
        """Such a folder is enough to plan with."""
        return self.revision is None and {path.name for path in self.folder.glob("[!.]*")} <= _CONFIGS

    @property
    def needs_download(self) -> bool:
        """Whether a hub model's weights, or some of them, are still to be fetched."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            index = self.folder / f"{name}.index.json"
            shards = read_json(index).get("weight_map") if self.revision and index.exists() else None
            files = set(map(str, shards.values())) if isinstance(shards, dict) else {name}
            if all((self.folder / file).exists() for file in files):
                return False
        return self.revision is not None


def read_checkpoint(
    name: str, revision: str | None, model_types: Collection[str], overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    """`model_types` are those that aserve has code for."""
    folder = find_folder(name, revision)
    config_file, generation_file = folder / "config.json", folder / "generation_config.json"
    stored = _read_config(name, config_file, overrides or {})
    if is_native := is_native_type(stored, model_types):
        config = parse_config(copy.deepcopy(stored), config_file, overrides)  # Config classes edit what they are given.
    else:
        _, config = read_auto_config(folder, stored, overrides or {})
    generation_config = read_json(generation_file) if os.path.lexists(generation_file) else {}
    ends = _token_ids(getattr(config, "eos_token_id", None), config_file)
    ends += _token_ids(generation_config.get("eos_token_id"), generation_file)
    known_ends = frozenset(token for token in ends if 0 <= token < config.vocab_size)
    commit = None if folder == Path(os.path.expanduser(name)) else folder.name  # The hub's cache names a folder so.
    return Checkpoint(name, commit, folder, config, stored, generation_config, known_ends, is_native=is_native)


def find_folder(name: str, revision: str | None = None, patterns: list[str] | None = None) -> Path:
    """A local folder as it is, or a hub model's folder with its configs and tokenizer, or else `patterns`, fetched."""
    path = Path(os.path.expanduser(name))  # Unlike Path's own, this accepts a user who does not exist.
    try:
        if path.is_dir():
            os.stat(f"{path}/.")  # This takes the right to enter it.
            return path
        if name.lower().endswith(".gguf"):
            raise StartError(f"{name} {_GGUF}.")
        if path.exists():
            raise StartError(f"{name} is a file; name the folder that holds the checkpoint.")
    except OSError as error:
        if path.is_absolute() or os.path.lexists(path):  # Otherwise it may be only the working folder that is closed.
            raise unreadable(path, error) from error
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns or _SMALL_FILES))
    except HFValidationError:
        problem = f"{name} {_GGUF}" if "gguf" in name.lower() else f"The folder {name} does not exist"
        raise StartError(f"{problem}.") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between releases.
        raise StartError(_hub_refusal(name, revision, error)) from error


def _hub_refusal(name: str, revision: str | None, error: BaseException) -> str:
    for cause in (error, error.__cause__):
        if isinstance(cause, GatedRepoError):
            return (
                f"{name} is gated; accept its terms on its page of the hub, then set HF_TOKEN or run `hf auth login`."
            )
        if isinstance(cause, RepositoryNotFoundError):
            return f"{name} is neither a folder nor a model on the hub; if it is private, set HF_TOKEN."
        if isinstance(cause, RevisionNotFoundError):
            return f"{name} has no revision {revision!r} on the hub."
    return f"{name} is not a folder, and the hub did not provide it: " + str(error).strip().partition("\n")[0]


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


def _read_config(name: str, path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not path.exists():
        if path.with_name("adapter_config.json").exists():
            raise StartError(f"{path.parent} holds only an adapter; name it in --lora-paths, beside its base model.")
        if any(path.parent.glob("*.gguf")) or name.lower().endswith("-gguf"):
            raise StartError(f"{name} {_GGUF}.")
        if path.with_name("params.json").exists():
            raise StartError(f"{name} has params.json but no config.json; name a copy in the format of transformers.")
    stored = read_json(path)
    stored["model_type"] = overrides.get("model_type", stored.get("model_type"))
    for file_name, method in _QUANTIZATION_FILES.items():
        if not stored.get("quantization_config") and (file := path.with_name(file_name)).exists():
            entries = read_json(file)
            entries = entries["quantization"] if isinstance(entries.get("quantization"), dict) else entries
            stored["quantization_config"] = {"quant_method": method, **entries}
    return stored
