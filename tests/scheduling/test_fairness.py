"""Who gets the next place and the prompt budget, in steps of the real loop."""

import collections
import itertools
import queue
import random

import pytest

from aserve.engine.loop import StepLoop
from aserve.messages import Request, SamplingParams, Share, Submit
from aserve.scheduling.request_queue import RequestQueue
from aserve.scheduling.sequence import Sequence
from tests.scheduling.device import FULL, VOCABULARY, TrackingDevice, expected_output, make_scheduler

BUDGET = 8


class Run:
    def __init__(self, rows, pages=400, windows=FULL):
        self.scheduler = make_scheduler(pages, windows, max_requests=rows, prefill_budget=BUDGET)
        self.device = TrackingDevice(random.Random(0), rows, False, windows)
        self.requests, self.arrivals = [], collections.defaultdict(list)
        self.first_token, self.end, self.cached, self.steps = {}, {}, {}, []

    def add(self, caller, prompt=2, output=4, at=0, priority=0):
        """`prompt` is a length or tokens, and `at` the number of steps after which the request arrives."""
        key = len(self.requests)
        if isinstance(prompt, int):
            prompt = random.Random(key).choices(range(VOCABULARY), k=prompt)
        shares = (Share(priority, caller),) if caller else ()
        self.requests.append(Request(key, prompt, SamplingParams(output, seed=0), shares=shares))
        self.arrivals[at].append(self.requests[key])
        return key

    def finish(self):
        commands, outputs, launch = queue.SimpleQueue(), collections.defaultdict(list), self.device.launch

        def record(step):
            self.steps.append(step.counts)
            commands.put(Submit(tuple(self.arrivals.pop(len(self.steps), ()))))
            return launch(step)

        def emit(event):
            for output in event.outputs:
                outputs[output.key] += output.tokens
                self.first_token.setdefault(output.key, len(self.steps))
                if output.prefill:
                    self.cached[output.key] = output.prefill.cached_tokens
                if output.finish:
                    self.end[output.key] = len(self.steps)
            if len(self.end) == len(self.requests):
                commands.put(None)

        self.device.launch = record
        commands.put(Submit(tuple(self.arrivals.pop(0))))
        StepLoop(self.scheduler, self.device, emit, overlap=False).run(commands, lambda _: None)
        assert [outputs[request.key] for request in self.requests] == list(map(expected_output, self.requests))


@pytest.mark.parametrize("rows", [1, 4])
def test_the_first_free_place_goes_to_the_caller_who_has_none(rows):
    run = Run(rows)
    batch = [run.add("batch", output=20) for _ in range(30)]
    short = run.add("short", at=5)
    run.finish()
    assert run.first_token[short] == run.end[batch[0]] + 1


def test_callers_get_equal_places_however_long_they_keep_them():
    run = Run(rows=4)
    slow = [run.add("slow", output=40) for _ in range(8)]
    quick = [run.add("quick", output=2) for _ in range(40)]
    run.finish()
    assert run.first_token[slow[1]] == 1
    assert max(run.end[key] for key in quick) <= run.end[slow[0]] + 1


@pytest.mark.parametrize("caller", ["long", "other"])
def test_a_short_prompt_overtakes_long_ones_that_run_and_wait(caller):
    run = Run(rows=8)
    long = [run.add("long", prompt=200) for _ in range(3)]
    medium, short = run.add(caller, prompt=60, at=2), run.add(caller, at=4)
    run.finish()
    assert run.first_token[short] <= 4 + 2
    assert run.first_token[medium] < run.first_token[long[0]] <= (200 + 60 + 2) // BUDGET + 1


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    run = Run(rows=4)
    history = run.requests[run.add("agent", prompt=160, output=1)].prompt
    run.add("long", prompt=240, at=1)
    next_turn = run.add("agent", prompt=[*history, 1, 2], at=24)
    run.finish()
    assert (run.first_token[next_turn], run.cached[next_turn]) == (25, 160)


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_the_budget():
    run = Run(rows=16)
    long = run.add("long", prompt=160)
    for _ in range(200):
        run.add("flood", prompt=BUDGET, output=1, at=1)
    run.finish()
    assert run.first_token[long] <= 2 * 160 // BUDGET


def test_prompts_that_wait_for_each_others_windows_both_end():
    run = Run(rows=2, pages=60, windows=(None, 9))
    run.add("long", prompt=150)
    run.add("short", prompt=50, at=1)
    run.finish()


def test_one_caller_with_like_prompts_gets_the_steps_of_first_come_first_served():
    shared, steps = random.Random(0).choices(range(VOCABULARY), k=40), []
    for caller in (None, "only"):
        run, rng = Run(rows=6, pages=80), random.Random(1)
        for at in range(30):
            own = rng.choices(range(VOCABULARY), k=rng.randint(30, 50))
            run.add(caller, prompt=shared * (at % 2) + own, output=rng.randint(1, 30), at=at)
        run.finish()
        steps.append(run.steps)
    assert len(steps[1]) <= len(steps[0])
    assert sum(map(sum, steps[1])) == sum(map(sum, steps[0]))


def test_priority_orders_the_queue_and_overtakes_a_long_prompt():
    run = Run(rows=2)
    long = run.add("a", prompt=80, output=60)
    keys = {priority: run.add("b", prompt=80, output=1, at=1, priority=priority) for priority in (1, -1, 2, -2)}
    run.finish()
    assert sorted(keys, key=lambda priority: run.first_token[keys[priority]]) == [-2, -1, 1, 2]
    assert run.first_token[long] > 80 // BUDGET


def test_the_worst_priority_still_gets_a_place_every_ten_seconds(monkeypatch):
    now = 100.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    waiting, keys, started = RequestQueue(), itertools.count(), []

    def add(priority):
        waiting.add(Sequence(Request(next(keys), [1], SamplingParams(1), shares=(Share(priority, "a"),))))

    add(1), add(1)
    for _ in range(24):
        add(0)
        waiting.start(sequence := waiting.peek())
        waiting.release(sequence)
        started.append(sequence.request.shares[0].priority)
        now += 1
    assert [second for second, priority in enumerate(started) if priority] == [11, 22]
