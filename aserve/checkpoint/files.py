"""Picks one set of weight files from a checkpoint's folder, and memory-maps their tensors."""

import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from aserve.checkpoint.folder import Checkpoint, find_folder, read_json, unreadable
from aserve.errors import StartError

_FILE_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}


def map_weights(checkpoint: Checkpoint, load_format: str) -> dict[str, Tensor]:
    paths, index = _find_weights(checkpoint, load_format)
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in map_file(path).items():
            if index.get(name, path.name) != path.name:  # A stale copy.
                continue
            if name in tensors:
                raise StartError(f"The tensor {name} is in {path} and also in another shard.")
            tensors[name] = tensor
    return tensors


def map_module_weights(checkpoint: Checkpoint, module: str) -> dict[str, Tensor]:
    """Those of a sentence-transformers stage, which has a folder of its own."""
    for name in _FILE_NAMES.values():
        path = checkpoint.folder / module / name
        if checkpoint.revision and not path.exists():
            path = find_folder(checkpoint.name, checkpoint.revision, [f"{module}/{name}"]) / module / name
        if path.exists():
            return map_file(path)
    raise StartError(f"{checkpoint.name} holds no weights in {module}, which modules.json lists.")


def list_tensors(checkpoint: Checkpoint) -> list[str]:
    """The names that are known without a download. What is wrong with the files is left for loading to report."""
    for name in _FILE_NAMES.values():
        with suppress(StartError):
            whole, index = checkpoint.folder / name, checkpoint.folder / f"{name}.index.json"
            if index.exists() and not whole.exists():
                return list(_read_index(index))
            if paths := [whole] if whole.exists() else _unlisted_shards(checkpoint, name):
                return [tensor for path in paths for tensor in map_file(path)]
    return []


def _find_weights(checkpoint: Checkpoint, load_format: str) -> tuple[list[Path], dict[str, str]]:
    """The files, and the index that names each tensor's file if there is one. Only those files are downloaded."""

    def fetch(names: list[str]) -> list[Path]:
        folder = checkpoint.folder
        if not all((folder / name).exists() for name in names):
            folder = find_folder(checkpoint.name, checkpoint.revision, names)
        return [folder / name for name in names]

    wanted = list(_FILE_NAMES.values()) if load_format == "auto" else [_FILE_NAMES[load_format]]
    problem = None
    for name in wanted:
        index_path = checkpoint.folder / f"{name}.index.json"
        if (checkpoint.folder / name).exists() or not index_path.exists():
            if (whole := fetch([name]))[0].exists():
                return whole, {}
            if shards := _unlisted_shards(checkpoint, name):
                return shards, {}
            if whole[0].is_symlink():
                problem = problem or f"has {name} only as a link to {whole[0].readlink()}, which is missing"
            continue
        index = _read_index(index_path)
        shards = fetch(sorted(set(index.values())))
        missing = [shard.name for shard in shards if not shard.exists()]
        if not missing:
            return shards, index
        if (whole := fetch([name]))[0].exists():  # Saving again in one piece leaves the old index behind.
            return whole, {}
        problem = problem or f"lacks {missing[0]}, which {index_path.name} lists"
    problem = problem or f"holds no weights in {' or '.join(wanted)}, whole or in shards"
    raise StartError(f"{checkpoint.name} {problem}.")


def _unlisted_shards(checkpoint: Checkpoint, name: str) -> list[Path]:
    return sorted(checkpoint.folder.glob(name.replace(".", "-*-of-*.")))


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index or not all(map(_is_file_name, index.values())):
        raise StartError(f"{path} needs a weight_map from tensor names to files in the same folder.")
    return index


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def map_file(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as start:
            if start.read(24) == b"version https://git-lfs.":
                raise StartError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder.")
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        if not zipfile.is_zipfile(path):
            raise StartError(f"{path} cannot be read: it is cut short, or in the format of PyTorch before 1.6.")
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except StartError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise unreadable(path, error) from error
    except pickle.UnpicklingError as error:
        raise StartError(f"{path} holds more than tensors, and aserve runs no pickled code.") from error
    except Exception as error:  # Damaged files fail in many ways.
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise StartError(f"{path} cannot be read: {cause}.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise StartError(f"{path} must hold only tensors by name, as save_pretrained writes them.")
    return {name: tensor.detach() for name, tensor in tensors.items()}
