"""The detokenizer turns each step's tokens into text, and files it with the generation that it belongs to."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from aserve.actors.base import Actor
from aserve.api.generation import Generation
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, FinishInfo, Sample
from aserve.errors import AserveError, EngineError
from aserve.messages import Abort, Finish, Output, Prefill, StepResult
from aserve.observability.metrics import Metrics
from aserve.observability.request_log import log_end
from aserve.tokenization.detokenize import IncrementalDetokenizer
from aserve.tokenization.stops import RegexTimeBudget, StopChecker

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
class _SampleState:
    """A sample that is under way."""

    generation: Generation
    sample: Sample
    stop_ids: frozenset[int]
    detokenizer: IncrementalDetokenizer | None
    stop_checker: StopChecker | None
    last_output: float = 0.0
    completion_tokens: int = 0


class Detokenizer(Actor[Open | Close | StepResult]):
    def __init__(
        self,
        served: ServedModel,
        metrics: Metrics,
        abort: Callable[[Abort], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        super().__init__(on_failure)
        self._served = served
        self._metrics = metrics
        self._abort = abort
        self._states: dict[int, _SampleState] = {}
        self._to_wake: deque[Generation] = deque()

    def receive(self, message: Open | Close | StepResult) -> None:
        match message:
            case StepResult():
                self._process_step(message)
            case Open(generation):
                self._open(generation)
            case Close(generation):
                for request in generation.requests:
                    self._remove(request.key, "abort")

    def _open(self, generation: Generation) -> None:
        tokenizer, budget = self._served.tokenizer, RegexTimeBudget()
        for sample, request in zip(generation.samples, generation.requests, strict=True):
            params = sample.input.options.detokenize
            detokenizer = IncrementalDetokenizer(tokenizer, params) if tokenizer else None
            stop_checker = StopChecker(params, budget) if params.stop_strings or params.stop_regexes else None
            self._states[request.key] = _SampleState(
                generation, sample, request.sampling.stop_token_ids, detokenizer, stop_checker
            )

    def _process_step(self, step: StepResult) -> None:
        now, waking = time.monotonic(), bool(self._to_wake)
        for output in step.outputs:
            state = self._states.get(output.key)
            if state is None:  # Its reader has left, or its text has stopped.
                continue
            try:
                self._process_output(state, output, now)
            except Exception as error:
                if not isinstance(error, AserveError):
                    logger.exception("Request %r failed.", state.sample.rid)
                    error = EngineError(f"The output could not be decoded: {error!r}.")
                state.generation.fail(error)
                keys = tuple(request.key for request in state.generation.requests)
                for key in keys:
                    self._remove(key, "error")
                self._abort(Abort(keys))
        if not waking:
            self._wake_some()

    def _process_output(self, state: _SampleState, output: Output, now: float) -> None:
        key, tokens, logprobs, prefill, finish, drafted = output
        generation, detokenizer, stop_checker = state.generation, state.detokenizer, state.stop_checker
        if prefill:
            self._record_prefill(state, prefill, now)
        if not (tokens or finish):
            return
        if finish and finish.reason == "error":
            raise EngineError(finish.message)
        delta = generation.pending.get(state.sample.index) or generation.open_delta(state.sample)

        matched: int | str | None = None
        hidden = None
        if finish and finish.reason == "stop" and tokens and tokens[-1] in state.stop_ids:
            matched = tokens[-1]
            hidden = None if state.sample.input.options.detokenize.no_stop_trim else len(tokens) - 1
        count = 0
        for token in tokens:
            text = detokenizer.step(token) if detokenizer and count != hidden else ""
            count += 1
            delta.tokens.append(token)
            delta.token_texts.append(stop_checker.feed(text) if stop_checker else text)
            if stop_checker and stop_checker.matched is not None:
                if not finish:
                    self._abort(Abort((key,)))
                finish = finish or Finish("stop")
                break
        if logprobs:
            delta.logprobs += logprobs[:count]
        if drafted:
            state.sample.spec_stats.add(drafted, count)
            self._metrics.spec_stats.add(drafted, count)
        is_first = not state.completion_tokens
        if count and not is_first:
            self._metrics.inter_token.observe(now - state.last_output, count)
        self._metrics.generated_tokens += count
        state.last_output = now
        delta.completion_tokens = state.completion_tokens = state.completion_tokens + count

        if finish:
            self._finish(state, delta, finish, matched, key)
        is_due = len(delta.tokens) >= generation.stream_interval or not generation.unfinished
        if (is_due or ((is_first or finish) and generation.stream_interval < math.inf)) and not generation.ready:
            generation.ready = True
            (self._to_wake.appendleft if is_first or finish else self._to_wake.append)(generation)

    def _finish(self, state: _SampleState, delta: Delta, finish: Finish, matched: int | str | None, key: int) -> None:
        """Release the text that was held back, unless it completes a stop."""
        reason, stop_checker = finish.reason, state.stop_checker
        rest = state.detokenizer.finish() if state.detokenizer else ""
        if stop_checker:
            rest = stop_checker.feed(rest, is_last=True) + stop_checker.held if stop_checker.matched is None else ""
            if stop_checker.matched is not None:
                reason, matched = "stop", stop_checker.matched
        delta.token_texts[-1:] = ["".join(delta.token_texts[-1:]) + rest]
        seconds = time.monotonic() - state.generation.arrival_time
        delta.finish = FinishInfo(reason, matched, seconds, finish.retractions)
        state.generation.unfinished -= 1
        self._remove(key, reason)

    def _record_prefill(self, state: _SampleState, prefill: Prefill, now: float) -> None:
        state.sample.prefill = prefill
        metrics = self._metrics
        metrics.prompt_tokens += len(state.sample.prompt)
        metrics.cached_tokens += prefill.cached_tokens
        metrics.queue_time.observe(prefill.queue_seconds)
        metrics.first_token.observe(now - state.generation.arrival_time)

    def _remove(self, key: int, reason: str) -> None:
        state = self._states.pop(key, None)
        if state is None:
            return
        seconds = time.monotonic() - state.generation.arrival_time
        self._metrics.requests += 1
        if reason in ("abort", "error"):
            self._metrics.aborted += 1
        else:
            self._metrics.end_to_end.observe(seconds)
        log_end(self._served.settings, state.sample, reason, state.completion_tokens, seconds)

    def _wake_some(self) -> None:
        for _ in range(min(len(self._to_wake), _WAKES_PER_TURN)):
            self._to_wake.popleft().wake()
        if self._to_wake:
            self._loop.call_later(_PAUSE_SECONDS, self._wake_some)
