"""One model from start to close, and the pipeline through which every dialect generates."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from aserve.actors.scheduler import AbortByRid, Admit, Release, RunControl, Scheduler
from aserve.api.errors import Unavailable
from aserve.api.generation import Generation
from aserve.api.input_processor import InputProcessor
from aserve.api.served_model import ServedModel, load_served_model
from aserve.api.types import GenerateInput
from aserve.api.workers import Workers
from aserve.errors import StartError
from aserve.messages import EngineFailed, EngineInfo, Event, FlushCache
from aserve.observability.metrics import Metrics
from aserve.observability.request_log import log_start
from aserve.settings import Settings

if TYPE_CHECKING:
    from aserve.checkpoint.folder import Checkpoint
    from aserve.engine.thread import EngineThread

T = TypeVar("T")

_ABORT_SECONDS = 5.0  # Time for the engine to let go of requests that nobody reads any more.
_STALL_SECONDS = 20.0
_CPU_STALL_SECONDS = 120.0  # There, a large model's prompt chunk may rightly take a minute.


class Service:
    served: ServedModel
    info: EngineInfo
    metrics: Metrics
    _input_processor: InputProcessor

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers = Workers()
        self.has_started = False
        self._scheduler: Scheduler | None = None
        self._thread: EngineThread | None = None
        self._closing: asyncio.Future[None] | None = None

    async def start(self) -> None:
        if self._scheduler:
            raise StartError("An engine starts only once; make a new one.")
        scheduler = self._scheduler = Scheduler()
        try:
            checkpoint, thread = await _in_thread(lambda: _make_engine(self.settings, scheduler.post_from_thread))
            if scheduler.ended.is_set():
                raise StartError("The engine was closed while it started.")
            self._thread = thread
            thread.start()
            self.served = await _in_thread(lambda: load_served_model(self.settings, checkpoint))
            event = await scheduler.first_event
            if isinstance(event, EngineFailed):
                if isinstance(event.error, StartError):
                    raise event.error
                cause = " ".join(str(event.error).split())
                raise StartError(f"The engine could not start: {type(event.error).__name__}: {cause}") from event.error
        except BaseException:
            await self.close()
            raise
        self.info = event
        self._input_processor = InputProcessor(self.served, event, self.workers)
        scheduler.attach(thread, self.served, event)
        self.metrics = scheduler.metrics
        self.has_started = True

    async def drain(self) -> None:
        """Refuse new requests, give the live ones until the deadline, and fail the rest."""
        if scheduler := self._scheduler:
            scheduler.refusal = scheduler.refusal or "The server is shutting down."
            await _wait(scheduler.idle, self.settings.shutdown_timeout)
            scheduler.end("The server has shut down.")

    async def close(self) -> None:
        if not self._scheduler:
            return
        self._scheduler.end("The server has shut down.")
        self.workers.close()
        if self._thread and not self._closing:
            timeout = self.settings.watchdog_timeout if self.has_started else None
            self._closing = _in_thread(partial(self._thread.close, timeout))
        if self._closing and not self._scheduler.is_frozen:  # A frozen thread ends if and when its step does.
            await asyncio.shield(self._closing)

    async def wait_closed(self) -> None:
        scheduler = self._started()
        await scheduler.ended.wait()
        if scheduler.failure:
            raise scheduler.failure

    @property
    def is_serving(self) -> bool:
        return self.has_started and not self._started().refusal

    def check_started(self) -> None:
        self._started()

    def check_serving(self) -> None:
        if refusal := self._started().refusal:
            raise Unavailable(refusal)

    def check_healthy(self) -> None:
        """A stalled engine still takes requests, since it may recover until the watchdog gives it up."""
        self.check_serving()
        seconds = self._thread.stalled_seconds() if self._thread else 0
        if seconds > (_CPU_STALL_SECONDS if self.info.plan["device"] == "cpu" else _STALL_SECONDS):
            raise Unavailable(f"The engine has been in one step for {seconds:.0f} s.")

    @contextlib.asynccontextmanager
    async def generate(
        self, inputs: Sequence[GenerateInput], stream_interval: float, arrival_time: float = 0.0
    ) -> AsyncIterator[Generation]:
        """Entering checks and admits the jobs. Leaving aborts whatever still runs."""
        scheduler, arrival_time = self._started(), arrival_time or time.monotonic()
        samples, requests = await self._input_processor.process(inputs)
        generation = Generation(samples, requests, stream_interval, arrival_time)
        scheduler.post(Admit(generation))
        try:
            await generation.admitted
            for sample, request in zip(samples, requests, strict=True):
                log_start(self.settings, sample, request)
            yield generation
        finally:
            scheduler.post(Release(generation))

    def abort(self, rid_prefix: str) -> None:
        self._started().post(AbortByRid(rid_prefix))

    async def flush_cache(self, timeout: float) -> bool:
        """Empty the prefix cache as soon as no request runs, and say whether that happened in time."""
        scheduler = self._started()
        await asyncio.sleep(0)  # A stream that the caller has just left is still in the scheduler's inbox.
        if not await _wait(scheduler.idle, timeout if scheduler.has_readers else max(timeout, _ABORT_SECONDS)):
            return False
        error: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        scheduler.post(RunControl(FlushCache(), error))
        return await error is None

    def _started(self) -> Scheduler:
        if not self._scheduler:
            raise Unavailable("The engine has not been started.")
        if not self.has_started:
            raise Unavailable(self._scheduler.refusal)
        return self._scheduler


def _make_engine(settings: Settings, emit: Callable[[Event], None]) -> tuple["Checkpoint", "EngineThread"]:
    from aserve.models.registry import open_checkpoint  # These imports take seconds.

    checkpoint = open_checkpoint(settings.model, settings.revision)
    from aserve.engine.thread import EngineThread

    return checkpoint, EngineThread(settings, checkpoint, emit)


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's thread, this one never keeps the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="aserve-lifecycle", daemon=True).start()
    return asyncio.wrap_future(result)


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False
