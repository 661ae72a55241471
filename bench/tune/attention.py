"""Times candidates for prompt attention at published head shapes, in microseconds and TFLOP/s.

    python -m bench.tune.attention [--shapes llama-3.1-8b,gemma-2-2b]

The winning tilings belong in aserve/kernels/attention/prefill.py. A time marked with ! came with a result that differs
from that of the kernel in use.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from aserve.kernels.attention import prefill
from aserve.kernels.attention.prefill import Tiling
from aserve.kernels.launch import compile_only
from bench.tune.moe import attempt, error, microseconds

PAGE_SIZE = 16
CHUNKS = [(0, 1024), (0, 4000), (10000, 512), (23808, 8192)]  # Cached tokens, new tokens.
Candidate = Tiling | None  # A tiling of the plain Triton kernel, or None for whatever serves this shape.


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None


HEADS = {
    "llama-3.1-8b": Heads(32, 8, 128),
    "qwen3-0.6b": Heads(16, 8, 128),
    "gemma-2-2b": Heads(8, 4, 256, 4096, 50.0),
    "qwen3.5-9b": Heads(16, 4, 256),
    "gemma-4-26b-a4b": Heads(16, 8, 256, 1024),
    "gemma-4-26b-a4b-full": Heads(16, 2, 512),
}
CANDIDATES: dict[int, list[Candidate]] = {  # By head_dim.
    128: [None, Tiling(128, 128, 8, 3), Tiling(128, 64, 8, 2, 128)],
    256: [None, Tiling(128, 64, 8, 2)],
    512: [None, Tiling(64, 32, 8, 2)],
}


def prepare(heads: Heads, cached: int, tokens: int, device: str = "cuda") -> Callable[[Candidate], Tensor]:
    """One chunk over shuffled pages. Returns what runs a candidate on it."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    indices = {"dtype": torch.int32, "device": device}
    num_pages = -(-(cached + tokens) // PAGE_SIZE)
    queries = normal(tokens, heads.num_heads, heads.head_dim)
    keys, values = normal(num_pages, 2, heads.num_kv_heads, PAGE_SIZE, heads.head_dim).unbind(1)
    step = {
        "page_table": torch.randperm(num_pages, **indices)[None],
        "rows": torch.zeros(tokens, **indices),
        "positions": torch.arange(cached, cached + tokens, **indices),
        "chunk_bounds": torch.tensor([0, tokens], **indices),
        "max_chunks": 1,
        "scale": heads.head_dim**-0.5,
        "window": heads.window,
        "softcap": heads.softcap,
    }

    def run(candidate: Candidate) -> Tensor:
        out = torch.empty_like(queries)
        forced = mock.patch.multiple(
            prefill, _tiling=lambda *_: candidate, is_hopper_prefill_supported=lambda *_: False
        )
        with forced if candidate else nullcontext():
            prefill.prefill_attention(out, queries, keys, values, **step, latent=False)
        return out

    return run


def time_chunk(heads: Heads, candidate: Candidate, cached: int, tokens: int) -> str:
    run = prepare(heads, cached, tokens)
    mark = "" if error(run(candidate), run(None)) < 0.01 else "!"
    pairs = sum(min(cached + 1 + index, heads.window or cached + tokens) for index in range(tokens))
    time = microseconds(lambda _: run(candidate))
    return f"{time:.0f}{mark} ({4 * pairs * heads.num_heads * heads.head_dim / time / 1e6:.0f})"


def precompile(heads: Heads, candidate: Candidate) -> None:
    """Fills Triton's cache on disk."""
    with compile_only():
        for chunk in CHUNKS:
            prepare(heads, *chunk)(candidate)


def measure(name: str, candidate: Candidate) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        cells = [attempt(time_chunk, HEADS[name], candidate, *chunk) for chunk in CHUNKS]
    label = f"Tiling{candidate[:4]}" if candidate else "in use"
    print(f"{name:22}{label:21}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=lambda text: text.split(","), default=list(HEADS), help=", ".join(HEADS))
    parser.add_argument("--timeout", type=float, default=15, help="seconds for each candidate's measurements")
    args = parser.parse_args()
    jobs = [(name, candidate) for name in args.shapes for candidate in CANDIDATES[HEADS[name].head_dim]]
    fork = multiprocessing.get_context("fork")  # This process never uses CUDA.
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 12), fork) as pool:
        for name, candidate in jobs:
            pool.submit(precompile, HEADS[name], candidate)  # A failure shows again when the job is measured.
    print(
        "cached+new tokens".ljust(43) + "".join(f"{cached}+{tokens}".rjust(16) for cached, tokens in CHUNKS), flush=True
    )
    for job in jobs:  # Each in a process of its own, since a wrong barrier hangs the GPU.
        process = fork.Process(target=measure, args=job)
        process.start()
        process.join(args.timeout)
        if process.is_alive():
            print(f"{job}: no end after {args.timeout:g} s", flush=True)
            process.kill()
            process.join()


if __name__ == "__main__":
    main()
