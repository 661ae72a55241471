"""Notices clients that have left or stopped reading, whatever the settings of the host's runner."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from aserve.actors.generation import Generation

_SWEEP_SECONDS = 0.05
_SECONDS_PER_CONNECTION = 0.0002  # More connections are swept less often, so that the cost per second stays the same.


@dataclass(slots=True)
class _Connection:
    generation: Generation | None  # None once only the reply is left to send.
    unsent: int = 0
    unsent_since: float = 0.0


class ConnectionWatch:
    """aiohttp tells a handler of a disconnect only if the runner is set to, so a timer looks while requests run."""

    def __init__(self, slow_client_timeout: float) -> None:
        self._patience = slow_client_timeout
        self._connections: dict[asyncio.Transport, _Connection] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watching(self, transport: asyncio.Transport | None, generation: Generation) -> Iterator[None]:
        if transport is None:
            raise ConnectionResetError("The client has left.")
        self._add(transport, generation)
        try:
            yield
        finally:
            del self._connections[transport]

    def watch_until_sent(self, transport: asyncio.Transport) -> None:
        """For a reply that aiohttp is about to write, and would hold for as long as its client does not read."""
        self._add(transport, None)

    def _add(self, transport: asyncio.Transport, generation: Generation | None) -> None:
        self._connections[transport] = _Connection(generation)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        pause = max(_SWEEP_SECONDS, len(self._connections) * _SECONDS_PER_CONNECTION)
        self._timer = loop.call_later(pause, self._sweep) if self._connections else None
        sent = []
        for transport, connection in self._connections.items():
            unsent = transport.get_write_buffer_size()
            if unsent != connection.unsent:
                connection.unsent, connection.unsent_since = unsent, loop.time()
            elif unsent and loop.time() - connection.unsent_since > self._patience:
                transport.abort()
            if connection.generation is None:
                if not unsent:
                    sent.append(transport)
            elif transport.is_closing():
                connection.generation.fail(ConnectionResetError("The client has left."))
        for transport in sent:
            del self._connections[transport]
