"""The scheduler admits and aborts requests, bridges to the engine thread, and watches over it."""

import asyncio
import itertools
import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aserve.actors.base import Actor
from aserve.actors.detokenizer import Close, Detokenizer, Open
from aserve.api.errors import Unavailable
from aserve.api.generation import Generation
from aserve.api.served_model import ServedModel
from aserve.errors import EngineError, RequestError
from aserve.messages import Abort, Control, ControlDone, EngineFailed, EngineInfo, Event, FlushCache, StepResult, Submit
from aserve.observability.metrics import Metrics

if TYPE_CHECKING:
    from aserve.engine.thread import EngineThread

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_LOG_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Admit:
    """Answered through `Generation.admitted`."""

    generation: Generation


@dataclass(frozen=True, slots=True)
class Release:
    """The reader is done or gone. Whatever still runs is aborted."""

    generation: Generation


@dataclass(frozen=True, slots=True)
class AbortByRid:
    rid_prefix: str


@dataclass(frozen=True, slots=True)
class RunControl:
    """`error` is set to why the engine changed nothing, or to None."""

    op: FlushCache
    error: asyncio.Future[str | None]


Message = Admit | Release | AbortByRid | RunControl | Abort | Event


class Scheduler(Actor[Message]):
    """Exists before the engine does, to receive its first event; `attach` completes it."""

    def __init__(self) -> None:
        super().__init__(self._on_own_failure)
        self.first_event: asyncio.Future[EngineInfo | EngineFailed] = self._loop.create_future()
        self.refusal: str | None = "The server is starting."  # Why no request is admitted.
        self.failure: EngineError | None = None
        self.is_frozen = False
        self.ended = asyncio.Event()
        self.idle = asyncio.Event()  # No request is in the engine.
        self.idle.set()
        self._generations: set[Generation] = set()
        self._rids: set[str] = set()
        self._live: set[int] = set()
        self._controls: dict[int, asyncio.Future[str | None]] = {}
        self._control_ids = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._logged = time.monotonic()

    def attach(self, thread: "EngineThread", served: ServedModel, info: EngineInfo) -> None:
        self._thread, self._settings, self._info = thread, served.settings, info
        self.metrics = Metrics(served.name, info.max_total_tokens)
        self._detokenizer = Detokenizer(served, self.metrics, self.post, self._on_own_failure)
        if not self.ended.is_set():
            self.refusal = None

    @property
    def has_readers(self) -> bool:
        return any(generation.unfinished for generation in self._generations)

    def receive(self, message: Message) -> None:
        match message:
            case StepResult():
                self._on_step(message)
            case Admit(generation):
                self._admit(generation)
            case Release(generation):
                self._release(generation)
            case Abort():
                self._abort(message.keys)
            case AbortByRid(prefix):
                pairs = (pair for g in self._generations for pair in zip(g.samples, g.requests, strict=True))
                self._abort(tuple(request.key for sample, request in pairs if sample.rid.startswith(prefix)))
            case RunControl(op, future):
                control = Control(next(self._control_ids), op)
                self._controls[control.id] = future
                if self.ended.is_set():
                    self._answer_control(control.id, self.refusal)
                else:
                    self._thread.send(control)
            case ControlDone():
                self._answer_control(message.id, message.error)
            case EngineInfo() | EngineFailed() if not self.first_event.done():
                self.first_event.set_result(message)
            case EngineFailed(error):
                self._fail(f"The engine has stopped: {' '.join(str(error).split()) or repr(error)}")

    def end(self, cause: str) -> None:
        """Fail whatever waits, and admit nothing more."""
        if self.ended.is_set():
            return
        self.refusal = cause
        self.ended.set()
        self.idle.set()
        self._live.clear()
        if self._timer:
            self._timer.cancel()
        if not self.first_event.done():
            self.first_event.set_result(EngineFailed(Unavailable(cause)))
        for generation in self._generations:
            generation.fail(Unavailable(cause))
        for control_id in list(self._controls):
            self._answer_control(control_id, cause)

    def _on_step(self, step: StepResult) -> None:
        self._detokenizer.post(step)
        self._live.difference_update([output.key for output in step.outputs if output.finish])
        self.metrics.load, self.metrics.live = step.load, len(self._live)
        if not self._live:
            self.idle.set()

    def _admit(self, generation: Generation) -> None:
        if generation.admitted.cancelled():
            return
        if error := self._admission_error(generation):
            generation.admitted.set_exception(error)
            return
        self._generations.add(generation)
        self._rids.update(sample.rid for sample in generation.samples)
        self._live.update(request.key for request in generation.requests)
        self.metrics.live = len(self._live)
        self.idle.clear()
        self._detokenizer.post(Open(generation))
        self._thread.send(Submit(tuple(generation.requests)))
        generation.admitted.set_result(None)
        if self._timer is None:
            self._arm_timer()

    def _admission_error(self, generation: Generation) -> Exception | None:
        if self.refusal:
            return Unavailable(self.refusal)
        load, limit = self.metrics.load, self._settings.max_queued_requests
        if (count := len(generation.requests)) > (max_count := self._info.max_running_requests + limit):
            return RequestError(
                f"The request asks for {count} samples, and at most {max_count} can run or wait at once."
            )
        # Once requests wait, the batch is as large as it can be; until then it may still grow.
        places = load.running if load.waiting else self._info.max_running_requests
        if len(self._live) + count > places + limit:
            return Unavailable(f"The request queue is full (--max-queued-requests is {limit}); try again later.")
        own: set[str] = set()
        for sample in generation.samples:
            if sample.rid in self._rids or sample.rid in own:
                return RequestError(f"The rid {sample.rid!r} is already in use.")
            own.add(sample.rid)
        return None

    def _release(self, generation: Generation) -> None:
        if generation in self._generations:
            self._abort(tuple(request.key for request in generation.requests))
            self._detokenizer.post(Close(generation))
            self._generations.remove(generation)
            self._rids.difference_update(sample.rid for sample in generation.samples)

    def _abort(self, keys: tuple[int, ...]) -> None:
        if live := self._live.intersection(keys):
            self._thread.send(Abort(tuple(live)))

    def _answer_control(self, control_id: int, error: str | None) -> None:
        future = self._controls.pop(control_id, None)
        if future and not future.done():
            future.set_result(error)

    def _arm_timer(self) -> None:
        self.metrics.open_window()
        self._timer = self._loop.call_later(min(_TICK_SECONDS, self._settings.watchdog_timeout), self._tick)

    def _tick(self) -> None:
        """Runs only while there is work, and once more to bring the rates to zero."""
        self._timer = None
        self.metrics.close_window()
        limit = self._settings.watchdog_timeout
        if self._thread.stalled_seconds() > limit:
            self.is_frozen = True
            self._fail(f"The engine is frozen: one step has taken more than {limit:g} s (--watchdog-timeout).")
        elif self._live or self.metrics.tokens_per_second or self.metrics.idle_share < 1:
            if time.monotonic() - self._logged >= _LOG_SECONDS:
                self._logged = time.monotonic()
                logger.info(self.metrics.summary())
            self._arm_timer()

    def _on_own_failure(self, error: Exception) -> None:
        logger.error("An actor failed.", exc_info=error)
        self._fail(f"The server has failed: {error!r}.")

    def _fail(self, cause: str) -> None:
        if not self.ended.is_set():
            logger.error(cause)
            self.failure = EngineError(cause)
            self.end(cause)
