"""Sources of tensors: a checkpoint's files, or random numbers."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from aserve.errors import StartError
from aserve.models.checkpoint import Checkpoint, find_folder, read_json


class RandomWeights:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, out: Tensor) -> None:
        if self._generator is not None:
            out.uniform_(-1e-3, 1e-3, generator=self._generator)


class StoredWeights(ExitStack):
    """Reads each tensor when a layer asks for it, and knows which were never asked for."""

    def __init__(self, checkpoint: Checkpoint, load_format: str) -> None:
        super().__init__()
        self._readers: dict[str, Callable[[str], Tensor]] = {}
        for path in _weight_files(checkpoint):
            try:
                file = self.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise StartError(f"{path} cannot be read: {error}.") from error
            self._readers.update(dict.fromkeys(file.keys(), file.get_tensor))
        self._unread = set(self._readers)

    def has(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str, out: Tensor) -> None:
        if name not in self._readers:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        stored = self._readers[name](name)
        if stored.shape != out.shape:
            raise StartError(
                f"The tensor {name} has the shape {list(stored.shape)}, but the config needs {list(out.shape)}."
            )
        if not stored.is_floating_point() or stored.element_size() < 2:
            raise StartError(f"The tensor {name} is quantized ({stored.dtype}), which is not supported.")
        out.copy_(stored)
        self._unread.discard(name)

    def check_all_read(self) -> None:
        unread = sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq"))
        if unread:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise StartError(f"The checkpoint holds {unread[0]}{more}, for which its config has no place.")


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    index = checkpoint.folder / "model.safetensors.index.json"
    names = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]
    folder = find_folder(checkpoint.name, checkpoint.revision, names)
    return [folder / name for name in names]
