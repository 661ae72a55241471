"""Feeds any number of requests to the service, at the pace at which it takes them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from aserve.actors.service import Service
from aserve.api.errors import Unavailable

T = TypeVar("T")

_FIRST_RETRY_SECONDS = 0.01
_LONGEST_RETRY_SECONDS = 1.0


async def for_each(service: Service, items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Begin the items in order, enough at once to keep the batch full. The first error cancels the rest."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    running = service.info.max_running_requests
    count = running + min(running, service.settings.max_queued_requests)  # One waits behind each that runs.
    workers = [asyncio.create_task(worker()) for _ in range(count)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


async def retry_while_busy(service: Service, attempt: Callable[[], Awaitable[T]]) -> T:
    """A full queue is no fault of the request, and offline there is no client who would try again."""
    delay = _FIRST_RETRY_SECONDS
    while True:
        try:
            return await attempt()
        except Unavailable:
            if not service.is_serving:
                raise
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
