"""The command's listening socket. It closes connections that send no request, so that they cannot use up its files.

A host application that mounts aserve has its own socket, and looks after such connections itself.
"""

import asyncio
import logging
import math
import resource
from collections.abc import Callable
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from aserve.http.body import MIN_TIMEOUT
from aserve.settings import Settings

logger = logging.getLogger(__name__)

_BACKLOG = 4096  # aiohttp's 128 drops connections in a burst.
_KEEPALIVE_SECONDS = 75.0  # Above the minute for which load balancers usually keep an idle connection.
_SWEEP_SECONDS = 0.5
_WARNING_SECONDS = 10.0


class _Connection(web.RequestHandler):
    def __init__(self, listener: "Listener", server: web.Server) -> None:
        self._listener, loop = listener, asyncio.get_running_loop()
        no_log = cast(logging.Logger, None)  # aiohttp documents None, which its annotation leaves out.
        super().__init__(server, loop=loop, access_log=no_log, keepalive_timeout=listener.keepalive_seconds)
        self.request: web.Request | None = None  # From its head's arrival until its reply has been sent.
        self.head_began: float | None = loop.time()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._listener.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._listener.connections.pop(self, None)

    def data_received(self, data: bytes) -> None:
        if self.request is None and self.head_began is None:
            self.head_began = asyncio.get_running_loop().time()
        super().data_received(data)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp would log a traceback for what is not HTTP."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        self._listener.on_refusal(status, "The request is not valid HTTP.")
        response = web.Response(status=status, text=message)
        response.force_close()
        return response

    @property
    def awaits_client(self) -> bool:
        return self.request is None or not self.request.content.is_eof()


class Listener:
    def __init__(self, settings: Settings, app: web.Application, on_refusal: Callable[[int, str], None]) -> None:
        """Make it before the application is set up."""
        self._settings = settings
        self._timeout = max(settings.slow_client_timeout, MIN_TIMEOUT)
        self.keepalive_seconds = max(self._timeout, _KEEPALIVE_SECONDS)
        self.on_refusal = on_refusal
        self.connections: dict[_Connection, None] = {}  # The one whose last request is oldest comes first.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = files - min(files // 4, 1024) if files > 0 else math.inf
        self._server: asyncio.Server | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last_warning = -math.inf
        app.middlewares.insert(0, self._track)

    async def start(self, runner: web.AppRunner) -> int:
        """Returns the port."""
        server, host, port = runner.server, self._settings.host, self._settings.port
        assert server
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Connection(self, server), host, port, backlog=_BACKLOG)
        return self._server.sockets[0].getsockname()[1]

    def close(self) -> None:
        if self._server:
            self._server.close()

    def add(self, connection: _Connection) -> None:
        loop = asyncio.get_running_loop()
        if len(self.connections) >= self._max_connections:
            self._make_room(loop.time())
        self.connections[connection] = None
        self._timer = self._timer or loop.call_later(_SWEEP_SECONDS, self._sweep)

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection, task = request.protocol, asyncio.current_task()
        assert isinstance(connection, _Connection) and task
        connection.request, connection.head_began = request, None
        if connection in self.connections:
            self.connections[connection] = self.connections.pop(connection)
        task.add_done_callback(lambda _: setattr(connection, "request", None))
        return await handler(request)

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_SWEEP_SECONDS, self._sweep) if self.connections else None
        overdue = loop.time() - self._timeout
        for connection in [one for one in self.connections if one.head_began and one.head_began < overdue]:
            self.on_refusal(408, f"No request came within {self._timeout:g} s (--slow-client-timeout).")
            self._drop(connection)

    def _make_room(self, now: float) -> None:
        """Many at once, so that the search is rare."""
        silent = [one for one in self.connections if one.awaits_client][: len(self.connections) // 8]
        if now - self._last_warning >= _WARNING_SECONDS:
            self._last_warning = now
            logger.warning(
                "%d connections are near the limit on open files (ulimit -n); closing %d that wait for their clients.",
                len(self.connections),
                len(silent),
            )
        for connection in silent:
            self._drop(connection)

    def _drop(self, connection: _Connection) -> None:
        del self.connections[connection]
        if connection.transport:
            connection.transport.abort()
