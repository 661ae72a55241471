"""One model from start to close, and the pipeline through which every dialect generates."""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from aserve.actors.admin import Admin
from aserve.actors.base import Mailbox
from aserve.actors.generation import Generation
from aserve.actors.scheduler import (
    SHUT_DOWN,
    AbortByRid,
    Admit,
    Drain,
    Message,
    Release,
    RunControl,
    Scheduler,
    Shutdown,
)
from aserve.api.budgets import Lease, RequestMemory, deadline_of, within
from aserve.api.errors import Unavailable
from aserve.api.input_processor import InputProcessor
from aserve.api.output_collector import OutputCollector
from aserve.api.served_model import ServedModel, check_text_settings, load_served_model
from aserve.api.types import GenerateInput, RequestContext
from aserve.api.workers import Workers
from aserve.errors import RequestError, StartError, first_line
from aserve.messages import EngineFailed, EngineInfo, Event, FlushCache
from aserve.observability.metrics import Metrics
from aserve.observability.request_log import log_refusal, log_start
from aserve.settings import Settings

if TYPE_CHECKING:
    from aserve.checkpoint.folder import Checkpoint
    from aserve.engine.thread import EngineThread
    from aserve.models.vision.registry import VisionChoice
    from aserve.observability.tracing import Tracer

T = TypeVar("T")

_ABORT_SECONDS = 5.0  # Time for the engine to drop aborted requests.
_STALL_SECONDS = 20.0  # A step that lasts longer makes the server unhealthy.
_CPU_STALL_SECONDS = 120.0  # On a CPU, one prefill chunk of a large model may take a minute.


@dataclass(frozen=True, slots=True)
class _Running:
    """The parts that exist once the engine has started."""

    served: ServedModel
    info: EngineInfo
    metrics: Metrics
    input_processor: InputProcessor
    scheduler: Scheduler
    admin: Admin


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers = Workers()
        self.memory = RequestMemory(settings)
        self._refusals: Counter[tuple[str, int]] = Counter()
        self._tracer: Tracer | None = None
        self._mailbox: Mailbox[Message] | None = None  # The scheduler's. It is there from the moment `start` begins.
        self._thread: EngineThread | None = None
        self._running: _Running | None = None
        self._is_start_abandoned = False
        self._closing: asyncio.Future[None] | None = None

    async def start(self) -> None:
        if self._mailbox:
            raise StartError("An engine starts only once; make a new one.")
        self._mailbox = Mailbox()
        try:
            self._running = await self._start(self._mailbox)
        except BaseException:
            await self.close()
            raise

    async def _start(self, mailbox: Mailbox[Message]) -> _Running:
        checkpoint, vision, thread = await _in_thread(lambda: _make_engine(self.settings, mailbox.post_from_thread))
        load = partial(load_served_model, self.settings, checkpoint, *vision)
        # The tokenizer loads beside the weights, but before their download, which a failed start could not cancel.
        served = await _in_thread(lambda: load() if checkpoint.needs_download else None)
        self._check_not_abandoned()
        self._thread = thread
        thread.start()
        served = served or await _in_thread(load)
        if self.settings.is_tracing:
            self._tracer = await _in_thread(partial(_make_tracer, served))
        first_event = await mailbox.take()
        self._check_not_abandoned()
        if isinstance(first_event, EngineFailed):
            error = first_event.error
            if isinstance(error, StartError):
                raise error
            cause = " ".join(str(error).split())
            raise StartError(f"The engine could not start: {type(error).__name__}: {cause}") from error
        assert isinstance(first_event, EngineInfo)
        info = first_event
        metrics = Metrics(served.name, info.max_total_tokens, self.memory, self._refusals)
        scheduler = Scheduler(mailbox, thread, served, info, metrics, self._tracer)
        admin = Admin(scheduler, served)
        for name, path, pinned in self.settings.start_adapters:
            try:
                await admin.load_adapter(name, path, pinned)
            except (RequestError, Unavailable) as error:
                self._check_not_abandoned()
                raise StartError(f"The adapter {name!r} cannot be loaded. {error}") from error
        return _Running(served, info, metrics, InputProcessor(served, info, self.workers), scheduler, admin)

    def _check_not_abandoned(self) -> None:
        if self._is_start_abandoned:
            raise StartError("The engine was closed while it started.")

    async def drain(self) -> None:
        """Refuse new requests, give the live ones until the deadline, and fail the rest."""
        await self._stop(Drain())

    async def close(self) -> None:
        if not self._mailbox:
            return
        self.workers.close()
        try:
            await self._stop(Shutdown())
        finally:  # Even a cancelled close must end the thread.
            if self._thread and not self._closing:
                timeout = self.settings.watchdog_timeout if self._running else None
                self._closing = _in_thread(partial(self._thread.close, timeout))
        if tracer := self._tracer:
            self._tracer = None
            await _in_thread(tracer.close)
        is_frozen = self._running and self._running.scheduler.is_frozen
        if self._closing and not is_frozen:  # A frozen thread ends only if its step does.
            await asyncio.shield(self._closing)

    def end_thread(self) -> None:
        """Free the memory where `close` cannot run, as once the event loop is closed. It blocks, and fails no call."""
        self.workers.close()
        if self._thread:
            self._thread.close(self.settings.watchdog_timeout)

    async def _stop(self, message: Drain | Shutdown) -> None:
        if self._running:
            self._running.scheduler.post(message)
            await self._running.scheduler.ended.wait()
        elif self._mailbox:
            self._is_start_abandoned = True
            self._mailbox.post(message)  # Wakes a start that waits for the engine's first event.

    async def wait_closed(self) -> None:
        scheduler = self._require_running().scheduler
        await scheduler.ended.wait()
        if scheduler.failure:
            raise scheduler.failure

    @property
    def served(self) -> ServedModel:
        return self._require_running().served

    @property
    def info(self) -> EngineInfo:
        return self._require_running().info

    @property
    def metrics(self) -> Metrics:
        return self._require_running().metrics

    @property
    def input_processor(self) -> InputProcessor:
        return self._require_running().input_processor

    @property
    def admin(self) -> Admin:
        return self._require_running().admin

    @property
    def is_serving(self) -> bool:
        return self._running is not None and not self._running.scheduler.refusal

    def check_started(self) -> None:
        self._require_running()

    def check_serving(self) -> None:
        if refusal := self._require_running().scheduler.refusal:
            raise Unavailable(refusal)

    def check_healthy(self) -> None:
        """A stalled engine still takes requests, since it may recover until the watchdog gives it up."""
        self.check_serving()
        seconds = self._thread.stalled_seconds() if self._thread else 0
        if seconds > (_CPU_STALL_SECONDS if self.info.plan["device"] == "cpu" else _STALL_SECONDS):
            raise Unavailable(f"The engine has been in one step for {seconds:.0f} s.")

    @contextlib.asynccontextmanager
    async def generate(
        self, inputs: Sequence[GenerateInput], stream_interval: float, context: RequestContext | None = None
    ) -> AsyncIterator[OutputCollector]:
        """Entering checks and admits the inputs. Leaving aborts whatever still runs, and so does the deadline."""
        running, loop = self._require_running(), asyncio.get_running_loop()
        with contextlib.ExitStack() as on_exit:
            if context is None:
                context = RequestContext(Lease(self.memory))
                on_exit.callback(context.lease.close)
            deadline = deadline_of(self.settings, inputs[0].options.scheduling.timeout, context.arrival_time)
            async with within(deadline):
                samples, requests = await running.input_processor.process(inputs, context)
            generation = Generation(samples, requests, context, OutputCollector(len(samples), stream_interval))
            admitted: asyncio.Future[None] = loop.create_future()
            running.scheduler.post(Admit(generation, admitted))
            on_exit.callback(running.scheduler.post, Release(generation))
            await admitted
            if deadline:
                expire = Release(generation, deadline.error)
                on_exit.callback(loop.call_later(deadline.seconds_left, running.scheduler.post, expire).cancel)
            for sample, request in zip(samples, requests, strict=True):
                log_start(self.settings, context.id, sample, request)
            yield generation.collector

    def record_refusal(self, request_id: str, route: str, status: int, message: str) -> None:
        self._refusals[route, status] += 1
        log_refusal(self.settings, request_id, route, status, message)

    def abort(self, rid_prefix: str) -> None:
        self._require_running().scheduler.post(AbortByRid(rid_prefix))

    async def flush_cache(self, timeout: float) -> bool:
        """Empty the prefix cache as soon as no request runs, and say whether that happened in time."""
        scheduler = self._require_running().scheduler
        await asyncio.sleep(0)  # Lets the scheduler see the `Release` of a stream that the caller has just closed.
        if not scheduler.has_readers:
            timeout = max(timeout, _ABORT_SECONDS)
        if not (self.admin.is_holding_requests or await _wait(scheduler.idle, timeout)):
            return False
        error: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        scheduler.post(RunControl(FlushCache(), error))
        return await error is None

    def _require_running(self) -> _Running:
        if self._running:
            return self._running
        if not self._mailbox:
            raise Unavailable("The engine has not been started.")
        raise Unavailable(SHUT_DOWN if self._is_start_abandoned else "The server is starting.")


def _make_engine(
    settings: Settings, emit: Callable[[Event], None]
) -> tuple["Checkpoint", "VisionChoice", "EngineThread"]:
    check_text_settings(settings)
    from aserve.models.registry import open_served_checkpoint  # These imports take seconds.

    checkpoint = open_served_checkpoint(settings)
    from aserve.engine.thread import EngineThread
    from aserve.models.vision.registry import choose_vision

    return checkpoint, choose_vision(settings, checkpoint), EngineThread(settings, checkpoint, emit)


def _make_tracer(served: ServedModel) -> "Tracer":
    from aserve.observability.tracing import Tracer  # OpenTelemetry is optional.

    return Tracer(served.settings.otlp_traces_endpoint, served.name)


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run `work` in a daemon thread, which unlike an executor's never keeps the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:  # A Rust library's panic, which would otherwise leave the caller waiting.
            result.set_exception(StartError(f"A library has failed: {first_line(error)}"))

    threading.Thread(target=run, name="aserve-lifecycle", daemon=True).start()
    return asyncio.wrap_future(result)


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False
