"""An event loop on a thread of its own, so that an `Engine` can be called from code that is not asynchronous."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aserve.client import Engine
from aserve.errors import EngineError

T = TypeVar("T")


class LoopThread:
    """The caller's thread may have a running loop, as a notebook's has, so the engine cannot use that thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._is_stopping = False
        self._lock = threading.Lock()  # No call may reach the loop after the stop, since nothing would answer it.
        self._thread = threading.Thread(target=self._main, name="aserve-loop", daemon=True)
        self._thread.start()

    def run(self, call: Callable[[], Awaitable[T]]) -> T:
        """Block until the call has ended on the loop. KeyboardInterrupt cancels it."""

        async def awaited() -> T:
            return await call()

        with self._lock:
            if self._is_stopping:
                raise EngineError("This LLM has been closed; make a new one.")
            future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Close the engine, and wait until its memory is free."""
        with self._lock:
            if not self._is_stopping:
                self._is_stopping = True
                self._loop.call_soon_threadsafe(self._stop.set)
        # The garbage collector may call this on one of the threads whose end it would wait for.
        if not threading.current_thread().name.startswith("aserve"):
            self._thread.join()

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._close_when_told())

    async def _close_when_told(self) -> None:
        await self._stop.wait()
        try:
            await self._engine.close()
        except RuntimeError:  # Closing starts a thread, which Python 3.12 refuses once the program is exiting.
            self._engine._service.end_thread()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
