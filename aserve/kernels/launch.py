"""What every kernel launch shares: GPU properties, programmatic dependent launch (PDL) and torch custom ops."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

P = ParamSpec("P")

_compiles_only = ContextVar("compiles_only", default=False)


class Chip(NamedTuple):
    capability: int  # 80 for an A100, 90 for an H100.
    num_sms: int
    shared_bytes: int  # The most shared memory that one program may use.


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def chip(device: torch.device) -> Chip:
    if interpreting():
        return Chip(capability=0, num_sms=4, shared_bytes=99 << 10)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(device.index or 0)
    return Chip(driver.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"])


class launchable:  # Lowercase, as decorators are.
    """Marks a kernel that Python launches, so that `compile_only` can hold its launches back."""

    def __init__(self, kernel: triton.KernelInterface) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return functools.partial(self._kernel.warmup, grid=grid) if _compiles_only.get() else self._kernel[grid]


@contextmanager
def compile_only() -> Iterator[None]:
    """On this thread, launches compile their kernels and run nothing, so their outputs hold garbage.

    Within Triton's `AsyncCompileMode` they do not wait for the compiler either.
    """
    token = _compiles_only.set(True)
    try:
        yield
    finally:
        _compiles_only.reset(token)


def pdl_options(device: torch.device) -> dict[str, Any]:
    """Launch arguments for PDL, with which a kernel starts while the one before it still runs (Hopper and later).

    Such a kernel takes `PDL`, and each of its programs must call `pdl_wait` before it writes anything or reads
    an activation. Weights and the step's layout (page table, rows, positions) may be read earlier.
    """
    return {"PDL": True, "launch_pdl": True} if chip(device).capability >= 90 else {"PDL": False}


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts moving each pointer's cache line into L2. Call it under `if PDL`: the interpreter cannot run PTX."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_rows(row_ptrs: tl.tensor, SIZE: tl.constexpr) -> None:
    """Prefetches the first SIZE elements of each row."""
    LINE: tl.constexpr = 1024 // row_ptrs.dtype.element_ty.primitive_bitwidth  # Elements in a 128-byte cache line.
    line = tl.arange(0, triton.next_power_of_2((SIZE + LINE - 1) // LINE))
    prefetch(row_ptrs[:, None] + tl.minimum(line * LINE, SIZE - 1)[None, :])


# Triton's own versions of these two cost microseconds when called from Python.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def custom_op(*mutated: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Hides a function from torch.compile as a custom op that writes only into the `mutated` arguments.

    Eager calls go straight to the function, which spares them the cost of torch's dispatcher.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        torch.library.custom_op(f"aserve::{function.__name__}", function, mutates_args=mutated)
        operator = getattr(torch.ops.aserve, function.__name__).default

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate
