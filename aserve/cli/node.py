"""`aserve serve` on a node other than the first: it keeps that node's ranks, and answers health checks."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from aserve.engine.distributed.process import FollowerProcess
from aserve.engine.distributed.rendezvous import rank_name
from aserve.errors import EngineError, StartError
from aserve.settings import Settings

logger = logging.getLogger(__name__)

_HEALTH_PATHS = ("/health", "/health_generate", "/ready")


class FollowerNode:
    """To the command it is a `Service` that takes no requests."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._children: list[FollowerProcess] = []
        self._warm: set[int] = set()
        self._settled = asyncio.Event()  # Every rank is warm, or the cluster has ended.
        self._ended = asyncio.Event()
        self._cause: str | None = None

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        return app

    async def start(self) -> None:
        settings = self._settings
        assert settings.rendezvous is not None
        first = settings.node_rank * settings.ranks_per_node
        logger.info("Joining node 0 at %s.", settings.dist_init_addr)
        for rank in range(first, first + settings.ranks_per_node):
            self._children.append(child := FollowerProcess(settings, rank, settings.rendezvous))
            asyncio.get_running_loop().add_reader(child.reports.fileno(), self._read, child)
        await self._settled.wait()
        if len(self._warm) < len(self._children):
            raise StartError(self._cause or "Node 0 was stopped while the ranks started.")

    async def wait_closed(self) -> None:
        await self._ended.wait()
        if self._cause:
            raise EngineError(self._cause)

    async def drain(self) -> None:
        """Node 0 may be finishing requests with these ranks."""
        await asyncio.wait([asyncio.create_task(self._ended.wait())], timeout=self._settings.shutdown_timeout)

    async def close(self) -> None:
        self._end(None)
        for child in self._children:
            child.kill()
        for child in self._children:
            child.reap()

    def _read(self, child: FollowerProcess) -> None:
        died: Mapping[str, Any] = {"end": f"{rank_name(self._settings, child.rank).capitalize()} has died."}
        reports = child.reports.receive()
        for report in [died] if reports is None else reports:
            if "end" in report:
                self._end(report["end"])
            else:
                self._warm.add(child.rank)
        if len(self._warm) == len(self._children):
            self._settled.set()

    def _end(self, cause: str | None) -> None:
        if not self._ended.is_set():
            self._cause = cause
            self._ended.set()
            self._settled.set()
            for child in self._children:
                asyncio.get_running_loop().remove_reader(child.reports.fileno())

    async def _answer(self, request: web.Request) -> web.Response:
        if request.path not in _HEALTH_PATHS:
            status, message = 404, f"This is node {self._settings.node_rank}; only node 0 takes requests."
        elif self._ended.is_set():
            status, message = 503, self._cause or "The server has shut down."
        elif not self._settled.is_set():
            status, message = 503, "The server is starting."
        else:
            return web.Response()
        return web.json_response({"error": {"message": message}}, status=status)
