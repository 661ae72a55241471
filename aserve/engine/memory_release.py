"""Gives memory back while the engine sleeps. Tensors keep their identity and their views, and only lose their bytes."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class ReleasableMemory:
    def __init__(self, keeps_contents: bool) -> None:
        """Contents wait in host memory. Without them, the tensors come back as zeros."""
        self._keeps_contents = keeps_contents
        self._released: list[tuple[UntypedStorage, int, Tensor | None]] = []

    def release(self, tensors: Iterable[Tensor]) -> None:
        storages = {storage.data_ptr(): storage for storage in map(Tensor.untyped_storage, tensors) if storage.nbytes()}
        for storage in storages.values():
            backup = _as_bytes(storage).to("cpu", copy=True) if self._keeps_contents else None
            self._released.append((storage, storage.nbytes(), backup))
            storage.resize_(0)

    def resume(self) -> None:
        """If the device's memory runs out on the way, a later call goes on from there."""
        while self._released:
            storage, size, backup = self._released[-1]
            storage.resize_(size)
            if backup is not None:
                _as_bytes(storage).copy_(backup)
            elif storage.device.type == "cuda":  # As `allocate_pool` does.
                _as_bytes(storage).zero_()
            self._released.pop()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
