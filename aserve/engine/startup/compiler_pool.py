"""Compiles Triton kernels side by side, while the start goes on."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import triton

_MAX_THREADS = 16  # Triton's front end holds the GIL, so more would only wait.


class CompilerPool(ThreadPoolExecutor):
    def __init__(self, device: torch.device) -> None:
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        super().__init__(threads, "aserve-compile", torch.cuda.set_device, (device,))
        self.has_missed_cache = False  # Whether any finished kernel was not in Triton's cache when the pool was made.
        self._made_at = time.time()

    def submit(self, compile_kernel: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        def compile_and_load() -> Any:
            kernel = compile_kernel()
            if any(os.path.getmtime(path) >= self._made_at for path in kernel.metadata_group.values()):
                self.has_missed_cache = True
            _ = kernel.run  # Loads the kernel, and has the C compiler build its launcher.
            return kernel

        return super().submit(compile_and_load)


@contextmanager
def compiler_pool(device: torch.device) -> Iterator[CompilerPool]:
    """Within this, a launch on a GPU waits only for its own kernel, and one under `compile_only` not at all."""
    with CompilerPool(device) as pool, triton.AsyncCompileMode(pool) if device.type == "cuda" else nullcontext():
        yield pool
