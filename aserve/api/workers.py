"""Threads for the work that would hold up the event loop."""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aserve.api.errors import Unavailable
from aserve.api.types import Delta
from aserve.tokenization.cancellation import cancelled

T = TypeVar("T")

_GRAMMAR_THREADS = 4
_IMAGE_THREADS = 4  # Each may hold a decoded image of the largest size.
# The most bytes for each pool of text threads, and its threads. Few work on the largest, which bounds their memory.
_TEXT_POOLS = ((2**16, 4), (2**20, 4), (math.inf, 2))
_JSON_BYTES_PER_ENTRY = 64
_INLINE_ENTRIES = 2**12


class Workers:
    def __init__(self) -> None:
        # Separate pools, so that slow grammars and large texts never hold up smaller ones.
        self._text_pools = {most: ThreadPoolExecutor(threads, "aserve-text") for most, threads in _TEXT_POOLS}
        self._grammar_pool = ThreadPoolExecutor(_GRAMMAR_THREADS, "aserve-grammar")
        self._image_pool = ThreadPoolExecutor(_IMAGE_THREADS, "aserve-image")
        self._is_closed = False
        self._last_grammar_began = 0.0

    def close(self) -> None:
        self._is_closed = True
        for pool in (*self._text_pools.values(), self._grammar_pool, self._image_pool):
            pool.shutdown(wait=False)

    async def run_text(self, work: Callable[[], T], size: int = 0) -> T:
        """For parsing, rendering, tokenizing or serializing about `size` bytes."""
        return await self._run(next(pool for most, pool in self._text_pools.items() if size <= most), work)

    async def run_image(self, work: Callable[[], T]) -> T:
        return await self._run(self._image_pool, work)

    async def run_grammar(self, work: Callable[[], T], seconds: float) -> T:
        """Raises TimeoutError once `work` has run for `seconds`, and Unavailable if no thread frees up as long."""
        loop, began = asyncio.get_running_loop(), asyncio.Event()

        def announce_and_work() -> T:
            self._last_grammar_began = time.monotonic()
            loop.call_soon_threadsafe(began.set)
            return work()

        task = asyncio.create_task(self._run(self._grammar_pool, announce_and_work))
        try:
            while not began.is_set():
                try:
                    await asyncio.wait_for(began.wait(), seconds)
                except TimeoutError:
                    if time.monotonic() - self._last_grammar_began >= seconds:
                        raise Unavailable("Other requests' grammars are still compiling; try again later.") from None
            return await asyncio.wait_for(task, seconds)
        finally:
            task.cancel()

    async def serialize(self, serializer: Callable[[list[Delta]], T], deltas: list[Delta]) -> T:
        """Serialize on the event loop, or in a thread if the output is heavy."""
        if not is_heavy(deltas):
            return serializer(deltas)
        return await self.run_text(lambda: serializer(deltas), sum(map(_entries, deltas)) * _JSON_BYTES_PER_ENTRY)

    async def _run(self, pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        if self._is_closed:  # The pools are gone, but a shutdown's last replies still have to be serialized.
            return work()
        context, is_cancelled = contextvars.Context(), threading.Event()
        context.run(cancelled.set, is_cancelled)
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, context.run, work)
        finally:
            is_cancelled.set()


def is_heavy(deltas: Iterable[Delta]) -> bool:
    """Whether this output holds thousands of tokens or logprobs: too much to serialize on the event loop."""
    return sum(map(_entries, deltas)) > _INLINE_ENTRIES


def _entries(delta: Delta) -> int:
    sample = delta.sample
    positions, repeated = len(delta.tokens), 0
    if delta.is_first:
        positions += len(sample.prefill.logprobs)
        repeated = len(sample.prompt) if sample.input.repeats_prompt else 0
        repeated += len(sample.prefill.pooled) // _JSON_BYTES_PER_ENTRY
    return repeated + positions * max(sample.input.logprobs_per_position, 1)
