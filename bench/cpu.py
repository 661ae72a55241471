"""Compare aserve through HTTP with transformers' `generate` on the CPU: the same batches and dtype, taking turns."""

import argparse
import asyncio
import random
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.load import measure
from bench.server import SMALL_MODEL, connect, describe_cpu, launch, parse_arguments
from bench.workloads import Workload, random_prompt


def generate(model: Any, prompts: list[list[int]], count: int) -> float:
    """Output tokens per second."""
    ids = torch.tensor(prompts)
    start = time.perf_counter()
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, eos_token_id=[], pad_token_id=0
    )
    seconds = time.perf_counter() - start
    assert output.shape[1] == ids.shape[1] + count
    return len(prompts) * count / seconds


async def compare(args: argparse.Namespace) -> None:
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    rng = random.Random(0)
    flags = ["--model", args.model, "--device", "cpu", "--dtype", args.dtype, *args.server_flags]
    async with launch(flags, args.server_log) as server, connect(server.port) as session:

        async def speeds(streams: int, count: int, ours_first: bool) -> dict[str, float]:
            prompts = [random_prompt(rng, args.prompt_tokens) for _ in range(streams)]  # New, so never cached.
            found = {}
            for engine in ("aserve", "transformers")[:: 1 if ours_first else -1]:
                if engine == "transformers":
                    found[engine] = generate(reference, prompts, count)
                else:
                    workload = Workload(streams, [(prompt, count) for prompt in prompts])
                    found[engine] = (await asyncio.wait_for(measure(session, workload), 600))["output_tok_s"]
            return found

        print(f"{args.model}, {args.dtype}, {args.prompt_tokens} tokens in and {args.output_tokens} out.")
        print(f"{describe_cpu()}, {torch.get_num_threads()} threads. Output tok/s, median (range) of {args.rounds}.")
        await speeds(2, 4, True)
        for streams in (1, 8):
            rounds = [await speeds(streams, args.output_tokens, i % 2 == 0) for i in range(args.rounds)]
            line, medians = f"{streams} at once:", []
            for engine in ("aserve", "transformers"):
                values = [found[engine] for found in rounds]
                medians.append(statistics.median(values))
                line += f"  {engine} {medians[-1]:.1f} ({min(values):.1f}-{max(values):.1f})"
            print(f"{line}  {medians[0] / medians[1]:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(compare(parse_arguments(parser)))


if __name__ == "__main__":
    main()
