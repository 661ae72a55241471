"""What a request may cost.

Bytes: its body has at most --max-body-size. All requests in progress together hold at most --request-memory-size of
the host's memory, and one of them half of that.

Tokens: each prompt with its output fits the context and the KV pool.

Seconds: it ends at its `timeout`, or else at --request-timeout, and as soon as its client leaves.

The shape of a request is bounded as well, wherever it multiplies work on a thread that all requests share.
"""

import asyncio
import contextlib
import os
import resource
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from aserve.api.errors import DeadlineExceeded, Unavailable
from aserve.errors import RequestError
from aserve.settings import Settings

MAX_ENTRIES = 4096
"""In any list of options, and samples in one request."""
MAX_CHARS = 4096
"""In a name or a stop."""
MAX_STOPS = 32
"""Each is searched for after every token."""
MAX_TOP_LOGPROBS = 256
MAX_CONTAINERS = 1_000_000
"""In a body. The JSON parser holds the GIL, and more would stall every stream for seconds."""

# Estimates of what is held until the reply has been sent, with all its copies.
BYTES_PER_BODY_BYTE = 8
BYTES_PER_SAMPLE = 4096
BYTES_PER_PROMPT_TOKEN = 8
BYTES_PER_REPLY_TOKEN = 64
BYTES_PER_LOGPROB = 240
BYTES_PER_GRAMMAR_CHAR = 8
BYTES_PER_POOLED_VALUE = 32

_MOST_DEFAULT_BYTES = 16 << 30
_SMALL_BYTES = 1 << 20  # The last eighth of the memory is kept for requests that hold less than this.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class RequestMemory:
    """The count of what requests hold. Only the event loop changes it."""

    def __init__(self, settings: Settings) -> None:
        self.size = settings.request_memory_size or min(_memory_limit() // 4, _MOST_DEFAULT_BYTES)
        self.used = 0


class Lease:
    """One request's part of the memory."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._held = 0
        self._is_closed = False

    @property
    def room(self) -> int:
        """How much more it may ever hold."""
        return self._memory.size // 2 - self._held

    def check(self, size: int, purpose: str) -> None:
        """Refuse a size that can never fit, or that does not fit now."""
        memory = self._memory
        if size > self.room:
            needed, allowed = -(-(self._held + size) // 2**20), memory.size // 2**21
            raise RequestError(
                f"The request needs {needed} MiB of memory with {purpose}, and one may hold {allowed} MiB "
                "(half of --request-memory-size)."
            )
        reserve = 0 if self._held + size <= _SMALL_BYTES else memory.size // 8
        if size and memory.used + size > memory.size - reserve:
            raise Unavailable(f"Other requests hold the memory for {purpose} (--request-memory-size); try again.")

    def grow(self, size: int, purpose: str) -> None:
        """A negative size gives memory back."""
        if self._is_closed:
            return
        if size > 0:
            self.check(size, purpose)
        self._held += size
        self._memory.used += size

    def close(self) -> None:
        self.grow(-self._held, "")
        self._is_closed = True


class Deadline(NamedTuple):
    end: float  # On the monotonic clock.
    error: DeadlineExceeded

    @property
    def seconds_left(self) -> float:
        return self.end - time.monotonic()


def deadline_of(settings: Settings, timeout: float | None, arrival_time: float) -> Deadline | None:
    seconds, source = (timeout, "its timeout") if timeout else (settings.request_timeout, "--request-timeout")
    if not seconds:
        return None
    error = DeadlineExceeded(f"The request did not finish within {seconds:g} s ({source}).")
    return Deadline(arrival_time + seconds, error)


@contextlib.asynccontextmanager
async def within(deadline: Deadline | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(deadline.seconds_left if deadline else None):
            yield
    except TimeoutError as error:
        raise deadline.error if deadline else error from None


def _memory_limit() -> int:
    """The least of the host's memory, the container's limit and the process's own."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
