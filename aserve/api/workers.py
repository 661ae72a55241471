"""Threads for the work that would hold up the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aserve.api.errors import Unavailable
from aserve.api.types import Delta

T = TypeVar("T")

_THREADS = 4
_BULK_THREADS = 2
_INLINE_ENTRIES = 2**12


class Workers:
    def __init__(self) -> None:
        # Separate pools, so that slow grammars and huge texts never hold up plain prompts.
        self._text_pool = ThreadPoolExecutor(_THREADS, "aserve-text")
        self._grammar_pool = ThreadPoolExecutor(_THREADS, "aserve-grammar")
        self._bulk_pool = ThreadPoolExecutor(_BULK_THREADS, "aserve-bulk")
        self._is_closed = False
        self._last_grammar_began = 0.0

    def close(self) -> None:
        self._is_closed = True
        for pool in (self._text_pool, self._grammar_pool, self._bulk_pool):
            pool.shutdown(wait=False)

    async def run_text(self, work: Callable[[], T]) -> T:
        """For parsing, rendering, tokenizing or serializing one ordinary request."""
        return await self._run(self._text_pool, work)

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

    async def run_bulk(self, work: Callable[[], T]) -> T:
        """For a text that is tokenized whole, however long: that can take many seconds."""
        return await self._run(self._bulk_pool, work)

    async def serialize(self, serializer: Callable[[list[Delta]], T], deltas: list[Delta]) -> T:
        """Serialize on the event loop, or in a thread if the output is heavy."""
        if not is_heavy(deltas):
            return serializer(deltas)
        return await self.run_text(lambda: serializer(deltas))

    async def _run(self, pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        if self._is_closed:  # The pools are gone, but a shutdown's last replies still have to be serialized.
            return work()
        return await asyncio.get_running_loop().run_in_executor(pool, work)


def is_heavy(deltas: Iterable[Delta]) -> bool:
    """Whether this output holds thousands of tokens or logprobs: too much to serialize on the event loop."""
    return sum(map(_entries, deltas)) > _INLINE_ENTRIES


def _entries(delta: Delta) -> int:
    sample = delta.sample
    positions, repeated = len(delta.tokens), 0
    if delta.is_first:
        positions += len(sample.prefill.logprobs)
        repeated = len(sample.prompt) if sample.input.repeats_prompt else 0
    return repeated + positions * max(sample.input.logprobs_per_position, 1)
