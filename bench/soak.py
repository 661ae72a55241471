"""Soak a server that has a small KV pool in mixed traffic, and check for crashes, hangs, leaks and wrong answers."""

import argparse
import asyncio
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp

from bench.server import SMALL_MODEL, BenchError, Server, ask_gpu, connect, is_healthy, launch, parse_arguments
from bench.soak_traffic import Traffic, check

_PROBE_EVERY = 25
_MOST_FAILURES = 20
_ALLOWED_GROWTH_MIB = 100


class Soak:
    def __init__(self, args: argparse.Namespace, server: Server, session: aiohttp.ClientSession) -> None:
        self.failures: list[str] = []
        self._args = args
        self._server = server
        self._session = session
        self._traffic = Traffic(session, args.seed, args.pool // 4)
        self._numbers = iter(range(args.requests))
        self._done: Counter[str] = Counter()
        self._probes: list[tuple[list[int], list[Any]]] = []
        self._largest_difference = 0.0
        self._memory: list[dict[str, int]] = []
        self._started = time.monotonic()

    async def run(self) -> None:
        for prefix in self._traffic.prefixes:  # Probes share cached pages with the traffic.
            prompt = [*prefix, 11, 12, 13]
            self._probes.append((prompt, await self._answer(prompt)))
        await asyncio.gather(*(self._client() for _ in range(self._args.concurrency)))
        print(", ".join(f"{kind} {count}" for kind, count in self._done.most_common()))
        print(f"Largest difference of a probe's logprob: {self._largest_difference:.2g}")
        check(self._done.total() == self._args.requests, "stopped early, after", self._done.total())
        check(await is_healthy(self._session), "the server is unhealthy", self._server.process.poll())
        self._check_memory()
        await asyncio.wait_for(self._check_pool(), self._args.timeout)

    async def _client(self) -> None:
        args, weights = self._args, self._traffic.weights
        for number in self._numbers:
            if len(self.failures) >= _MOST_FAILURES or time.monotonic() - self._started > 60 * args.minutes:
                return
            rng = random.Random(f"{args.seed}/{number}")  # A request is the same whichever client sends it.
            kind = rng.choices(list(weights), list(weights.values()))[0] if number % _PROBE_EVERY else self.probe
            try:
                await asyncio.wait_for(kind(rng), args.timeout)
            except (BenchError, aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
                self.failures.append(f"request {number}, {kind.__name__}: {error!r}")
                print(self.failures[-1], flush=True)
            self._done[kind.__name__] += 1
            if (done := self._done.total()) % max(args.requests // 10, 1) == 0:
                self._memory.append(await asyncio.to_thread(self._memory_in_use))
                print(f"{done:7} requests {time.monotonic() - self._started:6.0f} s  {self._memory[-1]}", flush=True)

    async def probe(self, rng: random.Random) -> None:
        """A fixed prompt gets the answer that it got from the idle server, up to the first near-tie."""
        prompt, expected = rng.choice(self._probes)
        answer = await self._answer(prompt)
        for (logprob, token, _), (first_logprob, first_token, _) in zip(answer, expected, strict=True):
            difference = abs(logprob - first_logprob)
            self._largest_difference = max(self._largest_difference, difference)
            check(difference <= self._args.tolerance, f"a logprob is off by {difference:.2g}", (answer, expected))
            if token != first_token:
                break

    async def _answer(self, prompt: list[int], count: int = 8) -> list[Any]:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        return (await self._traffic.post("/generate", body))["meta_info"]["output_token_logprobs"]

    async def _check_pool(self) -> None:
        """Nothing is held when idle, and one request can still have the whole pool: a lost page would stop it."""
        for _ in range(50):  # Aborts take a few steps.
            async with self._session.get("/v1/loads") as reply:
                load = (await reply.json())["loads"][0]
            if is_idle := not any(load[f"num_{key}"] for key in ("running_reqs", "waiting_reqs", "used_tokens")):
                break
            await asyncio.sleep(0.1)
        check(is_idle, "the idle server still holds something", load)
        async with self._session.get("/server_info") as reply:
            pool = (await reply.json())["max_total_num_tokens"]
        answer = await self._answer([9] * (pool - 8))
        check(len(answer) == 8, "a request as large as the pool was cut short", answer)
        print(f"The idle server holds nothing, and served a request of all {pool} tokens in its pool.")

    def _check_memory(self) -> None:
        """Caches and allocators fill in the first half, so only the second must be flat."""
        middle, last = self._memory[len(self._memory) // 2], self._memory[-1]
        for name, mib in last.items():
            if mib - middle[name] > _ALLOWED_GROWTH_MIB:
                self.failures.append(f"{name} grew from {middle[name]} to {mib} in the second half")
                print(self.failures[-1])

    def _memory_in_use(self) -> dict[str, int]:
        status = Path(f"/proc/{self._server.process.pid}/status")
        resident = re.search(r"VmRSS:\s*(\d+)", status.read_text() if status.exists() else "")
        gpu = ask_gpu("memory.used") or ""
        return {"host MiB": int(resident[1]) // 1024 if resident else 0} | (
            {"GPU MiB": int(gpu)} if gpu.isdigit() else {}
        )


async def soak(args: argparse.Namespace) -> bool:
    flags = ["--model", args.model, "--max-total-tokens", str(args.pool), *args.server_flags]
    async with launch(flags, args.server_log) as server, connect(server.port) as session:
        trial = Soak(args, server, session)
        try:
            async with asyncio.timeout(60 * args.minutes + 2 * args.timeout):
                await trial.run()
        except (BenchError, aiohttp.ClientError, TimeoutError) as error:
            trial.failures.append(repr(error))
            print(repr(error))
        print(f"FAILED {len(trial.failures)} checks\n{server.log_tail()}" if trial.failures else "Passed.")
        return not trial.failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default=SMALL_MODEL, help="a folder or hub name")
    add("--requests", type=int, default=5000, help="how many to send")
    add("--concurrency", type=int, default=32, help="clients at once")
    add("--pool", type=int, default=1024, help="tokens in the KV pool; at least 256, and at most the model's context")
    add("--tolerance", type=float, default=0.001, help="for probes' logprobs in float32; bf16 needs about 0.3")
    add("--seed", type=int, default=0, help="picks the traffic")
    add("--timeout", type=float, default=120, help="seconds after which a request counts as hung")
    add("--minutes", type=float, default=60, help="stop and fail after this long")
    return 0 if asyncio.run(soak(parse_arguments(parser))) else 1


if __name__ == "__main__":
    sys.exit(main())
