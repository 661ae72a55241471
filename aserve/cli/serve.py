"""`aserve serve`: listen, load, serve until a signal, drain."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Coroutine
from typing import Any

from aserve.cli.head_start import hash_triton, import_transformers, wake_gpu
from aserve.errors import AserveError, EngineError, StartError
from aserve.process import tune_process
from aserve.settings import Settings

logger = logging.getLogger(__name__)

_OPEN_FILES = 2**16
_LAST_STEP_SECONDS = 5.0
_LAST_WRITES_SECONDS = 2.0
_LAST_WORK_SECONDS = 1.0


def run(settings: Settings, arguments: argparse.Namespace) -> int:
    # Starting makes a million objects that stay, and collections would visit them again and again.
    if not settings.enable_torch_compile:  # Compiling makes too much garbage for that.
        gc.disable()
    wake_gpu(settings)
    if settings.has_followers and settings.nnodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    _allow_many_connections()
    import uvloop

    try:
        uvloop.run(_serve(settings))
    except AserveError as error:
        if not isinstance(error, EngineError) and not settings.has_followers:  # Else a collective may never return.
            raise
        print(f"aserve: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # A normal exit would wait for a frozen thread or device.
    _leave_busy_workers()
    return 0


def _leave_busy_workers() -> None:
    """Exit at once if a worker thread is still busy for a request that has ended; Python would wait for it."""
    for thread in threading.enumerate():
        if not (thread.daemon or thread is threading.current_thread()):
            thread.join(_LAST_WORK_SECONDS)
            if thread.is_alive():
                os._exit(0)


def _allow_many_connections() -> None:
    """Each connection is an open file, and a shell's usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))


async def _serve(settings: Settings) -> None:
    from aiohttp import web

    from aserve.actors.frontend import Frontend
    from aserve.actors.service import Service
    from aserve.cli.node import FollowerNode
    from aserve.http.listener import Listener

    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)

    async def until_signal(work: Coroutine[Any, Any, None]) -> bool:
        """Say whether the work ended before the next signal."""
        task, waiter = asyncio.create_task(work), asyncio.create_task(signalled.wait())
        await asyncio.wait([task, waiter], return_when=asyncio.FIRST_COMPLETED)
        waiter.cancel()
        signalled.clear()
        if task.cancel():
            return False
        task.result()
        return True

    async def start() -> None:
        if not settings.node_rank:  # Other nodes only watch over their ranks' processes.
            importing = asyncio.to_thread(import_transformers, settings.trust_remote_code)
            await asyncio.gather(importing, asyncio.to_thread(hash_triton, settings))
        await service.start()

    service = FollowerNode(settings) if settings.node_rank else Service(settings)
    frontend = service if isinstance(service, FollowerNode) else Frontend(service)
    app = frontend.application()
    listener = Listener(settings, app, frontend.record_unread if isinstance(frontend, Frontend) else lambda *_: None)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_LAST_WRITES_SECONDS)
    await runner.setup()
    try:
        try:  # Before loading, so that a port in use shows at once and probes get an answer.
            port = await listener.start(runner)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            raise StartError(f"Cannot listen on {settings.host}:{settings.port}: {cause}.") from error
        if not await until_signal(start()):
            os._exit(0)  # Nothing needs saving, and a normal exit would wait for a download or a compiler.
        tune_process()
        gc.enable()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        logger.info("Listening on http://%s:%d", host, port)
        logger.info("The server is fired up and ready to roll!")  # Launch scripts wait for these words.
        await until_signal(service.wait_closed())
        logger.info("Finishing the live requests; a second signal cuts them short.")
        if await until_signal(frontend.drain()) and isinstance(service, Service):
            await service.wait_closed()  # Raises if the engine died meanwhile.
    finally:
        _, unclosed = await asyncio.wait([asyncio.create_task(service.close())], timeout=_LAST_STEP_SECONDS)
        listener.close()
        await runner.cleanup()
    if unclosed:
        logger.warning("The engine is still in a step; exiting without it.")
        os._exit(0)
