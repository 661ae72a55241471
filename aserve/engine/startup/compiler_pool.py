"""Compiles Triton kernels side by side, while the start goes on."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton

_MAX_THREADS = 16  # Triton's front end holds the GIL, so more would only wait.


@contextmanager
def compiler_pool(device: torch.device) -> Iterator[None]:
    """Within this, a launch waits only for its own kernel, and one under `compile_only` not at all."""
    if device.type != "cuda":
        yield
        return
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    with _Pool(threads, "aserve-compile", torch.cuda.set_device, (device,)) as pool, triton.AsyncCompileMode(pool):
        yield


class _Pool(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        def compile_and_load() -> Any:
            kernel = compile_kernel()
            _ = kernel.run  # Loads the kernel, and has the C compiler build its launcher.
            return kernel

        return super().submit(compile_and_load)
