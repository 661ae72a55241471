"""A thread's hold on its device."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton

from aserve.engine.compile_caches import forget_damaged_kernels

logger = logging.getLogger(__name__)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """On a GPU all work goes to one stream of the engine's own, and its memory goes back to the driver afterwards."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Both of these hold for this thread only.
        torch.cuda.set_stream(torch.cuda.Stream(device))
        forget_damaged_kernels(triton.knobs.cache.dir)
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
