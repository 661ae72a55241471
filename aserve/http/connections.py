"""Notices clients that have left or stopped reading, whatever the settings of the host's runner."""

import asyncio
import contextlib
import fcntl
import sys
import termios
from collections.abc import AsyncIterator
from dataclasses import dataclass

_SWEEP_SECONDS = 0.05
_SECONDS_PER_CONNECTION = 0.0002  # More connections are swept less often, so that the cost per second stays the same.


@dataclass(slots=True)
class _Connection:
    # The cancel scope of the handler while that runs; afterwards, the task that writes a large reply.
    work: asyncio.Timeout | asyncio.Task[object]
    backlog: int = 0  # Unsent bytes at the last sweep.
    backlog_since: float = 0.0


class ConnectionMonitor:
    """Polls the connections of live requests, since aiohttp reports a disconnect only with `handler_cancellation`."""

    def __init__(self, slow_client_timeout: float) -> None:
        self._timeout = slow_client_timeout
        self._connections: dict[asyncio.Transport, _Connection] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def watching(self, transport: asyncio.Transport | None) -> AsyncIterator[None]:
        """Cancels the block once the client has left, and raises ConnectionResetError in its place."""
        if transport is not None:
            try:
                async with asyncio.timeout(None) as scope:
                    self._add(transport, scope)
                    yield
                return
            except TimeoutError:
                if not scope.expired():
                    raise
            finally:
                del self._connections[transport]
        raise ConnectionResetError("The client has left.")

    def watch_until_sent(self, transport: asyncio.Transport | None) -> None:
        """For a reply that aiohttp is about to write, and would hold for as long as its client does not read."""
        if transport and (task := asyncio.current_task()):
            self._add(transport, task)

    @property
    def is_idle(self) -> bool:
        return not self._connections

    def _add(self, transport: asyncio.Transport, work: asyncio.Timeout | asyncio.Task[object]) -> None:
        self._connections[transport] = _Connection(work)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        pause = max(_SWEEP_SECONDS, len(self._connections) * _SECONDS_PER_CONNECTION)
        self._timer = loop.call_later(pause, self._sweep) if self._connections else None
        sent = []
        for transport, connection in self._connections.items():
            backlog = _backlog(transport)
            if backlog != connection.backlog:
                connection.backlog, connection.backlog_since = backlog, loop.time()
            elif backlog and loop.time() - connection.backlog_since > self._timeout:
                transport.abort()
            if isinstance(connection.work, asyncio.Timeout):
                if transport.is_closing() and connection.work.when() is None:
                    connection.work.reschedule(loop.time())
            elif not backlog and (connection.work.done() or transport.is_closing()):
                sent.append(transport)
        for transport in sent:
            del self._connections[transport]


def _backlog(transport: asyncio.Transport) -> int:
    """Bytes that wait for the client. The kernel's queue shows a slow reader's progress long before ours does."""
    try:
        buffered = transport.get_write_buffer_size()
        if not (buffered or transport.get_extra_info("sslcontext")):  # TLS hides the buffer beneath it.
            return 0
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except (AttributeError, OSError, ValueError):  # Each kind of transport fails in its own way once it is closed.
        return 0
    return buffered + int.from_bytes(queued, sys.byteorder)
