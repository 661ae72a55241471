"""Sources of tensors: a checkpoint's files, or random numbers."""

import re
from contextlib import ExitStack

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.models.checkpoint import Checkpoint
from aserve.models.files import open_weights

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # Of trainers.
_BARE = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")  # A model that was saved without its head has no prefix.
_DRAFT_MARK = "eh_proj.weight"  # Only a multi-token prediction layer has it.


class RandomWeights:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, out: Tensor) -> None:
        if self._generator is None:
            return
        if name.endswith("bias"):  # A router's would outweigh such small scores and send all tokens the same way.
            out.zero_()
        else:
            out.uniform_(-1e-3, 1e-3, generator=self._generator)


class StoredWeights(ExitStack):
    """Reads each tensor when a layer asks for it, and knows which were never asked for."""

    def __init__(self, checkpoint: Checkpoint, load_format: str) -> None:
        super().__init__()
        with ExitStack() as files:
            self._readers = open_weights(checkpoint, load_format, files)
            self.push(files.pop_all())
        self._stored_names = {_BARE.sub("model.", _WRAPPERS.sub("", name)): name for name in self._readers}
        self._unread = set(self._stored_names)

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def read(self, name: str, out: Tensor) -> None:
        if name not in self._stored_names:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        stored_name = self._stored_names[name]
        stored = self._readers[stored_name](stored_name)
        if not stored.is_floating_point() or stored.element_size() < 2:
            raise StartError(f"The tensor {name} is quantized ({stored.dtype}), which is not supported.")
        if stored.shape != out.shape:
            raise StartError(
                f"The tensor {name} has the shape {list(stored.shape)}, but the config needs {list(out.shape)}."
            )
        out.copy_(stored)
        self._unread.discard(name)

    def check_all_read(self) -> None:
        drafts = tuple(name.removesuffix(_DRAFT_MARK) for name in self._unread if name.endswith(f".{_DRAFT_MARK}"))
        unread = sorted(name for name in self._unread if not name.startswith(drafts) and ".rotary_emb." not in name)
        if unread:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise StartError(f"The checkpoint holds {unread[0]}{more}, for which its config has no place.")
