"""What the prefix cache keeps, and for whom."""

import random

import pytest

from aserve.messages import Request, SamplingParams
from aserve.scheduling.sequence import Sequence
from tests.scheduling.device import PAGE, make_scheduler

FIVE_IN_SIX = (None, *[2 * PAGE] * 5)


def serve(scheduler, prompt, extra_keys=()):
    """Returns how many of the prompt's tokens were cached."""
    sequence = Sequence(Request(0, prompt, SamplingParams(1), extra_keys=extra_keys))
    scheduler.add(sequence)
    while not sequence.decoding:
        scheduler.schedule()
    scheduler.finish(sequence)
    return sequence.cached_tokens


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def test_eviction_takes_the_ends_of_the_least_recently_used_prefixes():
    scheduler = make_scheduler(8, max_requests=1, prefill_budget=64)
    first, second, third = ([token] * (3 * PAGE + 1) for token in (1, 2, 3))
    cached = [serve(scheduler, prompt) for prompt in (first, second, first, third, first, second)]
    assert cached == [0, 0, 3 * PAGE, 0, 3 * PAGE, PAGE]


@pytest.mark.parametrize(
    ("extra_keys", "pages"),
    [
        (((0, b"adapter"), (9, b"cat")), 4),
        (((0, b"adapter"), (9, b"dog")), 2),
        (((0, b"adapter"), (10, b"cat")), 2),
        (((0, b"adapter"),), 2),
        (((0, b"other"), (9, b"cat")), 0),
        ((), 0),
    ],
)
def test_a_hit_ends_at_the_page_where_extra_keys_differ(extra_keys, pages):
    scheduler, prompt = make_scheduler(20, max_requests=1, prefill_budget=64), text(4 * PAGE + 1, 0)
    serve(scheduler, prompt, ((0, b"adapter"), (9, b"cat")))
    assert serve(scheduler, prompt, extra_keys) == pages * PAGE


def test_a_request_holds_only_its_window_in_a_window_group():
    scheduler = make_scheduler(300, FIVE_IN_SIX, max_requests=1, prefill_budget=16)
    scheduler.add(sequence := Sequence(Request(0, text(1000, 0), SamplingParams(5))))
    most = 0
    while not sequence.decoding:
        scheduler.schedule()
        most = max(most, *(group.num_held for group in scheduler.cache.groups[1:]))
    assert scheduler.cache.groups[0].num_held == 1000 // PAGE
    assert most == (2 * PAGE + 16) // PAGE


def test_a_chats_next_turn_hits_although_a_long_prompt_came_between():
    """The long prompt passes more window pages than the pool has."""
    scheduler = make_scheduler(1500, FIVE_IN_SIX, max_requests=1, prefill_budget=64)
    turn = text(800, 0)
    serve(scheduler, turn)
    serve(scheduler, text(2000, 1))
    assert serve(scheduler, turn[:-20] + text(100, 2)) == 780


def test_a_shared_system_prompt_hits_once_two_requests_have_left_it_at_one_place():
    scheduler = make_scheduler(1500, FIVE_IN_SIX, max_requests=1, prefill_budget=64)
    cached = [serve(scheduler, text(400, 0) + text(1200, seed)) for seed in range(1, 6)]
    assert cached[2:] == [400] * 3


def test_a_running_prompt_is_shared_although_its_own_hit_was_cut_short():
    """The full group has the first 40 tokens, but there is no state to go on from, so they are computed again."""
    scheduler = make_scheduler(1500, state_pages=3, max_requests=2, prefill_budget=2048)
    serve(scheduler, text(40, 0) + text(3000, 1))
    prompt = text(40, 0) + text(900, 2)
    scheduler.add(first := Sequence(Request(1, prompt, SamplingParams(100))))
    scheduler.schedule()
    assert first.cached_tokens == 0
    assert serve(scheduler, prompt) >= len(prompt) - 128
