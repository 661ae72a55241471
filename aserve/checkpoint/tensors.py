"""A checkpoint's tensors under the names that transformers gives them, whichever trainer saved them."""

import re

from torch import Tensor

from aserve.checkpoint.files import list_tensors, map_weights
from aserve.checkpoint.folder import Checkpoint

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # Of trainers.
_BARE = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")  # A model that was saved without its head has no prefix.


def stored_names(checkpoint: Checkpoint) -> set[str]:
    """Without a download; empty if the weights are not there yet."""
    return set(map(_usual_name, list_tensors(checkpoint)))


def stored_tensors(checkpoint: Checkpoint, load_format: str) -> dict[str, Tensor]:
    """They are memory-mapped, and so cost nothing until they are read."""
    return {_usual_name(name): tensor for name, tensor in map_weights(checkpoint, load_format).items()}


def _usual_name(name: str) -> str:
    return _BARE.sub("model.", _WRAPPERS.sub("", name))
