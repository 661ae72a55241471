"""Notices clients that have left or stopped reading, whatever the settings of the host's runner."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from aserve.actors.generation import Generation

_SWEEP_SECONDS = 0.05


@dataclass(slots=True)
class _Connection:
    transport: asyncio.Transport
    unsent: int = 0
    unsent_since: float = 0.0


class ConnectionWatch:
    """aiohttp tells a handler of a disconnect only if the runner is set to, so a timer looks while requests run."""

    def __init__(self, slow_client_timeout: float) -> None:
        self._patience = slow_client_timeout
        self._connections: dict[Generation, _Connection] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watching(self, transport: asyncio.Transport | None, generation: Generation) -> Iterator[None]:
        if transport is None:
            raise ConnectionResetError("The client has left.")
        self._connections[generation] = _Connection(transport)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        try:
            yield
        finally:
            del self._connections[generation]

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_SWEEP_SECONDS, self._sweep) if self._connections else None
        for generation, connection in self._connections.items():
            transport = connection.transport
            if transport.is_closing():
                generation.fail(ConnectionResetError("The client has left."))
            elif (unsent := transport.get_write_buffer_size()) != connection.unsent:
                connection.unsent, connection.unsent_since = unsent, loop.time()
            elif unsent and loop.time() - connection.unsent_since > self._patience:
                transport.abort()
