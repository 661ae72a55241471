"""The CPU's share of serving, at the usual size and at ten times that: for many streams, and for a long prompt.

    python -m bench.host

The real scheduler, loop and frontend serve HTTP streams. A stand-in for the device waits and returns random tokens.
"""

import asyncio
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import uvloop
from aiohttp import web

import aserve
from aserve.engine.in_flight import InFlightStep
from aserve.engine.input_buffers import InputBuffers, PaddedShape
from aserve.engine.startup.memory import MemoryBudget
from bench.load import measure
from bench.server import connect, describe_cpu
from bench.shapes import model_folder
from bench.workloads import Workload

PROMPT_TOKENS, OUTPUT_TOKENS = 16, 128
LONG_PROMPTS = 20
SECONDS_PER_TOKEN = 80e-6  # Slow enough that the frontend keeps up, and so sends an event for every token.


class StandIn:
    """Stages each step as the runner does, and keeps the engine thread's CPU time."""

    def __init__(self, plan):
        self._inputs = InputBuffers(plan)
        self._host = torch.zeros(self._inputs.size, dtype=torch.int32)
        self._tokens = np.random.default_rng(0).integers(1000, 30000, 1 << 16)
        self.step_seconds = 0.0  # Also while the streams arrive, so that none ends before the last has begun.
        self.marks = []  # For each step: the thread's CPU time so far, and the requests that sample.

    def launch(self, step):
        count = step.num_sampled
        self._inputs.send(step, PaddedShape(step.num_tokens, step.num_decodes, 0, False), count, self._host)
        self.marks.append((time.thread_time(), count))
        tokens = self._tokens[len(self.marks) % 4096 :]
        host = SimpleNamespace(tokens=tokens, logprobs=np.zeros(count), wait=self._wait)
        return InFlightStep(step, host, None)

    def run_control(self, control):
        return f"A stand-in cannot run {type(control.op).__name__}."

    def _wait(self):
        time.sleep(self.step_seconds)
        return self.step_seconds


def drive(port, at_once, requests, prompt_tokens, output_tokens):
    async def run():
        prompts = np.random.default_rng().integers(1000, 30000, (requests, prompt_tokens)).tolist()
        async with connect(port) as session:
            await measure(session, Workload(at_once, [(prompt, output_tokens) for prompt in prompts]))

    asyncio.run(run())


async def main():
    devices = []

    def start_runner(settings, checkpoint, plan, *_):
        devices.append(StandIn(plan))
        return devices[0], MemoryBudget(0, 0, 0, 0, pages=1 << 16, capacity=1 << 16)

    settings = {"device": "cpu", "max_running_requests": 2560, "chunked_prefill_size": 8192}
    runner = web.AppRunner(aserve.create_app(str(model_folder("qwen3-0.6b")), **settings), access_log=None)
    with mock.patch("aserve.engine.thread.start_runner", start_runner):
        await runner.setup()
    aserve.tune_process()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    port = runner.addresses[0][1]
    print(describe_cpu())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        for streams, shown in [(256, False), (256, True), (2560, True)]:
            marks, began = devices[0].marks, time.thread_time()
            marks.clear()
            devices[0].step_seconds = streams * SECONDS_PER_TOKEN
            await asyncio.wrap_future(client.submit(drive, port, streams, streams, PROMPT_TOKENS, OUTPUT_TOKENS))
            frontend = (time.thread_time() - began) / (streams * OUTPUT_TOKENS)
            step = np.median(
                [end - start for (start, count), (end, _) in itertools.pairwise(marks) if count == streams]
            )
            if shown:
                print(f"{streams} streams: {1e3 * step:.2f} ms a step, {1e6 * frontend:.1f} µs a token in the frontend")
        for length in (4000, 40000):
            marks.clear()
            devices[0].step_seconds, began = 0.0, time.thread_time()
            await asyncio.wrap_future(client.submit(drive, port, 1, LONG_PROMPTS, length, 1))
            engine, frontend = (
                1e3 * t / LONG_PROMPTS for t in (marks[-1][0] - marks[0][0], time.thread_time() - began)
            )
            print(f"A prompt of {length} tokens: {engine:.2f} ms for its steps, {frontend:.2f} ms in the frontend")
    await runner.cleanup()


if __name__ == "__main__":
    uvloop.run(main())
