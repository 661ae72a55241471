"""Where the output of one API request waits between the detokenizer and the request's handler."""

import asyncio
import math
from collections.abc import Callable, Iterable

from aserve.api.types import Delta, Sample


class OutputCollector:
    """Output merges into one delta per sample until it is taken, so a slow reader gets fewer and larger events.

    It has one writer, the detokenizer, and one reader, the request's handler. Each keeps to its own methods below.
    """

    def __init__(self, num_samples: int, stream_interval: float) -> None:
        """`stream_interval` is the number of tokens that are worth waking the reader; infinite for a whole reply."""
        self._stream_interval = stream_interval
        self._unfinished = num_samples
        self._pending: dict[int, Delta] = {}  # By the sample's index.
        self._recycled: dict[int, Delta] = {}
        self._is_ready = False
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._direct_write: Callable[[], bool] | None = None

    @property
    def is_finished(self) -> bool:
        """Whether every sample has ended. The reader may not have taken the last output yet."""
        return not self._unfinished

    # The writer's side.

    def delta_for(self, sample: Sample) -> Delta:
        """The delta to which the sample's new output is added. Call `commit` afterwards."""
        delta = self._pending.get(sample.index)
        if delta is None:
            recycled = self._recycled.pop(sample.index, None)
            delta = self._pending[sample.index] = recycled or Delta(sample, [], [], [])
        return delta

    def commit(self, delta: Delta, is_first_or_last: bool) -> bool:
        """Say whether the reader has just become due for a `wake`."""
        if delta.finish:
            self._unfinished -= 1
        if self._is_ready:
            return False
        self._is_ready = (
            len(delta.tokens) >= self._stream_interval
            or not self._unfinished
            or (is_first_or_last and self._stream_interval < math.inf)
        )
        return self._is_ready

    def wake(self) -> None:
        waiter = self._waiter
        if waiter is None or waiter.done():
            return
        # The last output and errors always go to the reader, which has to end the response.
        if not (self._direct_write and self._unfinished and not self._error and self._direct_write()):
            waiter.set_result(None)

    # Either side: the writer if generating fails, the reader if its connection does.

    def fail(self, error: Exception) -> None:
        """Make `take` raise the error, unless all the output is already here."""
        if self._unfinished and not self._error:
            self._error = error
            self.wake()

    # The reader's side.

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing is left to take, now or later."""
        return not (self._unfinished or self._pending or self._error)

    def set_direct_write(self, write: Callable[[], bool] | None) -> None:
        """`write` runs instead of waking the reader. It takes the output and returns True, or declines with False."""
        self._direct_write = write

    async def take(self) -> list[Delta]:
        """Wait for output. An error is raised once all the output before it has been taken."""
        while not self._is_ready:
            if self._error:
                if self._pending:
                    break
                raise self._error
            self._waiter = self._loop.create_future()
            await self._waiter
        return self.take_nowait()

    def take_nowait(self) -> list[Delta]:
        deltas = list(self._pending.values())
        self._pending.clear()
        self._is_ready = False
        return deltas

    async def take_all(self) -> list[Delta]:
        """The whole output, as one delta for each sample, in order. Needs an infinite `stream_interval`."""
        deltas = await self.take()
        if self._error:
            raise self._error
        return sorted(deltas, key=lambda delta: delta.sample.index)

    def peek(self) -> Iterable[Delta]:
        return self._pending.values()

    def recycle(self, deltas: list[Delta]) -> None:
        """Hand back deltas for reuse.

        With thousands of streams, new deltas would survive the garbage collector's young generations, and so set off
        full collections.
        """
        for delta in deltas:
            delta.tokens.clear()
            delta.token_texts.clear()
            delta.logprobs.clear()
            self._recycled[delta.sample.index] = delta
