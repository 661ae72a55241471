"""Soak a server that has a small KV pool in mixed traffic, and check for crashes, waits, leaks and wrong answers.

    python -m bench.soak --model $(python -m bench.soak.model tiny)
    python -m bench.soak --model $(python -m bench.soak.model qwen3-0.6b) --requests 50000 --concurrency 192 --pool 8192

For speculation, add `-- --speculative-algorithm NGRAM --disable-speculative-backoff --max-running-requests 64`.
A vision-language model gets images. `--allow-admin-without-key` after `--` adds pauses, updates and releases, and with
`--enable-lora` also the adapters in the model's folder.
Dummy weights are refused, because they give every prompt the same logprobs. Soak trained weights in float32: in
bfloat16, rounding can move SmolLM2's logprobs half as far as a wrong page does.
"""

import argparse
import asyncio
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop

from bench.server import BenchError, Server, gpu_mebibytes, is_healthy, launch, parse_arguments
from bench.soak.adapters import AdapterClients
from bench.soak.admin import AdminClient
from bench.soak.greedy import GreedyClients
from bench.soak.images import ImageClients
from bench.soak.probes import Probes
from bench.soak.slow import PATIENCE_SECONDS, SlowClients, connect_narrowly
from bench.soak.traffic import Body, Traffic, check

_OVERFILLS = 10
_MOST_FAILURES = 20
_ALLOWED_GROWTH_MIB = 100


class Soak:
    def __init__(
        self, args: argparse.Namespace, server: Server, session: aiohttp.ClientSession, narrow: aiohttp.ClientSession
    ) -> None:
        self.failures: list[str] = []
        self._args = args
        self._server = server
        self._session = session
        traffic = self._traffic = Traffic(session, args.seed, args.longest_prompt)
        self._probes = Probes(traffic, args.pool, args.probe_seconds)
        self._greedy = GreedyClients(traffic, session, server.port)
        self._slow = SlowClients(traffic, narrow)
        self._admin = AdminClient(traffic, args.model)
        self._weights = {
            traffic.whole: 19,
            traffic.streamed: 25,
            traffic.grammar: 12,
            traffic.logprobs: 8,
            traffic.several: 6.5,
            traffic.bad: 10,
            traffic.disconnect: 10,
            traffic.abort: 3,
            self._slow.slow_reader: 1.2,
            self._slow.stalled_reader: 0.3,
            self._greedy.stalled_connection: 0.5,
            self._greedy.oversized: 0.5,
            self._probes.probe: 4,
        }
        self._numbers = iter(range(args.requests))
        self._done: Counter[str] = Counter()
        self._memory: list[dict[str, int]] = []
        self._cap_mib = self._host_mebibytes("VmRSS") + args.memory_cap
        self._started = time.monotonic()

    async def run(self) -> None:
        info = await self._traffic.get("/server_info")
        await self._add_offered_traffic(info)
        rng, is_float32 = random.Random(self._args.seed), info["dtype"] == "float32"
        await self._probes.calibrate(rng, info["has_image_understanding"], is_float32, self._args.tolerance)
        self._started, cpu_started = time.monotonic(), time.process_time()
        Path(f"/proc/{self._server.process.pid}/clear_refs").write_text("5")  # Forgets the peak of the start.
        batches = asyncio.create_task(self._greedy.send_batches(random.Random(self._args.seed)))
        await asyncio.gather(*(self._client() for _ in range(self._args.concurrency)))
        if not batches.cancel():
            batches.result()
        share = (time.process_time() - cpu_started) / (time.monotonic() - self._started)
        print(", ".join(f"{kind} {count}" for kind, count in self._done.most_common()))
        print(f"The client took {share:.0%} of a core. Stalled readers: {dict(self._slow.outcomes)}")
        print(self._probes.summary())
        if self._admin.outcomes:
            print(f"Admin operations: {dict(self._admin.outcomes)}")
        print(f"The batch caller got {self._greedy.batch_samples} samples.")
        print(f"The server's memory peaked at {self._host_mebibytes('VmHWM')} MiB, under a cap of {self._cap_mib}.")
        check(self._greedy.batch_samples, "the batch caller starved", 0)
        check(self._done.total() == self._args.requests, "stopped early, after", self._done.total())
        check(await is_healthy(self._session), "the server is unhealthy", self._server.process.poll())
        if length := (await self._traffic.get("/server_info"))["internal_states"][0].get("avg_spec_accept_length"):
            print(f"A step that verified drafts gave {length:.2f} tokens.")
        self._check_memory()
        await asyncio.wait_for(self._check_pool(info["max_total_num_tokens"]), self._args.timeout)
        check(self._slow.outcomes["cut"], "no stalled reader was cut", self._slow.outcomes)
        check(self._probes.saw_retractions, "no request was retracted", "try a smaller --pool")

    async def _add_offered_traffic(self, info: Body) -> None:
        traffic, probes = self._traffic, self._probes
        if info["has_image_understanding"]:
            images = ImageClients(traffic, self._args.seed)
            self._weights |= {images.image: 20, images.image_disconnect: 4, images.broken_image: 3}
            self._weights[probes.probe] += 4
        if info["allow_admin_without_key"]:
            self._weights[self._admin.admin] = 0.8
            folders = sorted(Path(self._args.model).glob("adapters/*"))
            if folders and (info["enable_lora"] or info["lora_paths"]):
                adapters = AdapterClients(traffic, probes, folders)
                await adapters.load_all()
                self._weights[adapters.swap_adapter] = 2
        traffic.adapters = [card["id"] for card in (await traffic.get("/v1/models"))["data"] if card["parent"]]
        if traffic.adapters:
            self._weights[probes.probe] += 4
        check(traffic.adapters or not info["enable_lora"], "no adapter was loaded", "try --allow-admin-without-key")

    async def _client(self) -> None:
        args, kinds, weights = self._args, list(self._weights), list(self._weights.values())
        for number in self._numbers:
            if len(self.failures) >= _MOST_FAILURES or time.monotonic() - self._started > 60 * args.minutes:
                return
            rng = random.Random(f"{args.seed}/{number}")  # A request is the same whichever client sends it.
            is_overfill = number % max(args.requests // _OVERFILLS, 1) == 0
            kind = self._probes.overfill if is_overfill else rng.choices(kinds, weights)[0]
            try:
                async with asyncio.timeout(args.timeout):
                    await kind(rng)
            except (BenchError, aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
                self.failures.append(f"request {number}, {kind.__name__}: {error!r}")
                print(self.failures[-1], flush=True)
            self._done[kind.__name__] += 1
            peak = self._host_mebibytes("VmHWM")  # A container's limit applies to this, and ulimit's does not.
            check(peak <= self._cap_mib, f"the server went over its cap of {self._cap_mib} MiB", peak)
            if (done := self._done.total()) % max(args.requests // 10, 1) == 0:
                self._memory.append(await asyncio.to_thread(self._memory_in_use))
                print(f"{done:7} requests {time.monotonic() - self._started:6.0f} s  {self._memory[-1]}", flush=True)

    async def _check_pool(self, pool: int) -> None:
        """Nothing is held when idle, and one request can still have the whole pool: a lost page would stop it."""
        for _ in range(50):  # Aborts take a few steps.
            (load,) = (await self._traffic.get("/v1/loads"))["loads"]
            if is_idle := not any(load.values()):
                break
            await asyncio.sleep(0.1)
        check(is_idle, "the idle server still holds something", load)
        body = {"input_ids": [9] * (pool - 8), "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}
        reply = await self._traffic.post("/generate", body)
        check(len(reply["output_ids"]) == 8, "a request as large as the pool was cut short", reply)
        print(f"The idle server holds nothing, and served a request of all {pool} tokens in its pool.")

    def _check_memory(self) -> None:
        """Caches and allocators fill in the first half, so only the second must be flat."""
        middle, last = self._memory[(len(self._memory) - 1) // 2], self._memory[-1]
        for name, mib in last.items():
            if mib - middle[name] > _ALLOWED_GROWTH_MIB:
                self.failures.append(f"{name} grew from {middle[name]} to {mib} in the second half")
                print(self.failures[-1])

    def _memory_in_use(self) -> dict[str, int]:
        gpu = gpu_mebibytes(self._server.process.pid)
        return {"host MiB": self._host_mebibytes("VmRSS")} | ({"GPU MiB": gpu} if gpu else {})

    def _host_mebibytes(self, field: str) -> int:
        status = Path(f"/proc/{self._server.process.pid}/status")
        found = re.search(rf"{field}:\s*(\d+)", status.read_text() if status.exists() else "")
        return int(found[1]) // 1024 if found else 0


async def soak(args: argparse.Namespace) -> bool:
    flags = ["--model", args.model, "--max-total-tokens", args.pool, "--slow-client-timeout", PATIENCE_SECONDS]
    flags += ["--request-memory-size", args.memory_cap * 2**20 // 4]
    async with (
        launch([*map(str, flags), *args.server_flags], args.server_log) as server,
        # Connections are kept, as real clients keep them; a new one for each request could use up the ports.
        aiohttp.ClientSession(
            f"http://127.0.0.1:{server.port}", connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as session,
        connect_narrowly(server.port) as narrow,
    ):
        trial = Soak(args, server, session, narrow)
        try:
            async with asyncio.timeout(60 * args.minutes + 2 * args.timeout):
                await trial.run()
        except (BenchError, aiohttp.ClientError, TimeoutError) as error:
            trial.failures.append(repr(error))
            print(repr(error))
        print(f"FAILED {len(trial.failures)} checks\n{server.log_tail()}" if trial.failures else "Passed.")
        return not trial.failures


def main() -> int:
    summary = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="a folder or hub name; `python -m bench.soak.model` writes a random one")
    add("--requests", type=int, default=5000, help="how many to send")
    add("--concurrency", type=int, default=32, help="clients at once")
    add("--pool", type=int, default=1024, help="tokens in the KV pool; at most the model's context")
    add("--longest-prompt", type=int, default=256, help="at least 64, and 64 below the pool")
    add("--tolerance", type=float, help="for probes; unset, 0.001 in float32 and otherwise half a mix-up's effect")
    add("--seed", type=int, default=0, help="picks the traffic")
    add("--timeout", type=float, default=120, help="seconds after which a request counts as hung")
    add("--probe-seconds", type=float, default=20, help="the longest that a probe may wait for its answer")
    add(
        "--memory-cap", type=int, default=1024, help="MiB of host memory that the server may add to what it starts with"
    )
    add("--minutes", type=float, default=60, help="stop and fail after this long")
    return 0 if uvloop.run(soak(parse_arguments(parser))) else 1


if __name__ == "__main__":
    sys.exit(main())
