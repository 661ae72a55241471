"""Clients that read more slowly than the server writes, or not at all, until its buffers are full."""

import asyncio
import json
import random
import socket
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from bench.soak.traffic import Traffic, check

PATIENCE_SECONDS = 4
"""The server's --slow-client-timeout."""

_TOKENS = 48
_DONE = b"\n\ndata: [DONE]\n\n"


def connect_narrowly(port: int) -> aiohttp.ClientSession:
    """On loopback the kernel would take megabytes off the server. It sizes that buffer by the segment."""

    def make_socket(address: tuple) -> socket.socket:
        narrow = socket.socket(*address[:3])
        narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        return narrow

    connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=make_socket)
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, read_bufsize=2**12)


class SlowClients:
    def __init__(self, traffic: Traffic, session: aiohttp.ClientSession) -> None:
        self._traffic = traffic
        self._session = session
        self.outcomes: Counter[str] = Counter()

    async def slow_reader(self, rng: random.Random) -> None:
        """It gets everything, in fewer events."""
        async with self._stream(rng) as content:
            received = b""
            for _ in range(4):
                await asyncio.sleep(rng.uniform(0, PATIENCE_SECONDS / 16))
                received += await content.readany()
            _check_complete(received + await content.read())

    async def stalled_reader(self, rng: random.Random) -> None:
        """It is cut, unless the request was held up, or its events merged so far that the buffers took them all."""
        async with self._stream(rng) as content:
            received = await content.readany()
            await asyncio.sleep(1.5 * PATIENCE_SECONDS)
            try:
                received += await content.read()
            except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError):
                self.outcomes["cut"] += 1
            else:
                _check_complete(received)
                self.outcomes["served"] += 1

    @asynccontextmanager
    async def _stream(self, rng: random.Random) -> AsyncIterator[aiohttp.StreamReader]:
        """Each event repeats all logprobs so far, which makes megabytes out of little work."""
        body = {
            "input_ids": rng.choice(self._traffic.prefixes)[:32],
            "sampling_params": {"max_new_tokens": _TOKENS, "ignore_eos": True},
            "stream": True,
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 32,
        }
        async with self._session.post("/generate", json=body, raise_for_status=True) as reply:
            yield reply.content


def _check_complete(received: bytes) -> None:
    check(received.endswith(_DONE), "the stream did not end properly", received[-400:])
    last = json.loads(received.removesuffix(_DONE).rpartition(b"data: ")[2])
    scored = [token for _, token, _ in last["meta_info"]["output_token_logprobs"]]
    check(len(scored) == _TOKENS and scored == last["output_ids"], "tokens were lost or repeated", last["output_ids"])
