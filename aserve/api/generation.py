"""The samples of one call, and the mailbox through which their output reaches its reader."""

import asyncio
from collections.abc import Callable, Sequence

from aserve.api.types import Delta, Sample
from aserve.messages import Request


class Generation:
    """Output merges into one delta per sample until it is taken, so a slow reader gets fewer and larger events."""

    def __init__(
        self, samples: Sequence[Sample], requests: Sequence[Request], stream_interval: float, arrival_time: float
    ) -> None:
        self.samples = samples
        self.requests = requests
        self.stream_interval = stream_interval  # Tokens that make a delta worth a wake-up; infinite for a whole reply.
        self.arrival_time = arrival_time
        self.unfinished = len(samples)
        self.pending: dict[int, Delta] = {}
        self._spare: dict[int, Delta] = {}
        self.ready = False
        # May take output in place of the waiting reader, and says whether it did. The end always goes to the reader.
        self.direct_write: Callable[[], bool] | None = None
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self.admitted: asyncio.Future[None] = self._loop.create_future()

    @property
    def exhausted(self) -> bool:
        return not (self.unfinished or self.pending or self._error)

    def open_delta(self, sample: Sample) -> Delta:
        spare = self._spare.pop(sample.index, None)
        delta = self.pending[sample.index] = spare or Delta(sample, [], [], [])
        return delta

    def recycle(self, deltas: list[Delta]) -> None:
        """With thousands of streams, new deltas would outlive the young collections and set off full ones."""
        for delta in deltas:
            delta.tokens.clear()
            delta.token_texts.clear()
            delta.logprobs.clear()
            self._spare[delta.sample.index] = delta

    async def take(self) -> list[Delta]:
        """Wait for output. An error is raised once all the output before it has been taken."""
        while not self.ready:
            if self._error:
                if self.pending:
                    break
                raise self._error
            self._waiter = self._loop.create_future()
            await self._waiter
        return self.take_now()

    def take_now(self) -> list[Delta]:
        deltas = list(self.pending.values())
        self.pending.clear()
        self.ready = False
        return deltas

    async def whole(self) -> list[Delta]:
        """All the output, as one delta for each sample."""
        deltas = await self.take()
        if self._error:
            raise self._error
        return sorted(deltas, key=lambda delta: delta.sample.index)

    def wake(self) -> None:
        waiter = self._waiter
        if waiter is None or waiter.done():
            return
        if not (self.direct_write and self.unfinished and not self._error and self.direct_write()):
            waiter.set_result(None)

    def fail(self, error: Exception) -> None:
        if self.unfinished and not self._error:
            self._error = error
            self.wake()
