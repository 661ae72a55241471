"""The real step loop, planner, pool and tree over a device that only tracks whose KV each slot holds."""

import itertools
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aserve.engine.flight import Flight
from aserve.engine.loop import StepLoop
from aserve.messages import Abort, CacheFlushed, FlushCache, Request, Sampling, Submit
from aserve.scheduling.pacing import Pacer
from aserve.scheduling.planner import Planner
from aserve.scheduling.sequence import Sequence

PAGE, VOCABULARY, STOP, DRAFTS = 4, 5, 0, 3


def next_token(context):
    return hash(tuple(context)) % VOCABULARY


class TrackingDevice:
    """A slot holds the whole context that its KV was computed from, so reading a wrong one always shows."""

    def __init__(self, rng, rows, speculating):
        self.rng, self.speculating = rng, speculating
        self.table, self.slots = {}, {}
        self.upcoming = np.zeros((rows + 1, DRAFTS + 1), np.int32)
        self.positions = [0] * (rows + 1)

    def slot(self, row, position):
        return self.table[row, position // PAGE], position % PAGE

    def launch(self, step):
        for sequence in step.admitted:
            self.table = {place: page for place, page in self.table.items() if place[0] != sequence.row}
        edits = step.page_edits
        self.table.update(zip(zip(edits[0::3], edits[1::3], strict=True), edits[2::3], strict=True))
        tokens, fed = iter(step.tokens), []
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            for position, token in zip(range(start, start + count), tokens, strict=False):
                if token < 0:
                    position, token = self.positions[row] - 1 - token, int(self.upcoming[row, -1 - token])
                context = (*(self.slots[self.slot(row, position - 1)] if position else ()), token)
                self.slots[self.slot(row, position)] = context
                fed.append((row, position, context))
        for row, position, context in fed:
            assert all(self.slots[self.slot(row, p)] == context[: p + 1] for p in range(position + 1))
        for first, end, shared in step.sharing:
            assert len({tuple(self.slot(row, p) for p in range(shared)) for row, _, _ in fed[first:end]}) == 1
            assert all(shared <= position for _, position, _ in fed[first:end])

        samples = iter([fed[offset] for offset in step.sample_offsets])
        drawn = [self.accept(list(itertools.islice(samples, count)), step.drafts) for count in step.sample_counts]
        drawn = np.array(list(itertools.chain(*drawn)), np.int32)
        lane = SimpleNamespace(wait=lambda: 0.0, tokens=drawn, logprobs=np.zeros(len(drawn)))
        return Flight(step, lane, None, upcoming=torch.tensor(self.upcoming) if self.speculating else None)

    def accept(self, samples, drafts):
        drawn, kept = [next_token(context) for _, _, context in samples], 0
        while kept + 1 < len(samples) and drawn[kept] == samples[kept + 1][2][-1]:
            kept += 1
        row, position, context = samples[kept]
        guess = [*context, drawn[kept]]
        for _ in range(drafts):
            guess.append(next_token(guess) if self.rng.random() < 0.7 else self.rng.randrange(VOCABULARY))
        self.upcoming[row, : drafts + 1], self.positions[row] = guess[len(context) :], position + 1
        return drawn


def expected_output(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_new_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize("seed", range(24))
def test_random_arrivals_aborts_retractions_and_acceptances(seed, monkeypatch):
    monkeypatch.setattr("aserve.scheduling.sharing._MIN_SHARED_TOKENS", PAGE)
    monkeypatch.setattr("aserve.scheduling.planner._HEADROOM_TOKENS", 2 * PAGE)
    rng, speculating, overlap = random.Random(seed), seed % 2, seed % 3 > 0
    pages, rows = rng.choice([20, 40]), rng.choice([3, 8])
    pacer = Pacer(DRAFTS, 5, 0.05, 0.01, adaptive=seed % 4 == 1) if speculating else None
    planner = Planner(pages=pages, page_size=PAGE, max_requests=rows, prefill_budget=rng.choice([5, 64]), pacer=pacer)
    commands, requests, outputs, finishes, aborted = queue.SimpleQueue(), {}, {}, {}, set()
    texts = [[rng.randrange(VOCABULARY) for _ in range(30)] for _ in range(3)]

    def submit():
        prompt = rng.choice(texts)[: rng.randint(1, 40)] + [rng.randrange(VOCABULARY)] * rng.randint(0, 3)
        stops = frozenset([STOP] if rng.random() < 0.2 else [])
        budget = rng.choice([0, 1, rng.randint(2, 36), 20 * PAGE - len(prompt)])
        request = requests[len(requests)] = Request(len(requests), prompt, Sampling(budget, stop_token_ids=stops))
        outputs[request.key] = []
        texts.append(prompt + expected_output(request))  # Later prompts continue earlier outputs.
        commands.put(Submit((request,)))

    def emit(event):
        if isinstance(event, CacheFlushed):
            assert event.flushed
            commands.put(None)
            return
        for output in event.outputs:
            assert output.key not in finishes
            outputs[output.key] += output.tokens
            if output.finish:
                finishes[output.key] = output.finish
        while len(requests) < 60 and (rng.random() < 0.25 or len(finishes) == len(requests)):
            submit()
        if rng.random() < 0.08:
            aborted.add(key := rng.choice(list(requests)))
            commands.put(Abort((key,)))
        if len(finishes) == 60:
            commands.put(FlushCache())

    submit()
    StepLoop(planner, TrackingDevice(rng, rows, speculating), emit, overlap).run(commands, lambda _: None)

    for key, request in requests.items():
        expected = expected_output(request)
        if finishes[key].reason == "abort":
            assert key in aborted
            expected = expected[: len(outputs[key])]
        assert outputs[key] == expected
    assert not any(planner.pool.holders)
    assert sorted(planner.pool.allocate() for _ in range(planner.pool.available)) == list(range(1, pages + 1))


def serve(planner, key, prompt):
    """Returns how many of the prompt's tokens were cached."""
    sequence = Sequence(Request(key, prompt, Sampling(1)))
    planner.add(sequence)
    planner.plan()
    planner.finish(sequence)
    return sequence.cached_tokens


def test_eviction_takes_the_ends_of_the_least_recently_used_prefixes():
    planner = Planner(pages=8, page_size=PAGE, max_requests=1, prefill_budget=64)
    first, second, third = ([token] * (3 * PAGE + 1) for token in (1, 2, 3))
    cached = [serve(planner, key, prompt) for key, prompt in enumerate([first, second, first, third, first, second])]
    assert cached == [0, 0, 3 * PAGE, 0, 3 * PAGE, PAGE]


def test_a_step_with_decodes_takes_fewer_prompt_tokens():
    planner = Planner(pages=99, page_size=PAGE, max_requests=2, prefill_budget=64, mixed_tokens=16)
    planner.add(Sequence(Request(0, [1] * 60, Sampling(9))))
    planner.add(Sequence(Request(1, [2] * 60, Sampling(9))))
    assert [planner.plan().counts for _ in range(2)] == [[60, 4], [1, 15]]
