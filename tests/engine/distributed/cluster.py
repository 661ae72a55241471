"""Ranks as threads, which start at once, and nodes as processes. All of them use the loopback interface."""

import asyncio
import contextlib
import os
import re
import socket
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from aserve.engine.distributed.follower import follow
from aserve.engine.distributed.rendezvous import FollowerPeers
from tests.command import process
from tests.harness import Harness
from tests.models import quantized

_USUAL_ENVIRONMENT = dict(os.environ)
# torch's flight recorder registers each group without a lock, which can crash a process that holds several ranks.
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster(Harness):
    """Each rank is a node of its own, so rank 0 starts no process. `changes` has settings by rank; None is absent."""

    def __init__(self, folder, ranks, changes=None, **settings):
        self.port = free_port()
        super().__init__(folder, tp_size=ranks, nnodes=ranks, dist_init_addr=f"127.0.0.1:{self.port}", **settings)
        changes = {rank: {} for rank in range(1, ranks)} | (changes or {})
        own = [replace(self.settings, **{"node_rank": r, **more}) for r, more in changes.items() if more is not None]
        self.followers = [FollowerPeers(one, one.node_rank, lambda cause: None) for one in own]
        self._threads = [threading.Thread(target=follow, args=(f, lambda: None), daemon=True) for f in self.followers]

    def __enter__(self):
        self.thread.start()
        try:
            for follower, thread in zip(self.followers, self._threads, strict=True):
                self._await_port()
                follower.connect(self.settings.rendezvous)
                thread.start()
            self.info = self.next_event()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.thread.close()
        for follower, thread in zip(self.followers, self._threads, strict=True):
            if not follower.ended.wait(2):  # It came too late to hear of the end.
                follower.end(None)
            thread.join(30)
            assert not thread.is_alive()

    def _await_port(self):
        """Spares the followers the pause between their attempts to connect."""
        for _ in range(100):
            with contextlib.suppress(OSError), socket.create_connection(self.settings.rendezvous):
                return
            threading.Event().wait(0.005)


@contextlib.contextmanager
def rounding_by_rank(ranks, widths):
    """Makes `quantized.simulate` scale inputs of these widths in pieces, as ranks that each hold one piece do."""
    whole = quantized.quantize

    def in_pieces(x, dtype, block):
        return whole(x, dtype, (1, block[1] // ranks) if block[1] == x.shape[1] and x.shape[1] in widths else block)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized, "quantize", in_pieces)
        yield


class Node:
    def __init__(self, process):
        self.process = process
        self.log = ""
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        while text := await self.process.stdout.read(1 << 16):
            self.log += text.decode(errors="replace")

    async def until(self, condition):
        async with asyncio.timeout(500):
            while not condition():
                assert not self._reading.done(), self.log
                await asyncio.sleep(0.02)

    async def url(self):
        await self.until(lambda: "ready to roll" in self.log)
        return re.search(r"http://[\d.:]+", self.log)[0]

    async def status(self):
        """The log ends only once the node's ranks, which share it, have exited too."""
        async with asyncio.timeout(60):
            await self._reading
            return await self.process.wait()

    def ranks(self):
        return children(self.process.pid)


def children(parent):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            own = int((folder / "stat").read_text().rpartition(")")[2].split()[1]) == parent
            if own and b"aserve.engine.distributed" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextlib.asynccontextmanager
async def launched(*words):
    async with process("-m", "aserve", *words, env={**_USUAL_ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ""}) as child:
        node = Node(child)
        try:
            yield node
        finally:
            if child.returncode is None:
                child.kill()
            await node.status()
