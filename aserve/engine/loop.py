"""The step loop: take commands, launch step N+1, then collect step N while N+1 runs."""

import math
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal

from aserve.engine.flight import Flight
from aserve.engine.runner import Runner
from aserve.messages import (
    LOWEST_LOGPROB,
    Abort,
    CacheFlushed,
    Command,
    Event,
    Finish,
    Load,
    Output,
    Prefill,
    StepResult,
    Submit,
    TokenScore,
)
from aserve.scheduling.planner import Planner
from aserve.scheduling.sequence import Sequence

_NOT_A_NUMBER = "The model's logits are not numbers; in float16 they may have overflowed, so try --dtype bfloat16."


class StepLoop:
    def __init__(self, planner: Planner, runner: Runner, emit: Callable[[Event], None], overlap: bool) -> None:
        self._planner = planner
        self._runner = runner
        self._emit = emit
        self._overlap = overlap
        self._busy_seconds = 0.0

    def run(self, commands: "SimpleQueue[Command | None]", beat: Callable[[float | None], None]) -> None:
        """Returns on a command of None. `beat` hears when each turn begins, and None before the loop sleeps."""
        previous: Flight | None = None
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
            for request in command.requests:
                planner.add(Sequence(request))
        elif isinstance(command, Abort):
            found = (planner.find(key) for key in command.keys)
            self._report([Output(s.request.key, (), finish=self._finish(s, "abort")) for s in found if s])
        else:
            idle = not (planner.running or planner.waiting)
            if idle:
                planner.pool.evict_idle()
            self._emit(CacheFlushed(idle))

    def _collect(self, flight: Flight) -> None:
        self._busy_seconds += flight.lane.wait()
        for sequence, scores in flight.prompt_scores:
            sequence.prompt_scores += scores.read()
        detailed: dict[int, TokenScore] = {}
        for indices, scores in flight.alternatives:
            detailed.update(zip(indices, scores.read(), strict=True))

        sampled, errors = flight.plan.sampled, flight.errors
        tokens = flight.lane.tokens[: len(sampled)].tolist()
        logprobs = flight.lane.logprobs[: len(sampled)].tolist()
        outputs = []
        for index, sequence in enumerate(sampled):
            sequence.in_flight -= 1
            if sequence.finished:  # It ended while this step was already launched.
                continue
            if index in errors or math.isnan(logprobs[index]):
                finish = self._finish(sequence, "error", errors.get(index, _NOT_A_NUMBER))
                outputs.append(Output(sequence.request.key, (), finish=finish))
            else:
                outputs.append(self._commit(sequence, tokens[index], logprobs[index], detailed.get(index)))
        self._report(outputs)

    def _commit(self, sequence: Sequence, token: int, logprob: float, score: TokenScore | None) -> Output:
        request = sequence.request
        prefill = None
        if len(sequence.tokens) == sequence.prompt_length:
            prefill = Prefill(sequence.cached_tokens, sequence.queue_seconds, tuple(sequence.prompt_scores))
            if not request.sampling.max_new_tokens:
                return Output(request.key, (), (), prefill, self._finish(sequence, "length"))

        sequence.tokens.append(token)
        stopped = token in request.sampling.stop_token_ids
        if request.grammar and not stopped:
            try:
                stopped = request.grammar.advance(token)
            except Exception as error:  # A grammar's failure is its request's alone.
                return Output(
                    request.key, (), (), prefill, self._finish(sequence, "error", f"The grammar failed: {error}")
                )
        finish = None
        if stopped or len(sequence.tokens) == sequence.max_length:
            finish = self._finish(sequence, "stop" if stopped else "length")
        scores = (score or TokenScore(token, max(logprob, LOWEST_LOGPROB)),) if request.scoring else ()
        return Output(request.key, (token,), scores, prefill, finish)

    def _finish(
        self, sequence: Sequence, reason: Literal["stop", "length", "abort", "error"], message: str = ""
    ) -> Finish:
        self._planner.finish(sequence)
        return Finish(reason, message, sequence.retractions)

    def _report(self, outputs: list[Output]) -> None:
        planner = self._planner
        load = Load(len(planner.running), len(planner.waiting), planner.used_tokens, self._busy_seconds)
        self._emit(StepResult(outputs, load))
