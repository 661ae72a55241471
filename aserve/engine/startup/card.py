"""The device that a plan is for: one of this machine's, or a GPU that is only described."""

import logging
import os
from pathlib import Path
from typing import NamedTuple, Self

import torch

from aserve.errors import StartError

logger = logging.getLogger(__name__)

_REPORTED_SHARE = 0.985  # Of a card's nominal size: an H100 of 80 GB reports 79.1 GiB, an RTX 4090 of 24 GB 23.5.
_CONTEXT_BYTES = 800 << 20


class Card(NamedTuple):
    name: str
    capability: tuple[int, ...]
    total_bytes: int
    allowed_share: float = 1.0  # A host may cap torch's allocator.

    @classmethod
    def at(cls, device: torch.device) -> Self:
        gpu = torch.cuda.get_device_properties(device)
        return cls(
            gpu.name, (gpu.major, gpu.minor), gpu.total_memory, torch.cuda.get_per_process_memory_fraction(device)
        )

    @classmethod
    def of_size(cls, gigabytes: float, capability: float) -> Self:
        name = f"A GPU of compute capability {capability:.1f}"
        return cls(name, divmod(round(10 * capability), 10), int(gigabytes * _REPORTED_SHARE * (1 << 30)))

    @property
    def idle_free_bytes(self) -> int:
        """What a process finds free if it has the card to itself."""
        return max(self.total_bytes - _CONTEXT_BYTES, 0)


def find_device(name: str, offset: int) -> torch.device:
    """`offset` counts GPUs from the one that --device names."""
    index = first_gpu(name)
    if index is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = _why_gpus_are_unusable()
        if name.lower() != "auto":
            raise StartError(f"{cause or 'PyTorch finds no GPU on this machine'}; use --device cpu.")
        if cause:
            logger.warning("%s, so the model runs on the CPU; install a build of torch that suits the driver.", cause)
        return torch.device("cpu")
    if index + offset >= torch.cuda.device_count():
        raise StartError(f"PyTorch finds no GPU {index + offset} on this machine; use --device cpu or another GPU.")
    return torch.device("cuda", index + offset)


def first_gpu(name: str) -> int | None:
    """None for --device cpu."""
    kind, _, number = name.lower().partition(":")
    if kind not in ("cuda", "auto", "cpu") or (number and not (kind == "cuda" and number.isdecimal())):
        raise StartError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}.")
    return None if kind == "cpu" else int(number or 0)


def _why_gpus_are_unusable() -> str | None:
    """None if the machine has none, or hides them on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not (torch.cuda.device_count() or any(Path("/dev").glob("nvidia[0-9]*"))):
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is from a build without CUDA.
        return f"PyTorch {torch.__version__} cannot use this machine's GPU ({str(error).partition('. ')[0].strip()})"
    return None
