"""Clients that would take all the places, connections or memory if the server let them."""

import asyncio
import io
import random
from contextlib import closing, suppress

import aiohttp
import orjson

from bench.soak.slow import PATIENCE_SECONDS
from bench.soak.traffic import Traffic, check

_PROMPTS, _SAMPLES, _TOKENS = 32, 32, 32
_BODY_LIMIT = 32 * 2**20  # The default of --max-body-size.
_HEAD = b"POST /generate HTTP/1.1\r\nHost: soak\r\n"
_UNFINISHED = (b"", _HEAD, _HEAD + b"Content-Length: 999999\r\n\r\n{")


class GreedyClients:
    def __init__(self, traffic: Traffic, session: aiohttp.ClientSession, port: int) -> None:
        self._traffic = traffic
        self._session = session
        self._port = port
        self.batch_samples = 0  # Those that have ended.

    async def send_batches(self, rng: random.Random) -> None:
        """Keeps up to a thousand samples waiting, until it is cancelled."""
        while True:
            prompts = [self._traffic.prompt(rng)[:32] for _ in range(_PROMPTS)]
            body = {"prompt": prompts, "n": _SAMPLES, "max_tokens": _TOKENS, "ignore_eos": True, "stream": True}
            headers = {"Authorization": "Bearer batch"}
            async with self._session.post(
                "/v1/completions", json=body, headers=headers, raise_for_status=True
            ) as reply:
                async for line in reply.content:
                    check(b'"error"' not in line, "a batch failed", line)
                    self.batch_samples += b'"finish_reason":"length"' in line

    async def stalled_connection(self, rng: random.Random) -> None:
        """It sends nothing, half a head or half a body, and is closed or gets 408."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with closing(writer), suppress(ConnectionError):
            writer.write(rng.choice(_UNFINISHED))
            answer = await asyncio.wait_for(reader.readline(), 3 * PATIENCE_SECONDS)
            check(not answer or b" 408 " in answer, "a stalled connection got the wrong answer", answer)

    async def oversized(self, rng: random.Random) -> None:
        """Each is refused for its size, or for the memory that others like it hold."""
        route, make_body, status = rng.choice(
            [
                ("/v1/completions", lambda: {"prompt": "a" * _BODY_LIMIT}, 413),
                ("/v1/completions", lambda: {"prompt": "1 " * (_BODY_LIMIT // 8)}, 400),
                ("/v1/completions", lambda: {"prompt": [7] * (_BODY_LIMIT // 8)}, 400),
                ("/v1/completions", lambda: {"prompt": [7] * 64, "n": 4096, "echo": True, "logprobs": 200}, 400),
                ("/tokenize", lambda: {"prompt": "1 " * (_BODY_LIMIT // 2 - 99)}, 400),
            ]
        )
        async with self._session.post(route, data=io.BytesIO(orjson.dumps(make_body()))) as reply:
            check(reply.status in (status, 503), f"HTTP {reply.status} for an oversized body", await reply.text())
