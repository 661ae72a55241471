"""The scheduler admits and aborts requests, bridges to the engine thread, and watches over it."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aserve.actors.base import Actor, Mailbox
from aserve.actors.detokenizer import AddGeneration, Detokenizer, FailAll, RemoveGeneration
from aserve.actors.generation import Generation
from aserve.api.errors import Unavailable
from aserve.api.served_model import ServedModel
from aserve.errors import EngineError, RequestError
from aserve.messages import Abort, Control, ControlDone, ControlOp, EngineFailed, EngineInfo, Event, StepResult, Submit
from aserve.observability.metrics import Metrics

if TYPE_CHECKING:
    from aserve.engine.thread import EngineThread
    from aserve.observability.tracing import Tracer

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_LOG_SECONDS = 10.0
SHUT_DOWN = "The server has shut down."


@dataclass(frozen=True, slots=True)
class Admit:
    """`admitted` is resolved once the engine has the requests, or fails with the reason for refusing them."""

    generation: Generation
    admitted: asyncio.Future[None]


@dataclass(frozen=True, slots=True)
class Release:
    """The reader is done or gone, or is to get `error`. Whatever still runs is aborted."""

    generation: Generation
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class AbortByRid:
    rid_prefix: str


@dataclass(frozen=True, slots=True)
class RunControl:
    """`error` is set to why the engine changed nothing, or to None."""

    op: ControlOp
    error: asyncio.Future[str | None]


@dataclass(frozen=True, slots=True)
class Drain:
    """Admit nothing more, and shut down once the live requests have ended or --shutdown-timeout has passed."""


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Fail the live requests, and admit nothing more."""


Message = Admit | Release | AbortByRid | RunControl | Drain | Shutdown | Abort | Event


class Scheduler(Actor[Message]):
    """Made once the engine has started. The engine thread posts its events to `mailbox`."""

    def __init__(
        self,
        mailbox: Mailbox[Message],
        thread: "EngineThread",
        served: ServedModel,
        info: EngineInfo,
        metrics: Metrics,
        tracer: "Tracer | None",
    ) -> None:
        super().__init__(mailbox, self._on_actor_failure)
        self._thread = thread
        self._settings = served.settings
        self._info = info
        self._metrics = metrics
        self._detokenizer = Detokenizer(served, metrics, tracer, self.post, self._on_actor_failure)
        self._generations: set[Generation] = set()  # Admitted and not yet released.
        self._rids: set[str] = set()
        self._held: Counter[Hashable] = Counter()  # The samples of those generations, by `_holders`.
        self._live: set[int] = set()  # The keys of the requests that the engine has not finished.
        self._controls: dict[int, asyncio.Future[str | None]] = {}
        self._control_ids = itertools.count()
        self._tick_timer: asyncio.TimerHandle | None = None
        self._drain_timer: asyncio.TimerHandle | None = None
        self._last_log_time = time.monotonic()

        self.refusal: str | None = None  # Why no request is admitted.
        self.failure: EngineError | None = None
        self.is_frozen = False
        self.ended = asyncio.Event()
        self.idle = asyncio.Event()  # Set while no request is in the engine.
        self.idle.set()

    @property
    def has_readers(self) -> bool:
        """False if the engine's only requests are aborted ones that it has yet to drop."""
        return not all(generation.collector.is_finished for generation in self._generations)

    def receive(self, message: Message) -> None:
        match message:
            case StepResult():
                self._on_step(message)
            case Admit(generation, admitted):
                self._admit(generation, admitted)
            case Release(generation, error):
                self._release(generation, error)
            case Abort():
                self._abort(message.keys)
            case AbortByRid(prefix):
                self._abort_by_rid(prefix)
            case RunControl(op, future):
                control = Control(next(self._control_ids), op)
                self._controls[control.id] = future
                if self.ended.is_set():
                    self._answer_control(control.id, self.refusal)
                else:
                    self._thread.send(control)
            case ControlDone():
                self._answer_control(message.id, message.error)
            case Drain():
                self._drain()
            case Shutdown():
                self._end(SHUT_DOWN)
            case EngineFailed(error):
                self._fail(f"The engine has stopped: {' '.join(str(error).split()) or repr(error)}")

    def _drain(self) -> None:
        if self.refusal:
            return
        self.refusal = "The server is shutting down."
        if self._live:
            self._drain_timer = self._loop.call_later(self._settings.shutdown_timeout, self.post, Shutdown())
        else:
            self._end(SHUT_DOWN)

    def _end(self, cause: str) -> None:
        """Fail whatever waits, and admit nothing more."""
        if self.ended.is_set():
            return
        self._detokenizer.post(FailAll(cause))
        self.refusal = cause
        self.ended.set()
        self.idle.set()
        self._live.clear()
        for timer in (self._tick_timer, self._drain_timer):
            if timer:
                timer.cancel()
        for control_id in list(self._controls):
            self._answer_control(control_id, cause)

    def _on_step(self, step: StepResult) -> None:
        self._detokenizer.post(step)
        self._live.difference_update([output.key for output in step.outputs if output.finish])
        self._metrics.load, self._metrics.live = step.load, len(self._live)
        if not self._live:
            self.idle.set()
            if self._drain_timer:
                self._end(SHUT_DOWN)

    def _admit(self, generation: Generation, admitted: asyncio.Future[None]) -> None:
        if admitted.cancelled():
            return
        if error := self._admission_error(generation):
            admitted.set_exception(error)
            return
        self._generations.add(generation)
        self._rids.update(sample.rid for sample in generation.samples)
        for holder in _holders(generation):
            self._held[holder] += len(generation.requests)
        self._live.update(generation.keys)
        self._metrics.live = len(self._live)
        self.idle.clear()
        self._detokenizer.post(AddGeneration(generation))
        self._thread.send(Submit(tuple(generation.requests)))
        admitted.set_result(None)
        if self._tick_timer is None:
            self._metrics.open_window()
            self._schedule_tick()

    def _admission_error(self, generation: Generation) -> Exception | None:
        if self.refusal:
            return Unavailable(self.refusal)
        load, limit = self._metrics.load, self._settings.max_queued_requests
        count, capacity = len(generation.requests), self._info.max_running_requests + limit
        if count > capacity:
            return RequestError(
                f"The request asks for {count} samples, and at most {capacity} can run or wait at once."
            )
        # If requests are waiting, the batch is as large as memory allows. Otherwise it may grow to its limit.
        batch_size = load.running if load.waiting else self._info.max_running_requests
        room = batch_size + limit - len(self._live) - count
        if room < 0:
            return Unavailable(f"The request queue is full (--max-queued-requests is {limit}); try again later.")
        # The end of the queue is kept for those that hold little: each may take only half of what is left of it.
        for sixteenths, holder in enumerate(_holders(generation) if self._live else (), start=1):
            if room < min(limit * sixteenths // 16, self._held[holder] + count - 1):
                return Unavailable(
                    f"The request queue is full for this caller (--max-queued-requests is {limit}); try again later."
                )
        seen: set[str] = set()
        for sample in generation.samples:
            if sample.rid in self._rids or sample.rid in seen:
                return RequestError(f"The rid {sample.rid!r} is already in use.")
            seen.add(sample.rid)
        return None

    def _release(self, generation: Generation, error: Exception | None) -> None:
        if generation in self._generations:
            self._abort(generation.keys)
            self._detokenizer.post(RemoveGeneration(generation, error))
            self._generations.remove(generation)
            for holder in _holders(generation):
                self._held[holder] -= len(generation.requests)
                if not self._held[holder]:
                    del self._held[holder]
            self._rids.difference_update(sample.rid for sample in generation.samples)

    def _abort_by_rid(self, prefix: str) -> None:
        keys = [
            request.key
            for generation in self._generations
            for sample, request in zip(generation.samples, generation.requests, strict=True)
            if sample.rid.startswith(prefix)
        ]
        self._abort(tuple(keys))

    def _abort(self, keys: tuple[int, ...]) -> None:
        if live := self._live.intersection(keys):
            self._thread.send(Abort(tuple(live)))

    def _answer_control(self, control_id: int, error: str | None) -> None:
        future = self._controls.pop(control_id, None)
        if future and not future.done():
            future.set_result(error)

    def _schedule_tick(self) -> None:
        self._tick_timer = self._loop.call_later(min(_TICK_SECONDS, self._settings.watchdog_timeout), self._tick)

    def _tick(self) -> None:
        """Update the rates and check the watchdog. Ticks stop once the engine is idle and the rates show it."""
        self._tick_timer = None
        stalled, limit = self._thread.stalled_seconds(), self._settings.watchdog_timeout
        if stalled and self._live:  # A step reports the load only as it ends, and it may last for long.
            running, used_tokens = self._thread.batch()
            self._metrics.load = self._metrics.load._replace(running=running, used_tokens=used_tokens)
        self._metrics.update_rates(stalled)
        if stalled > limit:
            self.is_frozen = True
            self._fail(f"The engine is frozen: one step has taken more than {limit:g} s (--watchdog-timeout).")
        elif self._live or self._metrics.tokens_per_second or self._metrics.idle_share < 1:
            if time.monotonic() - self._last_log_time >= _LOG_SECONDS:
                self._last_log_time = time.monotonic()
                logger.info(self._metrics.summary())
            self._schedule_tick()

    def _on_actor_failure(self, error: Exception) -> None:
        logger.error("An actor failed.", exc_info=error)
        self._fail(f"The server has failed: {error!r}.")

    def _fail(self, cause: str) -> None:
        if not self.ended.is_set():
            logger.error(cause)
            self.failure = EngineError(cause)
            self._end(cause)


def _holders(generation: Generation) -> tuple[Hashable, ...]:
    """Its client, and its narrowest share. Priorities are left out, so that they give no further room in the queue."""
    names = tuple(share.name for share in generation.requests[0].shares)
    return (names[:1], names) if names else ()
