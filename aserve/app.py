"""The server as an aiohttp application."""

import os
from collections.abc import AsyncIterator

from aiohttp import web

from aserve.actors.frontend import Frontend
from aserve.client import Engine

ENGINE_KEY = web.AppKey("engine", Engine)
"""`app[ENGINE_KEY]` is the application's `Engine`."""


def create_app(model: str | os.PathLike[str] | None = None, **settings: object) -> web.Application:
    """An application that starts and stops the model with itself, or with the host that mounts it.

    The settings are the command's flags in snake_case. Wrong ones raise `StartError`.
    """
    engine = Engine(model, **settings)
    frontend = Frontend(engine._service)
    app = frontend.application()
    app[ENGINE_KEY] = engine

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        async with engine:
            yield

    async def drain(app: web.Application) -> None:
        await frontend.drain()

    app.cleanup_ctx.append(lifetime)
    app.on_shutdown.append(drain)
    return app
