"""The real step loop, scheduler and cache over a device that only tracks whose KV each slot holds."""

import collections
import itertools
import queue
import random

import pytest

from aserve.engine.loop import StepLoop
from aserve.messages import Abort, Control, ControlDone, FlushCache, Request, SamplingParams, Share, Submit
from aserve.scheduling.cache.recurrent import RecurrentGroup
from aserve.scheduling.draft_length import DraftLengthPolicy
from tests.scheduling.device import (
    DRAFTS,
    FULL,
    PAGE,
    STOP,
    VOCABULARY,
    TrackingDevice,
    expected_output,
    make_scheduler,
)

CHUNKINGS = [
    {"prefill_budget": 5},
    {"prefill_budget": 64},
    {"prefill_budget": 64, "mixed_tokens": 8},
    {"prefill_budget": 20 * PAGE, "split_prompts": False},
]
CACHES = [(FULL, 0), ((None, 9), 0), ((None, None, 13, 4, 4), 0), ((11, 6), 0), (FULL, 3), ((None, 9), 2)]


def audit(scheduler, capacity, in_order=True):
    """Each page is held by exactly those that list it, and without shares nobody has passed an older request."""
    pool, holders = scheduler.cache.pool, collections.Counter()
    for group in scheduler.cache.groups:
        own = collections.Counter(page for one in scheduler.running.values() for page in group.pages_of(one) if page)
        assert group.num_held == len(own) <= (pool.size if isinstance(group, RecurrentGroup) else capacity)
        assert holders.keys().isdisjoint(own)
        holders += own
    assert {page: count for page, count in enumerate(pool.holders) if count} == holders
    assert pool.available == pool.size - len(holders)
    keys = [*scheduler.running, *scheduler.waiting]
    assert keys == sorted(keys) or not in_order


@pytest.mark.parametrize(("windows", "state_pages"), CACHES, ids=str)
@pytest.mark.parametrize("seed", [*range(48), 120])
def test_random_arrivals_aborts_retractions_and_acceptances(seed, windows, state_pages, monkeypatch):
    for name, value in {"SNAPSHOT_ALIGNMENT": 2 * PAGE, "_PROMPT_MARGIN": 2, "_MIN_FORK_GAIN": PAGE}.items():
        monkeypatch.setattr(f"aserve.scheduling.cache.recurrent.{name}", value)
    monkeypatch.setattr("aserve.scheduling.common_prefix._MIN_SHARED_TOKENS", PAGE)
    monkeypatch.setattr("aserve.scheduling.step_scheduler._HEADROOM_TOKENS", 2 * PAGE)
    rng, speculating, overlap = random.Random(seed), seed % 2, seed % 3 > 0
    pages, rows = rng.choice([20, 40]), rng.choice([3, 8])
    draft_policy = (
        DraftLengthPolicy(DRAFTS, 5, 0.05, 0.01, adaptive=seed % 4 == 1, context_length=25 if seed % 5 == 0 else None)
        if speculating
        else None
    )
    is_fair = seed >= 24
    chunking = rng.choice(CHUNKINGS[::2] if seed >= 32 else CHUNKINGS)  # Small budgets make long prompts.
    options = {"max_requests": rows, "draft_policy": draft_policy, "reuse_prefixes": seed != 7, **chunking}
    scheduler = make_scheduler(
        pages, windows, state_pages=state_pages, requests_in_windows=rng.choice([1, rows]), **options
    )
    commands, requests, outputs, finishes, aborted = queue.SimpleQueue(), {}, {}, {}, set()
    texts = [[rng.randrange(VOCABULARY) for _ in range(30)] for _ in range(3)]

    def submit():
        prompt = rng.choice(texts)[: rng.randint(1, 40)] + [rng.randrange(VOCABULARY)] * rng.randint(0, 3)
        stops = frozenset([STOP] if rng.random() < 0.2 else [])
        budget = rng.choice([0, 1, rng.randint(2, 36), 20 * PAGE - len(prompt)])
        adapter = rng.choice([0, 0, 0, 1])
        sampling, extra_keys = SamplingParams(budget, seed=adapter, stop_token_ids=stops), ((0, b"adapter"),) * adapter
        shares = (Share(rng.choice([0, 0, 0, -1]), rng.randrange(3)), Share(0, rng.randrange(2))) if is_fair else ()
        request = Request(len(requests), prompt, sampling, shares=shares, extra_keys=extra_keys)
        requests[request.key] = request
        outputs[request.key] = []
        texts.append(prompt + expected_output(request))  # Later prompts continue earlier outputs.
        commands.put(Submit((request,)))

    def emit(event):
        if isinstance(event, ControlDone):
            assert event.error is None
            commands.put(None)
            return
        audit(scheduler, pages, in_order=not is_fair)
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
            commands.put(Control(0, FlushCache()))

    submit()
    StepLoop(scheduler, TrackingDevice(rng, rows, speculating, windows, state_pages), emit, overlap).run(
        commands, lambda _: None
    )

    for key, request in requests.items():
        expected = expected_output(request)
        if finishes[key].reason == "abort":
            assert key in aborted
            expected = expected[: len(outputs[key])]
        assert outputs[key] == expected
    pool = scheduler.cache.pool
    assert not any(pool.holders)
    assert sorted(pool.allocate() for _ in range(pool.available)) == list(range(1, pool.size + 1))


@pytest.mark.parametrize("speculating", [False, True])
def test_under_sustained_pressure_the_oldest_advances_and_every_admission_pays(speculating):
    """Each request needs half of the pool in the end, and eight would fit it at first."""
    requests = [Request(key, [key % VOCABULARY] * (key + 1), SamplingParams(299 - key, seed=0)) for key in range(12)]
    draft_policy = DraftLengthPolicy(DRAFTS, 8, 0.05, 0.01, adaptive=False) if speculating else None
    scheduler = make_scheduler(600 // PAGE, max_requests=8, prefill_budget=512, draft_policy=draft_policy)
    commands, outputs, finishes = queue.SimpleQueue(), collections.defaultdict(list), {}
    stays, landed_while_waiting, idle_steps = collections.defaultdict(int), set(), []

    def emit(event):
        audit(scheduler, 600 // PAGE)
        oldest = min(set(range(len(requests))) - finishes.keys())
        idle_steps.append(all(output.key != oldest for output in event.outputs))
        for output in event.outputs:
            outputs[output.key] += output.tokens
            if output.key in scheduler.waiting:
                landed_while_waiting.add(output.key)
            if output.finish:
                finishes[output.key] = output.finish
            elif output.key in scheduler.running:
                stays[output.key, scheduler.running[output.key].retractions] += 1
        if len(finishes) == len(requests):
            commands.put(None)

    commands.put(Submit(tuple(requests)))
    StepLoop(scheduler, TrackingDevice(random.Random(0), 8, speculating), emit, True).run(commands, lambda _: None)

    assert [outputs[request.key] for request in requests] == list(map(expected_output, requests))
    assert landed_while_waiting  # So retractions caught steps in flight.
    if speculating:  # A request sits out a step if the drafts in flight could finish it.
        assert not any(map(all, itertools.pairwise(idle_steps)))
    else:
        assert not any(idle_steps)
    assert finishes[0].retractions == 0
    for key, finish in finishes.items():
        assert all(stays[key, stay] >= 8 for stay in range(finish.retractions))  # Steps that gave it tokens.
