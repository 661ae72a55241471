"""The step loop: take commands, launch step N+1, then collect step N while N+1 runs."""

import math
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal, NamedTuple, Protocol

from aserve.engine.in_flight import InFlightStep
from aserve.messages import (
    LOWEST_LOGPROB,
    Abort,
    Command,
    ControlDone,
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
_BEYOND_THE_POOL = "The prompt and its output would not fit the KV pool."


class _Samples(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    detailed: dict[int, TokenLogprobs]
    errors: dict[int, str]

    def score(self, index: int) -> TokenLogprobs:
        return self.detailed.get(index) or TokenLogprobs(self.tokens[index], max(self.logprobs[index], LOWEST_LOGPROB))


class Launcher(Protocol):
    def launch(self, step: Step) -> InFlightStep: ...

    def sample_late(self, flight: InFlightStep) -> None: ...


class StepLoop:
    def __init__(self, planner: StepScheduler, runner: Launcher, emit: Callable[[Event], None], overlap: bool) -> None:
        self._planner = planner
        self._runner = runner
        self._emit = emit
        self._overlap = overlap
        self._busy_seconds = 0.0

    def run(self, commands: "SimpleQueue[Command | None]", beat: Callable[[float | None], None]) -> None:
        """Returns on a command of None. `beat` hears when each turn begins, and None before the loop sleeps."""
        previous: InFlightStep | None = None
        while True:
            while not commands.empty() or not (previous or self._planner.running or self._planner.waiting):
                beat(None)
                command = commands.get()
                if command is None:
                    return
                self._obey(command)
            beat(time.monotonic())

            plan = self._planner.plan()
            flight = self._runner.launch(plan) if plan else None
            if previous:
                self._collect(previous)
            if flight and flight.logits is not None:
                self._runner.sample_late(flight)
            if flight and not self._overlap:
                self._collect(flight)
                flight = None
            previous = flight

    def _obey(self, command: Command) -> None:
        planner = self._planner
        if isinstance(command, Submit):
            for sequence in map(Sequence, command.requests):
                if planner.can_hold(sequence):
                    planner.add(sequence)
                else:  # It would wait for ever, and everyone behind it too.
                    self._report([Output(sequence.request.key, (), finish=Finish("error", _BEYOND_THE_POOL))])
        elif isinstance(command, Abort):
            found = (planner.find(key) for key in command.keys)
            self._report([Output(s.request.key, (), finish=self._finish(s, "abort")) for s in found if s])
        else:
            idle = not (planner.running or planner.waiting)
            if idle:
                planner.forget_prefixes()
            self._emit(ControlDone(command.id, None if idle else "Requests are running."))

    def _collect(self, flight: InFlightStep) -> None:
        self._busy_seconds += flight.lane.wait()
        for sequence, scores in flight.prompt_logprobs:
            sequence.prompt_logprobs += scores.read()
        detailed: dict[int, TokenLogprobs] = {}
        for indices, scores in flight.alternatives:
            detailed.update(zip(indices, scores.read(), strict=True))

        step = flight.plan
        tokens = flight.lane.tokens[: len(step.sample_offsets)].tolist()
        samples = _Samples(tokens, flight.lane.logprobs[: len(tokens)].tolist(), detailed, flight.errors)
        upcoming = None if flight.upcoming is None else flight.upcoming.numpy()
        outputs, end, accepted, rejected = [], 0, 0, 0
        for sequence, count in zip(step.sampled, step.sample_counts, strict=True):
            first, end = end, end + count
            sequence.in_flight -= count
            if sequence.finished:  # It ended while this step was already launched.
                continue
            kept = 1
            if upcoming is not None:
                while kept < count and tokens[first + kept - 1] == sequence.drafts[kept - 1]:
                    kept += 1
                sequence.computed -= count - kept
                sequence.drafts = upcoming[sequence.row, 1:].tolist()
                accepted, rejected = accepted + kept - 1, rejected + (kept < count)
            outputs.append(self._commit(sequence, samples, range(first, first + kept), count - 1))
        self._planner.record_drafts(accepted, rejected)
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
                self._planner.forget_prefixes()  # NaN spreads to the KV of earlier tokens, which others would reuse.
                finish = self._finish(sequence, "error", _NOT_A_NUMBER)
            else:
                finish = self._append(sequence, samples.tokens[index])
            if finish:
                break
        tokens = tuple(sequence.tokens[known:])
        scores = tuple(map(samples.score, indices[: len(tokens)])) if request.logprob_params else ()
        return Output(request.key, tokens, scores, prefill, finish, drafted)

    def _append(self, sequence: Sequence, token: int) -> Finish | None:
        chosen, grammar = sequence.request.sampling, sequence.request.grammar
        if not chosen.max_new_tokens:
            return self._finish(sequence, "length")
        sequence.append(token)
        if token in chosen.stop_token_ids:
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
        self._planner.finish(sequence)
        return Finish(reason, message, sequence.retractions)

    def _report(self, outputs: list[Output]) -> None:
        planner = self._planner
        load = Load(len(planner.running), len(planner.waiting), planner.used_tokens, self._busy_seconds)
        self._emit(StepResult(outputs, load))
