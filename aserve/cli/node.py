"""`aserve serve` on every node but 0: it runs that node's follower processes and answers health checks."""

import asyncio
import logging

from aiohttp import web

from aserve.engine.distributed.heartbeat import GRACE_SECONDS, HeartbeatMonitor, rank_name
from aserve.engine.distributed.process import FollowerProcess
from aserve.errors import EngineError, StartError
from aserve.settings import Settings

logger = logging.getLogger(__name__)

_HEALTH_PATHS = ("/health", "/health_generate", "/ready")


class FollowerNode:
    """Has the methods of `Service` that `aserve serve` calls, but takes no requests. Create it on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._processes: list[FollowerProcess] = []
        self._ready = False
        self._ready_or_ended = asyncio.Event()
        self._ended = asyncio.Event()
        self._cause: str | None = None
        loop = asyncio.get_running_loop()
        # Rank 0 cannot tell this node about a frozen rank if that rank is the node's only one, so the node watches its
        # ranks too. It waits longer than rank 0, which would otherwise see the rank killed and report it as dead.
        self._monitor = HeartbeatMonitor(
            settings,
            on_end=lambda cause: loop.call_soon_threadsafe(self._on_end, cause),
            on_ready=lambda: loop.call_soon_threadsafe(self._on_ready),
            extra_seconds=GRACE_SECONDS,
        )

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        return app

    async def start(self) -> None:
        settings = self._settings
        first = settings.node_rank * settings.ranks_per_node
        logger.info("Joining node 0 at %s.", settings.dist_init_addr)
        for rank in range(first, first + settings.ranks_per_node):
            process = FollowerProcess(settings, rank)
            self._processes.append(process)
            self._monitor.watch(process.connection, rank_name(settings, rank))
        await self._ready_or_ended.wait()
        if not self._ready:
            raise StartError(self._cause or "Node 0 was stopped while the ranks started.")

    async def wait_closed(self) -> None:
        await self._ended.wait()
        if self._cause:
            raise EngineError(self._cause)

    async def drain(self) -> None:
        """Waits for node 0 to end, since it needs this node's ranks to finish its requests."""
        await asyncio.wait([asyncio.create_task(self._ended.wait())], timeout=self._settings.shutdown_timeout)

    async def close(self) -> None:
        self._on_end(None)
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        self._monitor.end(None)  # Only now: a rank that passed this on would make node 0 take it for a clean stop.
        self._monitor.wait_closed()

    def _on_ready(self) -> None:
        """A rank reports ready after a barrier, so one report speaks for the whole TP group."""
        self._ready = True
        self._ready_or_ended.set()

    def _on_end(self, cause: str | None) -> None:
        if not self._ended.is_set():
            self._cause = cause
            self._ended.set()
            self._ready_or_ended.set()

    async def _answer(self, request: web.Request) -> web.Response:
        if request.path not in _HEALTH_PATHS:
            status, message = 404, f"This is node {self._settings.node_rank}; only node 0 takes requests."
        elif self._ended.is_set():
            status, message = 503, self._cause or "The server has shut down."
        elif not self._ready:
            status, message = 503, "The server is starting."
        else:
            return web.Response()
        return web.json_response({"error": {"message": message}}, status=status)
