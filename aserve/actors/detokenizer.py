"""The detokenizer turns each step's tokens into text, and adds it to the collector of each request."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aserve.actors.base import Actor, Mailbox
from aserve.actors.generation import Generation
from aserve.api.budgets import BYTES_PER_REPLY_TOKEN
from aserve.api.errors import Unavailable
from aserve.api.grammar.compiler import CANNOT_FOLLOW
from aserve.api.output_collector import OutputCollector
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, FinishInfo, Sample
from aserve.errors import AserveError, EngineError, RequestError
from aserve.messages import Abort, Finish, Output, Prefill, StepResult
from aserve.observability.metrics import Metrics
from aserve.observability.request_log import log_end
from aserve.tokenization.detokenize import IncrementalDetokenizer
from aserve.tokenization.stops import AnswerStopChecker, RegexTimeBudget, StopChecker, make_stop_checker

if TYPE_CHECKING:
    from aserve.observability.tracing import Tracer

logger = logging.getLogger(__name__)

# The loop holds the GIL while it writes to sockets, and over some 20,000 events a second would starve the engine
# thread. So readers are woken in batches with a pause between them, and tokens merge into larger events meanwhile.
_WAKES_PER_BATCH = 64
_WAKE_PAUSE_SECONDS = 0.003


@dataclass(frozen=True, slots=True)
class AddGeneration:
    generation: Generation


@dataclass(frozen=True, slots=True)
class RemoveGeneration:
    """Samples that have not finished count as aborted."""

    generation: Generation
    error: Exception | None = None  # For a reader that still waits.


@dataclass(frozen=True, slots=True)
class FailAll:
    """No more output will come, so every unfinished generation gets an error."""

    cause: str


Message = AddGeneration | RemoveGeneration | FailAll | StepResult


@dataclass(slots=True)
class _SampleState:
    """A sample that is under way."""

    generation: Generation
    sample: Sample
    stop_ids: frozenset[int]
    detokenizer: IncrementalDetokenizer | None
    stop_checker: StopChecker | AnswerStopChecker | None
    admitted_time: float
    first_output_time: float | None = None
    last_output_time: float = 0.0
    charged_bytes: int = 0  # For output that the reader has not taken.
    completion_tokens: int = 0


class Detokenizer(Actor[Message]):
    def __init__(
        self,
        served: ServedModel,
        metrics: Metrics,
        tracer: "Tracer | None",
        abort: Callable[[Abort], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        super().__init__(Mailbox(), on_failure)
        self._served = served
        self._metrics = metrics
        self._tracer = tracer
        self._abort = abort
        self._states: dict[int, _SampleState] = {}  # By the key of the engine's request.
        self._to_wake: deque[OutputCollector] = deque()

    def receive(self, message: Message) -> None:
        match message:
            case StepResult():
                self._process_step(message)
            case AddGeneration(generation):
                self._add(generation)
            case RemoveGeneration(generation, error):
                if error:
                    generation.collector.fail(error)
                for key in generation.keys:
                    self._remove(key, "error" if error else "abort")
            case FailAll(cause):
                for state in self._states.values():
                    state.generation.collector.fail(Unavailable(cause))

    def _add(self, generation: Generation) -> None:
        tokenizer, budget = self._served.tokenizer, RegexTimeBudget()
        for sample, request in zip(generation.samples, generation.requests, strict=True):
            params = sample.input.options.detokenize
            detokenizer = IncrementalDetokenizer(tokenizer, params) if tokenizer else None
            stop_checker = make_stop_checker(params, budget)
            self._states[request.key] = _SampleState(
                generation, sample, request.sampling.stop_token_ids, detokenizer, stop_checker, time.monotonic()
            )

    def _process_step(self, step: StepResult) -> None:
        now, is_wake_scheduled = time.monotonic(), bool(self._to_wake)
        for output in step.outputs:
            state = self._states.get(output.key)
            if state is None:  # The sample was aborted or met a stop string while this step ran.
                continue
            try:
                self._process_output(state, output, now)
            except Exception as error:
                if not isinstance(error, AserveError):
                    logger.exception("Request %r failed.", state.sample.rid)
                    error = EngineError(f"The output could not be decoded: {error!r}.")
                state.generation.collector.fail(error)
                state.generation.context.lease.close()  # At once, or the others in this step would lack memory too.
                keys = state.generation.keys
                for key in keys:
                    self._remove(key, "error")
                self._abort(Abort(keys))
        self._metrics.record_step(now, step.load.busy_seconds)
        if not is_wake_scheduled:
            self._wake_batch()

    def _process_output(self, state: _SampleState, output: Output, now: float) -> None:
        key, tokens, logprobs, prefill, finish, drafted = output
        collector, detokenizer, stop_checker = state.generation.collector, state.detokenizer, state.stop_checker
        if prefill:
            self._record_prefill(state, prefill, now)
        if not (tokens or finish):
            return
        if finish and finish.reason == "error":
            _, blames_grammar, cause = finish.message.partition(CANNOT_FOLLOW)
            raise RequestError(CANNOT_FOLLOW + cause) if blames_grammar else EngineError(finish.message)
        delta = collector.delta_for(state.sample)

        stop_token = None
        trimmed_index = None  # The position in `tokens` of a stop token whose text is left out.
        if finish and finish.reason == "stop" and tokens and tokens[-1] in state.stop_ids:
            stop_token = tokens[-1]
            if not state.sample.input.options.detokenize.no_stop_trim:
                trimmed_index = len(tokens) - 1
        count = 0
        for token in tokens:
            text = detokenizer.step(token) if detokenizer and count != trimmed_index else ""
            count += 1
            delta.tokens.append(token)
            delta.token_texts.append(stop_checker.feed(text) if stop_checker else text)
            if stop_checker and stop_checker.matched is not None:
                if not finish:  # The engine knows no stop strings, and would go on.
                    self._abort(Abort((key,)))
                    finish = Finish("stop")
                break
        if logprobs:
            delta.logprobs += logprobs[:count]
        if logprobs or finish:  # Until it ends, the KV pool bounds what a sample without logprobs holds.
            self._charge(state, delta)
        if drafted:
            state.sample.spec_stats.add(drafted, count)
            self._metrics.spec_stats.add(drafted, count)
        is_first = not state.completion_tokens
        if count and not is_first:
            self._metrics.inter_token.observe(now - state.last_output_time, count)
        self._metrics.generated_tokens += count
        state.last_output_time = now
        delta.completion_tokens = state.completion_tokens = state.completion_tokens + count

        if finish:
            self._finish(state, delta, finish, stop_token, key)
        is_first_or_last = is_first or finish is not None
        if collector.commit(delta, is_first_or_last):
            if is_first_or_last:  # These set the latency that a client sees, so they skip the queue.
                self._to_wake.appendleft(collector)
            else:
                self._to_wake.append(collector)

    def _charge(self, state: _SampleState, delta: Delta) -> None:
        size = len(delta.tokens) * (state.sample.input.logprob_bytes_per_position or BYTES_PER_REPLY_TOKEN)
        state.generation.context.lease.grow(size - state.charged_bytes, "its output")
        state.charged_bytes = size

    def _finish(self, state: _SampleState, delta: Delta, finish: Finish, stop_token: int | None, key: int) -> None:
        """End a sample, and release the text that was held back unless it completes a stop."""
        reason, stop_checker = finish.reason, state.stop_checker
        matched: int | str | None = stop_token
        rest = state.detokenizer.finish() if state.detokenizer else ""
        if stop_checker:
            rest = stop_checker.finish(rest)
            if stop_checker.matched is not None:
                reason, matched = "stop", stop_checker.matched
        # The rest joins the last token's text, or stands alone if the delta has no token.
        delta.token_texts[-1:] = ["".join(delta.token_texts[-1:]) + rest]
        seconds = time.monotonic() - state.generation.context.arrival_time
        delta.finish = FinishInfo(reason, matched, seconds, finish.retractions, self._served.weights.version)
        self._remove(key, reason)

    def _record_prefill(self, state: _SampleState, prefill: Prefill, now: float) -> None:
        state.sample.prefill, state.first_output_time = prefill, now
        metrics = self._metrics
        metrics.prompt_tokens += len(state.sample.prompt)
        metrics.cached_tokens += prefill.cached_tokens
        metrics.queue_time.observe(prefill.queue_seconds)
        metrics.first_token.observe(now - state.generation.context.arrival_time)

    def _remove(self, key: int, reason: str) -> None:
        state = self._states.pop(key, None)
        if state is None:
            return
        context, now = state.generation.context, time.monotonic()
        seconds = now - context.arrival_time
        self._metrics.requests += 1
        if reason in ("abort", "error"):
            self._metrics.aborted += 1
        else:
            self._metrics.end_to_end.observe(seconds)
        log_end(self._served.settings, context.id, state.sample, reason, state.completion_tokens, seconds)
        if self._tracer:
            times = (state.admitted_time, state.first_output_time, now)
            self._tracer.record(context, state.sample, reason, state.completion_tokens, times)

    def _wake_batch(self) -> None:
        for _ in range(min(len(self._to_wake), _WAKES_PER_BATCH)):
            self._to_wake.popleft().wake()
        if self._to_wake:
            self._loop.call_later(_WAKE_PAUSE_SECONDS, self._wake_batch)
