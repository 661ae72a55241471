"""Sources of tensors: a checkpoint's files, or random numbers."""

import re
from contextlib import ExitStack

import torch
from torch import Tensor

from aserve.checkpoint.files import list_tensors, open_weights
from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.quantization import is_scale
from aserve.errors import StartError
from aserve.layers.parallel import Shard

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # Of trainers.
_BARE = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")  # A model that was saved without its head has no prefix.
_DRAFT_MARK = "eh_proj.weight"  # Only a multi-token prediction layer has it.
_UNUSED = re.compile(r"\.rotary_emb\.|\.(input|k|v|kv)_scale$")  # Activations are always scaled as they come.


def stored_names(checkpoint: Checkpoint) -> set[str]:
    """Before loading; empty if the weights are not there yet."""
    return set(map(_usual_name, list_tensors(checkpoint)))


def _usual_name(name: str) -> str:
    return _BARE.sub("model.", _WRAPPERS.sub("", name))


class RandomWeights:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, out: Tensor, cut: Shard | None = None) -> None:
        if self._generator is None:
            return
        # A router's bias would outweigh such small scores and send all tokens the same way.
        if name.endswith("bias") or out.dtype == torch.int64:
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
        self._stored_names = {_usual_name(name): name for name in self._readers}
        self.names = self._stored_names.keys()
        self._unread = set(self._stored_names)

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def read(self, name: str, out: Tensor, cut: Shard | None = None) -> None:
        if name not in self._stored_names:
            raise StartError(f"The checkpoint lacks the tensor {name}.")
        stored_name = self._stored_names[name]
        stored = self._readers[stored_name](stored_name)
        if stored.dtype != out.dtype:
            _check_convertible(name, stored, out)
        shape = list(out.shape)
        if cut:
            shape[cut.dim] = cut.whole
        if is_scale(name):
            stored = _checked_scale(name, stored, shape)
        if list(stored.shape) != shape:
            raise StartError(f"The tensor {name} has the shape {list(stored.shape)}, but the config needs {shape}.")
        if cut is None or cut.size == cut.whole:
            out.copy_(stored)
        else:  # The files are mapped, so only the pages that hold these spans are read.
            for span, part in zip(cut.spans, out.split(cut.sizes, cut.dim), strict=True):
                part.copy_(stored.narrow(cut.dim, span.start, len(span)))
        self._unread.discard(name)

    def check_all_read(self) -> None:
        drafts = tuple(name.removesuffix(_DRAFT_MARK) for name in self._unread if name.endswith(f".{_DRAFT_MARK}"))
        unread = sorted(name for name in self._unread if not name.startswith(drafts) and not _UNUSED.search(name))
        if unread:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise StartError(f"The checkpoint holds {unread[0]}{more}, for which its config has no place.")


def _check_convertible(name: str, stored: Tensor, out: Tensor) -> None:
    if out.element_size() == 1:
        raise StartError(
            f"The tensor {name} is {stored.dtype}, but its quantization needs {out.dtype}; drop --quantization if it "
            "is given, or correct the config."
        )
    if stored.element_size() == 1 and stored.dim() > 1:
        raise StartError(
            f"The tensor {name} is quantized ({stored.dtype}), but the checkpoint lacks {name}_scale or "
            f"{name}_scale_inv, or aserve reads this tensor only in float."
        )
    if not stored.is_floating_point() or stored.element_size() == 1:
        raise StartError(f"The tensor {name} is quantized ({stored.dtype}), which is not supported.")


def _checked_scale(name: str, stored: Tensor, shape: list[int]) -> Tensor:
    """Writers differ in the dimensions of size one that they keep."""
    if not stored.isfinite().all():
        raise StartError(f"The scale {name} holds NaN or infinity.")
    same = [size for size in stored.shape if size != 1] == [size for size in shape if size != 1]
    return stored.reshape(shape) if same else stored
