"""The detokenizer turns each step's tokens into text, and files it with the generation that it belongs to."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from aserve.actors.base import Actor
from aserve.api.generation import Generation
from aserve.api.served_model import Served
from aserve.api.types import Delta, Ending, Sample
from aserve.errors import AserveError, EngineError
from aserve.messages import Abort, Finish, Output, Prefill, StepResult
from aserve.observability.metrics import Metrics
from aserve.observability.request_log import log_end
from aserve.tokenization.detokenize import TextDecoder
from aserve.tokenization.stops import SearchBudget, StopFinder

logger = logging.getLogger(__name__)

_WAKES_PER_TURN = 64  # The loop holds the GIL while it flushes one turn's socket writes.
# Between such turns. More than some 20,000 events a second would starve the engine's thread, so tokens merge instead.
_PAUSE_SECONDS = 0.003


@dataclass(frozen=True, slots=True)
class Open:
    generation: Generation


@dataclass(frozen=True, slots=True)
class Close:
    generation: Generation


@dataclass(slots=True)
class _Lane:
    """A sample that is under way."""

    generation: Generation
    sample: Sample
    stop_ids: frozenset[int]
    decoder: TextDecoder | None
    stops: StopFinder | None
    last_output: float = 0.0
    total: int = 0


class Detokenizer(Actor[Open | Close | StepResult]):
    def __init__(
        self, served: Served, metrics: Metrics, abort: Callable[[Abort], None], on_failure: Callable[[Exception], None]
    ) -> None:
        super().__init__(on_failure)
        self._served = served
        self._metrics = metrics
        self._abort = abort
        self._lanes: dict[int, _Lane] = {}
        self._to_wake: deque[Generation] = deque()

    def receive(self, message: Open | Close | StepResult) -> None:
        match message:
            case StepResult():
                self._file_step(message)
            case Open(generation):
                self._open(generation)
            case Close(generation):
                for request in generation.requests:
                    self._retire(request.key, "abort")

    def _open(self, generation: Generation) -> None:
        tokenizer, budget = self._served.tokenizer, SearchBudget()
        for sample, request in zip(generation.samples, generation.requests, strict=True):
            rules = sample.job.options.text
            decoder = TextDecoder(tokenizer, rules) if tokenizer else None
            stops = StopFinder(rules, budget) if rules.stop_strings or rules.stop_patterns else None
            self._lanes[request.key] = _Lane(generation, sample, request.sampling.stop_token_ids, decoder, stops)

    def _file_step(self, step: StepResult) -> None:
        now, waking = time.monotonic(), bool(self._to_wake)
        for output in step.outputs:
            lane = self._lanes.get(output.key)
            if lane is None:  # Its reader has left, or its text has stopped.
                continue
            try:
                self._file(lane, output, now)
            except Exception as error:
                if not isinstance(error, AserveError):
                    logger.exception("Request %r failed.", lane.sample.rid)
                    error = EngineError(f"The output could not be decoded: {error!r}.")
                lane.generation.fail(error)
                keys = tuple(request.key for request in lane.generation.requests)
                for key in keys:
                    self._retire(key, "error")
                self._abort(Abort(keys))
        if not waking:
            self._wake_some()

    def _file(self, lane: _Lane, output: Output, now: float) -> None:
        key, tokens, logprobs, prefill, finish, drafted = output
        generation, decoder, stops = lane.generation, lane.decoder, lane.stops
        if prefill:
            self._count_prefill(lane, prefill, now)
        if not (tokens or finish):
            return
        if finish and finish.reason == "error":
            raise EngineError(finish.message)
        delta = generation.pending.get(lane.sample.index) or generation.open_delta(lane.sample)

        matched: int | str | None = None
        hidden = None
        if finish and finish.reason == "stop" and tokens and tokens[-1] in lane.stop_ids:
            matched = tokens[-1]
            hidden = None if lane.sample.job.options.text.keep_stop else len(tokens) - 1
        count = 0
        for token in tokens:
            piece = decoder.step(token) if decoder and count != hidden else ""
            count += 1
            delta.tokens.append(token)
            delta.pieces.append(stops.feed(piece) if stops else piece)
            if stops and stops.matched is not None:
                if not finish:
                    self._abort(Abort((key,)))
                finish = finish or Finish("stop")
                break
        if logprobs:
            delta.logprobs += logprobs[:count]
        if drafted:
            lane.sample.acceptance.add(drafted, count)
            self._metrics.acceptance.add(drafted, count)
        is_first = not lane.total
        if count and not is_first:
            self._metrics.inter_token.observe(now - lane.last_output, count)
        self._metrics.generated_tokens += count
        lane.last_output = now
        delta.total = lane.total = lane.total + count

        if finish:
            self._end(lane, delta, finish, matched, key)
        is_due = len(delta.tokens) >= generation.interval or not generation.unfinished
        if (is_due or ((is_first or finish) and generation.interval < math.inf)) and not generation.ready:
            generation.ready = True
            (self._to_wake.appendleft if is_first or finish else self._to_wake.append)(generation)

    def _end(self, lane: _Lane, delta: Delta, finish: Finish, matched: int | str | None, key: int) -> None:
        """Release the text that was held back, unless it completes a stop."""
        reason, stops = finish.reason, lane.stops
        rest = lane.decoder.finish() if lane.decoder else ""
        if stops:
            rest = stops.feed(rest, is_last=True) + stops.held if stops.matched is None else ""
            if stops.matched is not None:
                reason, matched = "stop", stops.matched
        delta.pieces[-1:] = ["".join(delta.pieces[-1:]) + rest]
        seconds = time.monotonic() - lane.generation.arrived
        delta.ending = Ending(reason, matched, seconds, finish.retractions)
        lane.generation.unfinished -= 1
        self._retire(key, reason)

    def _count_prefill(self, lane: _Lane, prefill: Prefill, now: float) -> None:
        lane.sample.prefill = prefill
        metrics = self._metrics
        metrics.prompt_tokens += len(lane.sample.prompt)
        metrics.cached_tokens += prefill.cached_tokens
        metrics.queue_time.observe(prefill.queue_seconds)
        metrics.first_token.observe(now - lane.generation.arrived)

    def _retire(self, key: int, reason: str) -> None:
        lane = self._lanes.pop(key, None)
        if lane is None:
            return
        seconds = time.monotonic() - lane.generation.arrived
        self._metrics.requests += 1
        if reason in ("abort", "error"):
            self._metrics.aborted += 1
        else:
            self._metrics.end_to_end.observe(seconds)
        log_end(self._served.settings, lane.sample, reason, lane.total, seconds)

    def _wake_some(self) -> None:
        for _ in range(min(len(self._to_wake), _WAKES_PER_TURN)):
            self._to_wake.popleft().wake()
        if self._to_wake:
            self._loop.call_later(_PAUSE_SECONDS, self._wake_some)
