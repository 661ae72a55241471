"""Drives an engine thread with token ids, without the event loop."""

import itertools
import queue
import random
from dataclasses import dataclass, field

import pytest

from aserve.engine.thread import EngineThread
from aserve.messages import (
    Control,
    ControlDone,
    EngineFailed,
    Finish,
    FlushCache,
    LogprobParams,
    Prefill,
    Request,
    SamplingParams,
    StepResult,
    Submit,
)
from aserve.models.registry import open_checkpoint
from aserve.settings.engine import EngineSettings
from tests.tiny import oracle_logprobs


@dataclass
class Reply:
    request: Request
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prefill: Prefill | None = None
    finish: Finish | None = None
    steps: int = 0


class Harness:
    def __init__(self, folder, **settings):
        defaults = {
            "dtype": "float32",
            "max_total_tokens": 4096,
            "max_running_requests": 8,
            "chunked_prefill_size": 256,
        }
        self.settings = EngineSettings(model=str(folder), **{**defaults, **settings})
        self.events = queue.SimpleQueue()
        checkpoint = open_checkpoint(str(folder), overrides=self.settings.hf_overrides)
        self.thread = EngineThread(self.settings, checkpoint, self._hear)
        self.replies = {}
        self._triggers = []
        self._keys = itertools.count()

    def __enter__(self):
        self.thread.start()
        self.info = self.next_event()
        return self

    def __exit__(self, *_):
        self.thread.close()

    def send_when(self, condition, command):
        """Sends from the engine's thread on the first `StepResult` that meets the condition, so no step slips by."""
        self._triggers.append((condition, command))

    def _hear(self, event):
        if self._triggers and isinstance(event, StepResult) and self._triggers[0][0](event):
            self.thread.send(self._triggers.pop(0)[1])
        self.events.put(event)

    def next_event(self):
        event = self.events.get(timeout=500)
        if isinstance(event, EngineFailed):
            raise event.error
        for output in getattr(event, "outputs", ()):
            reply = self.replies[output.key]
            assert reply.finish is None, "output after the final one"
            reply.tokens += output.tokens
            reply.steps += 1
            reply.logprobs += output.logprobs
            reply.prefill = reply.prefill or output.prefill
            reply.finish = output.finish
        self.load = getattr(event, "load", None)
        return event

    def request(self, prompt, max_new_tokens=8, logprob_params=LogprobParams(), grammar=None, **sampling):  # noqa: B008
        return Request(next(self._keys), prompt, SamplingParams(max_new_tokens, **sampling), logprob_params, grammar)

    def submit(self, requests):
        self.replies.update((request.key, Reply(request)) for request in requests)
        self.thread.send(Submit(tuple(requests)))
        return [self.replies[request.key] for request in requests]

    def run(self, requests):
        replies = self.submit(requests)
        while any(reply.finish is None for reply in replies):
            self.next_event()
        return replies

    def control(self, op):
        """Returns the engine's reason for refusing, or None."""
        self.thread.send(control := Control(next(self._keys), op))
        while not isinstance(event := self.next_event(), ControlDone):
            pass
        assert event.id == control.id
        return event.error

    def flush(self):
        return self.control(FlushCache()) is None

    def generate(self, prompts, max_new_tokens=8, **options):
        return self.run([self.request(prompt, max_new_tokens, **options) for prompt in prompts])


def random_prompts(*lengths, seed=0, vocabulary=512):
    rng = random.Random(seed)
    return [[rng.randrange(3, vocabulary) for _ in range(length)] for length in lengths]


def assert_matches_oracle(model, reply, tolerance=1e-3):
    """For a greedy request: each token is the oracle's best, and each logprob is the oracle's."""
    request = reply.request
    assert reply.finish.reason == "length", reply.finish
    assert len(reply.tokens) == request.sampling.max_new_tokens
    tokens = [*request.prompt, *reply.tokens]
    expected = oracle_logprobs(model, tokens)
    first = len(request.prompt) - 1
    for position, token in enumerate(reply.tokens, first):
        assert expected[position, token] >= expected[position].max() - tolerance
    if request.logprob_params.prompt_start is not None:
        first = request.logprob_params.prompt_start
    scores = [*reply.prefill.logprobs, *reply.logprobs]
    assert [score.token for score in scores] == tokens[first + 1 :]
    wanted = [expected[position, score.token].item() for position, score in enumerate(scores, first)]
    assert [score.logprob for score in scores] == pytest.approx(wanted, abs=tolerance)
