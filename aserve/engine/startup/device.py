"""A thread's hold on its device."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import triton

from aserve.errors import StartError, first_line

logger = logging.getLogger(__name__)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """On a GPU all work goes to one stream of the engine's own, and its memory goes back to the driver afterwards."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # The current device and stream are per thread, so a host keeps its own.
        torch.cuda.set_stream(torch.cuda.Stream(device))
        # Our kernels were tuned and checked with fused multiply-adds, which Triton 3.10 turns off unless it is told.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the model alive.
        raise
    finally:
        if device.type == "cuda":
            try:
                torch.cuda.current_stream().synchronize()
                torch.cuda.empty_cache()
            except RuntimeError as error:  # After a fault on the device, every call fails.
                logger.warning("The GPU's memory could not be released: %s", error)


@contextmanager
def naming_triton_cache() -> Iterator[None]:
    """Triton trusts its cache on disk, so a damaged file there fails in whatever way its reader does."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).parent == Path(triton.compiler.__file__).parent for frame in frames):
            raise
        raise StartError(
            f"Triton could not load a kernel ({first_line(error)}); delete its cache in {triton.knobs.cache.dir}."
        ) from error
