"""Checks the W8A8 kernels against the reference, and times candidate tilings beside bf16 under CUDA graphs.

    python -m bench.tune.quant

A time includes quantizing the input. A cell is `block_m,block_n,block_k,num_warps,num_stages,split_k=microseconds`; the
first is today's choice, and ! marks a wrong result. The winners belong in `gemv_tiling` and `choose_tiling` of
aserve/kernels/gemm/w8a8_linear.py, and in `grouped_tiling` of aserve/kernels/moe/w8a8_experts.py.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from aserve.kernels.gemm import w8a8_linear
from aserve.kernels.gemm.linear import fused_linear
from aserve.kernels.gemm.quantize import LARGEST_CODE, triton_quantize
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.gemm.w8a8_matmul import Operand
from aserve.kernels.launch import chip
from aserve.kernels.moe import w8a8_experts
from aserve.kernels.moe.experts import triton_fused_experts
from aserve.kernels.moe.routing import RouterWeights, reference_route
from aserve.layers.quant.w8a8 import BLOCK_FP8, FP8, INT8, W8A8Format
from bench.tune.moe import EXPERTS, HIDDEN, INTERMEDIATE, ROUTING, attempt, error, microseconds, normal

PROJECTIONS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}  # Llama-8B.
COPIES = 8  # Runs cycle through copies of each matrix, so that none is still in L2 when its turn comes again.
COMPILE_SECONDS = 27  # Candidates that are not compiled by then are left out.

# Candidates by M, as the fields of `Tiling`, except that the last is programs per SM, from which split_k follows.
# None is torch._scaled_mm, or torch._int_mm without scaling.
LINEAR = {
    1: [(1, 4, 2048, 4, 2, 0), (1, 8, 2048, 4, 1, 0), (1, 2, 4096, 8, 2, 0), (32, 64, 256, 4, 6, 1)],
    32: [(32, 64, 128, 4, 4, 3), (32, 64, 256, 4, 4, 2), (32, 128, 128, 4, 6, 1)],
    128: [(128, 64, 128, 4, 4, 2), (128, 128, 128, 8, 5, 1), (64, 128, 128, 4, 4, 2), None],
    256: [(128, 128, 128, 8, 5, 1), (128, 64, 128, 4, 4, 2), None],
    4096: [(128, 128, 128, 8, 3, 0), None],
}
GROUPED = {
    1: [(1, 8, 512, 1, 2), (1, 2, 2048, 4, 1), (1, 8, 2048, 4, 1)],
    32: [(16, 64, 128, 4, 6), (16, 64, 256, 4, 3), (16, 128, 128, 4, 4), (32, 64, 128, 4, 4), (64, 128, 128, 4, 4)],
    1056: [(128, 256, 128, 8, 4), (64, 128, 128, 4, 4), (64, 256, 128, 8, 4), (128, 128, 128, 8, 5)],
}
DEFAULT = "default"


class Job(NamedTuple):
    name: str  # A projection's, or "experts".
    rows: int
    format: W8A8Format
    candidate: tuple[int, ...] | str | None


def jobs() -> Iterator[Job]:
    for table, names in ((GROUPED, ["experts"]), (LINEAR, PROJECTIONS)):
        for (rows, candidates), format, name in itertools.product(table.items(), (INT8, FP8, BLOCK_FP8), names):
            tuned = format == INT8 or (format == FP8 and name != "experts")
            yield from (Job(name, rows, format, one) for one in [DEFAULT, *(candidates if tuned else [])])


@functools.cache
def matrix(format: W8A8Format | None, copy: int, *shape: int) -> Operand | Tensor:
    if format is None:
        return normal(*shape)
    largest = LARGEST_CODE[format.dtype]
    *stack, N, K = shape
    codes = torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-largest, largest).to(format.dtype)
    scales = torch.rand((*stack, *format.scale_shape([N], K)), device="cuda")
    return codes, (0.5 + scales) * K**-0.5 / largest


@functools.cache
def inputs(name: str, rows: int) -> tuple[Tensor, ...]:
    if name != "experts":
        K = PROJECTIONS[name][1]
        return normal(rows, 2 * K if name == "down" else K) * K**0.5, torch.ones(K, device="cuda")
    real, norm_weight = torch.ones(rows, dtype=torch.int32, device="cuda"), torch.ones(HIDDEN, device="cuda")
    return reference_route(
        normal(rows, HIDDEN), RouterWeights(normal(EXPERTS, HIDDEN), norm_weight), 1e-6, real, ROUTING
    )


def run_experts(rows: int, format: W8A8Format | None, reference: bool, out: Tensor, copy: int) -> None:
    total = EXPERTS + ROUTING.shared
    pair = (
        matrix(format, copy % 4, total, 2 * INTERMEDIATE, HIDDEN),
        matrix(format, copy % 4, total, HIDDEN, INTERMEDIATE),
    )
    if format is None:
        triton_fused_experts(out, *inputs("experts", rows), *pair, ROUTING.shared, "silu", accumulate=True, scale=1.0)
        return
    run = w8a8_experts.reference_w8a8_experts if reference else w8a8_experts.triton_w8a8_experts
    run(out, *inputs("experts", rows), [*pair[0], *pair[1]], ROUTING.shared, "silu", accumulate=True, scale=1.0)


def run_linear(name: str, rows: int, format: W8A8Format | None, reference: bool, out: Tensor, copy: int) -> None:
    """As in a layer: bf16 pays for the gate in gate_up, and 8-bit formats in down."""
    x, norm_weight = inputs(name, rows)
    weight = matrix(format, copy, *PROJECTIONS[name])
    accumulate = name in ("o", "down")
    norm_weight = None if accumulate else norm_weight
    if format is None:
        activation = "silu" if name == "gate_up" else None
        residual = out if accumulate else None
        fused_linear(
            x[:, : weight.shape[1]], weight, norm_weight=norm_weight, eps=1e-6, activation=activation, residual=residual
        )
        return
    run = w8a8_linear.reference_w8a8_linear if reference else w8a8_linear.triton_w8a8_linear
    input_gate = "silu" if name == "down" else None
    run(
        out,
        x,
        *weight,
        bias=None,
        norm_weight=norm_weight,
        eps=1e-6,
        input_gate=input_gate,
        accumulate=accumulate,
        scale=1.0,
    )


def bind(name: str, rows: int, format: W8A8Format | None, reference: bool = False) -> tuple[Callable, Tensor]:
    """A function of the weights' copy, and where its result goes."""
    out = torch.zeros(rows, PROJECTIONS.get(name, [HIDDEN])[0], dtype=torch.bfloat16, device="cuda")
    run = run_experts if name == "experts" else functools.partial(run_linear, name)
    return functools.partial(run, rows, format, reference, out), out


@contextlib.contextmanager
def tiled(job: Job) -> Iterator[str]:
    """Puts the job's candidate in the place of the kernels' own choice, and yields its label."""
    if job.name == "experts":
        if job.candidate == DEFAULT:
            yield DEFAULT
            return
        tiling = Tiling(*job.candidate)
        with mock.patch.object(w8a8_experts, "gemv_tiling" if job.rows == 1 else "grouped_tiling", lambda *_: tiling):
            yield ",".join(map(str, job.candidate))
        return
    (N, K), tiling = PROJECTIONS[job.name], None
    if job.candidate == DEFAULT:
        tiling = w8a8_linear.choose_tiling(inputs(job.name, job.rows)[0], matrix(job.format, 0, N, K))
    elif job.candidate:
        tiling = Tiling(*job.candidate)
        programs = tiling.num_programs(job.rows, N)
        num_sms = chip(torch.device("cuda", 0)).num_sms
        tiling = tiling._replace(split_k=max(tiling.split_k * num_sms // programs, 1))
    with mock.patch.object(w8a8_linear, "choose_tiling", lambda *_: tiling):
        yield ",".join(map(str, tiling)) if tiling else "torch"


def timed(run: Callable[[int], object], rows: int) -> float:
    for copy in range(COPIES):  # Weights are made before any capture.
        run(copy)
    copies, repeats = itertools.cycle(range(COPIES)), 3 if rows <= 256 else 1
    return microseconds(lambda _: [run(next(copies)) for _ in range(repeats)]) / repeats


@functools.lru_cache(maxsize=1)
def wanted(name: str, rows: int, format: W8A8Format) -> Tensor:
    run, out = bind(name, rows, format, reference=True)
    run(0)
    return out


def measure(job: Job) -> str:
    if job.candidate is None and job.format == INT8:
        shape = PROJECTIONS[job.name]
        codes = triton_quantize(inputs(job.name, job.rows)[0][:, : shape[1]], torch.int8, 1)[0]
        return f"bare_int_mm={timed(lambda copy: torch._int_mm(codes, matrix(INT8, copy, *shape)[0].T), job.rows):.1f}"
    run, out = bind(*job[:3])
    with tiled(job) as label:
        run(0)
        wrong = error(out, wanted(*job[:3]))
        return f"{label}={timed(run, job.rows):.1f}{'' if wrong < 0.015 else f'!{wrong:.3f}'}"


def precompile(job: Job, deadline: float) -> bool:
    """Fills Triton's cache on disk. A failure shows again when the job is measured."""
    if time.time() > deadline and job.candidate != DEFAULT:
        return False
    with contextlib.suppress(Exception), tiled(job):
        if job.candidate is not None:
            bind(*job[:3])[0](0)
        if job.format == INT8 and job.candidate == DEFAULT:
            bind(job.name, job.rows, None)[0](0)
    matrix.cache_clear()
    return True


def main() -> None:
    began, everything = time.time(), list(jobs())
    workers = min(len(os.sched_getaffinity(0)), 14)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:  # Before this process uses CUDA.
        urgent_first = sorted(everything, key=lambda job: job.candidate != DEFAULT)
        compiled = {job: pool.submit(precompile, job, began + COMPILE_SECONDS) for job in urgent_first}
        print(torch.cuda.get_device_name(), flush=True)
        wait(compiled.values())
    print(f"Compiled after {time.time() - began:.0f} s.", flush=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for (name, rows, format), same_case in itertools.groupby(everything, lambda job: job[:3]):
            ready = [job for job in same_case if compiled[job].exception() or compiled[job].result()]
            cells = [attempt(measure, job) for job in ready]
            if format == INT8:
                cells.append(attempt(lambda *job: f"bf16={timed(bind(*job, None)[0], job[1]):.1f}", name, rows))
            print(f"{rows} {name} {format.name.removeprefix('w8a8_')}:", *cells, flush=True)
    print(f"Done after {time.time() - began:.0f} s.")


if __name__ == "__main__":
    main()
