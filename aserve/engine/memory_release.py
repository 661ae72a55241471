"""Gives memory back while the engine sleeps. Tensors keep their identity and their views, and only lose their bytes."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

# A GPU's backups are pinned, which makes copying many times faster. torch rounds each pinned block up to a power of
# two, so whole tensors could take twice their size.
_PIECE_BYTES = 8 << 20


class ReleasableMemory:
    def __init__(self, keeps_contents: bool) -> None:
        """Contents wait in host memory. Without them, the tensors come back as zeros."""
        self._keeps_contents = keeps_contents
        self._released: list[tuple[UntypedStorage, int, list[Tensor]]] = []

    def release(self, tensors: Iterable[Tensor]) -> None:
        storages = {storage.data_ptr(): storage for storage in map(Tensor.untyped_storage, tensors) if storage.nbytes()}
        for storage in storages.values():
            pieces = _as_bytes(storage).split(_PIECE_BYTES) if self._keeps_contents else ()
            backup = [piece.to("cpu", non_blocking=True, copy=True) for piece in pieces]
            self._released.append((storage, storage.nbytes(), backup))
            storage.resize_(0)

    def resume(self) -> None:
        """If the device's memory runs out on the way, a later call goes on from there."""
        while self._released:
            storage, size, backup = self._released[-1]
            storage.resize_(size)
            if backup:
                for piece, saved in zip(_as_bytes(storage).split(_PIECE_BYTES), backup, strict=True):
                    piece.copy_(saved, non_blocking=True)
            elif storage.device.type == "cuda":  # As `allocate_pool` does.
                _as_bytes(storage).zero_()
            self._released.pop()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
