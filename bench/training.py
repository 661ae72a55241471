"""Measure what a fine-tuner waits for, with dummy weights: chat over LoRA adapters, updates, and released memory."""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Awaitable
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import aserve
from bench.adapters import write_adapter
from bench.load import measure
from bench.server import connect, launch, parse_arguments
from bench.shapes import SHAPES, model_folder
from bench.workloads import workloads


def meta_model(folder: Path) -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def small_random(name: str, shape: tuple[int, int]) -> torch.Tensor:
    return torch.randn(shape).mul_(1e-3).bfloat16()


async def measure_adapters(folder: Path, args: argparse.Namespace) -> None:
    """Compare the rate with that of `bench.yardstick --only chat` on the same machine."""
    names = tuple(f"adapter-{index}" for index in range(args.adapters))
    with tempfile.TemporaryDirectory() as adapter:
        write_adapter(Path(adapter), meta_model(folder), args.rank, small_random)
        flags = ["--model", str(folder), "--load-format", "dummy", "--max-loras", str(args.adapters)]
        flags += ["--lora-paths", *(f"{name}={adapter}" for name in names), *args.server_flags]
        async with launch(flags, args.server_log) as server, connect(server.port) as session:
            for name in ("warmup", "chat"):
                figures = await measure(session, replace(workloads()[name].shrunk(args.shrink), models=names))
    print(f"chat over {args.adapters} adapters of rank {args.rank}: {figures}", flush=True)


async def timed(name: str, call: Awaitable[None]) -> None:
    began = time.perf_counter()
    await call
    print(f"{name}: {time.perf_counter() - began:.2f} s", flush=True)


async def measure_updates(folder: Path) -> None:
    on_gpu = torch.cuda.is_available()
    like = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {"dtype": torch.float32}
    parameters = meta_model(folder).named_parameters()
    trained = {name: torch.empty(one.shape, **like).uniform_(-0.02, 0.02) for name, one in parameters}
    free_before = torch.cuda.mem_get_info()[0] if on_gpu else 0
    async with aserve.Engine(folder, load_format="dummy") as engine:

        async def logprobs() -> list[float]:
            completion = await engine.generate(range(1000, 1100), max_tokens=8, temperature=0, logprobs=True)
            return [entry.logprob for entry in completion.logprobs]

        await timed("update of all weights", engine.update_weights(trained))
        before = await logprobs()
        held = free_before - torch.cuda.mem_get_info()[0] if on_gpu else 0
        for turn in ("first", "second"):
            await timed(f"{turn} release", engine.release_memory_occupation())
            if on_gpu:
                kept = free_before - torch.cuda.mem_get_info()[0]
                print(f"returned to the driver: {1 - kept / held:.1%} of {held / 2**30:.1f} GiB", flush=True)
            await timed("resume", engine.resume_memory_occupation())
            print(f"the same logprobs: {await logprobs() == before}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--only", choices=["adapters", "updates"])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the chat's size by N")
    args = parse_arguments(parser)
    folder = model_folder(args.model, args.layers)
    if args.only != "updates":
        asyncio.run(measure_adapters(folder, args))
    if args.only != "adapters":
        asyncio.run(measure_updates(folder))


if __name__ == "__main__":
    main()
