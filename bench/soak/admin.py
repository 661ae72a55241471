"""A trainer that interrupts the traffic, in ways that must change no answer."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bench.soak.traffic import Traffic, any_moment, check


class AdminClient:
    def __init__(self, traffic: Traffic, model_path: str) -> None:
        self._traffic = traffic
        self._model_path = model_path
        self._lock = asyncio.Lock()  # One operation would end another's pause.
        self._operations = itertools.cycle([self._release, self._update, self._pause, self._flush, self._paused_update])
        self.outcomes: Counter[str] = Counter()

    async def admin(self, rng: random.Random) -> None:
        async with self._lock:
            operation = next(self._operations)
            await operation(rng)
            self.outcomes[operation.__name__.lstrip("_")] += 1

    async def _pause(self, rng: random.Random) -> None:
        async with self._paused(rng.choice(["retract", "in_place"])):
            await asyncio.sleep(any_moment(rng))

    async def _flush(self, rng: random.Random) -> None:
        status, text = await self._traffic.send("/flush_cache", {})
        check(status in (200, 400), f"HTTP {status} for a flush while requests may run", text)
        async with self._paused("retract"):
            status, text = await self._traffic.send("/flush_cache", {})
            check(status == 200, f"HTTP {status} for a flush in a pause", text)

    async def _update(self, rng: random.Random) -> None:
        version = f"soak-{rng.getrandbits(32)}"
        body = {"model_path": self._model_path, "weight_version": version}
        await self._traffic.post("/update_weights_from_disk", body)
        info = await self._traffic.get("/model_info")
        check(info["weight_version"] == version, f"the weights are not {version}", info)

    async def _paused_update(self, rng: random.Random) -> None:
        async with self._paused(rng.choice(["retract", "in_place"])):
            await self._update(rng)

    async def _release(self, rng: random.Random) -> None:
        tags = rng.choice([["weights", "kv_cache"], ["kv_cache", "weights", "cuda_graph"], ["kv_cache"], ["weights"]])
        async with self._paused("retract"):
            await self._traffic.post("/release_memory_occupation", {"tags": tags})
        await asyncio.sleep(any_moment(rng))  # Now only the release holds the requests back.
        for tag in tags:
            await self._traffic.post("/resume_memory_occupation", {"tags": [tag]})

    @asynccontextmanager
    async def _paused(self, mode: str) -> AsyncIterator[None]:
        """The mode `abort` would fail the other clients' checks."""
        await self._traffic.post("/pause_generation", {"mode": mode})
        try:
            yield
        finally:
            await self._traffic.post("/continue_generation", {})
