"""The step loop: take commands, launch step N+1, then collect step N while N+1 runs."""

import math
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Literal, NamedTuple, Protocol, assert_never

import numpy as np
from numpy.typing import NDArray

from aserve.engine.controls import Controls
from aserve.engine.grammar_masks import apply_grammar_masks
from aserve.engine.in_flight import InFlightStep
from aserve.messages import (
    LOWEST_LOGPROB,
    Abort,
    Command,
    Control,
    Event,
    Finish,
    Load,
    Output,
    Prefill,
    StepResult,
    Submit,
    TokenLogprobs,
)
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step import Step
from aserve.scheduling.step_scheduler import StepScheduler

_NOT_A_NUMBER = "The model's logits are not numbers; in float16 they may have overflowed, so try --dtype bfloat16."
_NOT_FINITE = "The model's output is not finite; in float16 it may have overflowed, so try --dtype bfloat16."
_BEYOND_THE_POOL = "The prompt and its output would not fit the KV pool."


class Executor(Protocol):
    """A `ModelRunner`, or rank 0's runner together with those of the other ranks."""

    def launch(self, step: Step) -> InFlightStep: ...

    def sample_deferred(self, in_flight: InFlightStep) -> None: ...

    def run_control(self, control: Control) -> str | None: ...


class _Launched(NamedTuple):
    in_flight: InFlightStep
    sequences: list[Sequence]  # By entry of the step.
    errors: dict[int, str]  # By sample, for a grammar that failed.


class _Samples(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: dict[int, TokenLogprobs]
    errors: dict[int, str]

    def token_logprobs(self, index: int) -> TokenLogprobs:
        detailed = self.top_logprobs.get(index)
        return detailed or TokenLogprobs(self.tokens[index], max(self.logprobs[index], LOWEST_LOGPROB))


class StepLoop:
    def __init__(
        self, scheduler: StepScheduler, executor: Executor, emit: Callable[[Event], None], overlap: bool
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._emit = emit
        self._overlap = overlap
        self._uncollected: _Launched | None = None
        self._busy_seconds = 0.0
        self._controls = Controls(scheduler, executor.run_control, lambda: self._abort(scheduler.live()), emit)

    def run(self, commands: "SimpleQueue[Command | None]", set_busy_since: Callable[[float | None], None]) -> None:
        """Returns on a command of None. `set_busy_since` hears when each step begins, and None between steps."""
        controls = self._controls

        def settle() -> None:  # A control needs the device to itself, and the watchdog covers the wait.
            set_busy_since(time.monotonic())
            self._collect_uncollected()
            set_busy_since(None)

        try:
            while True:
                if controls.pending and controls.has_ready:
                    settle()
                    controls.run_ready()
                if commands.empty() and (self._uncollected or (controls.allows_steps and not self._scheduler.is_idle)):
                    set_busy_since(time.monotonic())
                    self._step()
                    continue
                set_busy_since(None)
                if (command := commands.get()) is None:
                    return
                if isinstance(command, Control):
                    settle()
                self._handle_command(command)
                del command  # It may hold a trainer's tensors.
        finally:
            del self._controls  # It refers back to this loop, and the cycle would keep the model's memory.

    def _step(self) -> None:
        scheduled = self._scheduler.schedule()
        launched = scheduled and _Launched(self._executor.launch(scheduled.step), scheduled.sequences, {})
        self._collect_uncollected()
        if launched and launched.in_flight.logits is not None:  # Its grammars needed the tokens just collected.
            in_flight, sequences, errors = launched
            counts = in_flight.step.sample_counts
            errors.update(apply_grammar_masks(launched.in_flight.logits, sequences[: len(counts)], counts))
            self._executor.sample_deferred(in_flight)
        self._uncollected = launched
        if not self._overlap:
            self._collect_uncollected()

    def _handle_command(self, command: Command) -> None:
        match command:
            case Submit():
                for request in command.requests:
                    self._add(Sequence(request))
            case Abort():
                self._abort(filter(None, map(self._scheduler.find, command.keys)))
            case Control():
                self._controls.add(command)
                if not self._controls.allows_steps:  # No step would report what it changed.
                    self._report([])
            case _:
                assert_never(command)

    def _add(self, sequence: Sequence) -> None:
        if self._scheduler.cache.can_hold(sequence):
            self._scheduler.add(sequence)
        else:  # It would wait for ever, and everyone behind it too.
            self._report([Output(sequence.request.key, (), finish=Finish("error", _BEYOND_THE_POOL))])

    def _abort(self, sequences: Iterable[Sequence]) -> None:
        self._report([Output(one.request.key, (), finish=self._finish(one, "abort")) for one in sequences])

    def _collect_uncollected(self) -> None:
        launched, self._uncollected = self._uncollected, None
        if launched:
            self._collect(launched)

    def _collect(self, launched: _Launched) -> None:
        in_flight, sequences, errors = launched
        self._busy_seconds += in_flight.host.wait()
        if in_flight.pooled is not None:
            self._collect_pooled(sequences, in_flight.pooled.numpy())
            return
        for entry, pending in in_flight.prompt_logprobs:
            sequences[entry].prompt_logprobs += pending.read()
        top_logprobs: dict[int, TokenLogprobs] = {}
        for indices, pending in in_flight.top_logprobs:
            top_logprobs.update(zip(indices, pending.read(), strict=True))

        counts = in_flight.step.sample_counts
        tokens = in_flight.host.tokens[: sum(counts)].tolist()
        samples = _Samples(tokens, in_flight.host.logprobs[: len(tokens)].tolist(), top_logprobs, errors)
        next_tokens = None if in_flight.next_tokens is None else in_flight.next_tokens.numpy()
        outputs = []
        end = accepted = rejected = 0
        for sequence, count in zip(sequences, counts, strict=False):
            first, end = end, end + count
            sequence.in_flight -= count
            if sequence.finished:  # It ended while this step was already launched.
                continue
            kept = 1
            if next_tokens is not None:  # A draft is accepted if it is the token that was sampled in its place.
                while kept < count and tokens[first + kept - 1] == sequence.drafts[kept - 1]:
                    kept += 1
                sequence.num_computed -= count - kept
                sequence.drafts = next_tokens[sequence.row, 1:].tolist()
                accepted += kept - 1
                rejected += kept < count
            outputs.append(self._commit(sequence, samples, range(first, first + kept), drafted=count - 1))
        self._scheduler.record_drafts(accepted, rejected)
        self._report(outputs)

    def _collect_pooled(self, sequences: list[Sequence], vectors: NDArray[np.float32]) -> None:
        outputs = []
        for sequence, vector, finite in zip(sequences, vectors, np.isfinite(vectors), strict=False):
            sequence.in_flight -= 1
            if sequence.finished:  # It was aborted while this step ran.
                continue
            if not (is_finite := finite.all()):
                self._scheduler.reset_prefix_cache()
            prefill = Prefill(sequence.cached_tokens, sequence.queue_seconds, pooled=vector.tobytes())
            finish = self._finish(sequence, "stop") if is_finite else self._finish(sequence, "error", _NOT_FINITE)
            outputs.append(Output(sequence.request.key, (), prefill=prefill, finish=finish))
        self._report(outputs)

    def _commit(self, sequence: Sequence, samples: _Samples, indices: range, drafted: int) -> Output:
        request, known = sequence.request, len(sequence.tokens)
        prefill, finish = None, None
        if known == sequence.prompt_length:
            prefill = Prefill(sequence.cached_tokens, sequence.queue_seconds, tuple(sequence.prompt_logprobs))
        for index in indices:
            if index in samples.errors:
                finish = self._finish(sequence, "error", samples.errors[index])
            elif math.isnan(samples.logprobs[index]):
                self._scheduler.reset_prefix_cache()  # NaN spreads to earlier tokens' KV, which others would reuse.
                finish = self._finish(sequence, "error", _NOT_A_NUMBER)
            else:
                finish = self._append(sequence, samples.tokens[index])
            if finish:
                break
        tokens = tuple(sequence.tokens[known:])
        logprobs = tuple(map(samples.token_logprobs, indices[: len(tokens)])) if request.logprob_params else ()
        return Output(request.key, tokens, logprobs, prefill, finish, drafted)

    def _append(self, sequence: Sequence, token: int) -> Finish | None:
        sampling, grammar = sequence.request.sampling, sequence.request.grammar
        if not sampling.max_new_tokens:
            return self._finish(sequence, "length")
        sequence.append(token)
        if token in sampling.stop_token_ids:
            return self._finish(sequence, "stop")
        if grammar:
            try:
                grammar.advance(token)
            except Exception as error:  # A grammar's failure is its request's alone.
                return self._finish(sequence, "error", f"The grammar failed: {error}")
        return self._finish(sequence, "length") if len(sequence.tokens) == sequence.max_length else None

    def _finish(
        self, sequence: Sequence, reason: Literal["stop", "length", "abort", "error"], message: str = ""
    ) -> Finish:
        self._scheduler.finish(sequence)
        return Finish(reason, message, sequence.retractions)

    def _report(self, outputs: list[Output]) -> None:
        scheduler = self._scheduler
        load = Load(len(scheduler.running), len(scheduler.waiting), scheduler.cache.used_tokens, self._busy_seconds)
        self._emit(StepResult(outputs, load))
