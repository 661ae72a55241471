"""The server as an aiohttp application."""

import os
from collections.abc import AsyncIterator
from contextvars import ContextVar

from aiohttp import web

from aserve.actors.frontend import Frontend
from aserve.client import Engine

ENGINE_KEY = web.AppKey("engine", Engine)
"""`app[ENGINE_KEY]` is the application's `Engine`."""

# The mounted applications that this task has started. A host starts all of its own in one task.
_MOUNTED: ContextVar[tuple[web.Application, ...]] = ContextVar("aserve_mounted", default=())


def create_app(model: str | os.PathLike[str] | None = None, **settings: object) -> web.Application:
    """An application that starts and stops the model with itself, or with the host that mounts it.

    The settings are the command's flags in snake_case. Wrong ones raise `StartError`.
    """
    engine = Engine(model, **settings)
    frontend = Frontend(engine._service)
    app = frontend.application()
    app[ENGINE_KEY] = engine

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        await (_start_mounted(app) if app.pre_frozen else engine.start())  # Mounting pre-freezes an application.
        try:
            yield
        finally:
            await engine.close()

    async def drain(app: web.Application) -> None:
        await frontend.drain()

    app.cleanup_ctx.append(lifetime)
    app.on_shutdown.append(drain)
    return app


async def _start_mounted(app: web.Application) -> None:
    """Start the engine, or else close those that its host started before it.

    aiohttp cleans up none of the mounted applications of a host whose start-up has failed.
    """
    earlier = [other for other in _MOUNTED.get() if not other.frozen]  # A host that has started freezes its own.
    try:
        await app[ENGINE_KEY].start()
    except BaseException:
        _MOUNTED.set(())
        for other in reversed(earlier):
            await other[ENGINE_KEY].close()
        raise
    _MOUNTED.set((*earlier, app))
