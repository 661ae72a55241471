"""Loads, replaces and unloads LoRA adapters while requests use them."""

import random
from functools import partial
from pathlib import Path

from bench.soak.probes import Probes
from bench.soak.traffic import Traffic, check


class AdapterClients:
    def __init__(self, traffic: Traffic, probes: Probes, folders: list[Path]) -> None:
        self._traffic = traffic
        self._probes = probes
        self._folders = folders

    async def load_all(self) -> None:
        """These stay, under their folders' names."""
        for folder in self._folders:
            await self._load(folder.name, folder)

    async def swap_adapter(self, rng: random.Random) -> None:
        """A request ends with the adapter that it began with, and the next gets what the name means by then."""
        name, (first, second) = f"swapped-{rng.getrandbits(64):016x}", rng.sample(self._folders, 2)
        await self._load(name, first)
        await self._probes.probe_alias(rng, first.name, name, partial(self._load, name, second))
        unload = partial(self._traffic.post, "/unload_lora_adapter", {"lora_name": name})
        await self._probes.probe_alias(rng, second.name, name, unload)
        status, text = await self._traffic.send("/v1/completions", {"model": name, "prompt": [7]})
        check(status == 400, f"HTTP {status} for an unloaded adapter", text)

    async def _load(self, name: str, folder: Path) -> None:
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        await self._traffic.post("/load_lora_adapter", body)
