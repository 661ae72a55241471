"""Drives a workload against an OpenAI-compatible server on this machine, with streaming, and times it."""

import asyncio
import json
import statistics
import time
from itertools import cycle, pairwise
from typing import Any, NamedTuple

import aiohttp

from bench.server import BenchError
from bench.workloads import Workload


class Timing(NamedTuple):
    first_token_s: float
    per_token_s: float
    longest_gap_s: float


async def measure(session: aiohttp.ClientSession, workload: Workload) -> dict[str, float]:
    """Latencies are medians over the requests. Any reply with the wrong number of tokens fails the run."""
    async with session.get("/v1/models", raise_for_status=True) as reply:
        models = cycle(workload.models or [(await reply.json())["data"][0]["id"]])
    slots = asyncio.Semaphore(workload.concurrency)

    async def one(prompt: list[int], count: int) -> Timing:
        body = {
            "model": next(models),
            "prompt": prompt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **workload.options,
        }
        return await _complete(session, body)

    async def converse(first: int) -> list[Timing]:
        async with slots:
            return [await one(*request) for request in workload.requests[first : first + workload.turns]]

    start = time.perf_counter()
    tasks = [asyncio.create_task(converse(first)) for first in range(0, len(workload.requests), workload.turns)]
    try:
        timings = [timing for turns in await asyncio.gather(*tasks) for timing in turns]
        seconds = time.perf_counter() - start
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return {
        "seconds": round(seconds, 2),
        "output_tok_s": round(sum(count for _, count in workload.requests) / seconds, 1),
        "ttft_ms": round(1e3 * statistics.median(t.first_token_s for t in timings), 1),
        "tpot_ms": round(1e3 * statistics.median(t.per_token_s for t in timings), 3),
        "stall_ms": round(1e3 * statistics.median(t.longest_gap_s for t in timings), 1),
    }


async def _complete(session: aiohttp.ClientSession, body: dict[str, Any]) -> Timing:
    arrivals: list[float] = []
    chunks: list[bytes] = []
    start = time.perf_counter()
    async with session.post("/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise BenchError(f"HTTP {reply.status}: {await reply.text()}")
        async for chunk in reply.content.iter_any():
            chunks.append(chunk)
            if arrivals or b'"text"' in chunk:
                arrivals.append(time.perf_counter())
    ending = (b"\n\n" + b"".join(chunks)).rsplit(b"\n\ndata: ", 2)  # The last event, then [DONE].
    usage = json.loads(ending[1]).get("usage") if len(ending) == 3 else None
    count, produced = body["max_tokens"], (usage or {}).get("completion_tokens")
    if produced != count or not arrivals:
        raise BenchError(f"asked for {count} tokens, got {produced}: {b''.join(chunks)[-400:]!r}")
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return Timing(arrivals[0] - start, sum(gaps) / max(count - 1, 1), max(gaps, default=0.0))
