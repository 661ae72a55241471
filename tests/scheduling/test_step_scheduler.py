"""Single decisions of the planner."""

from aserve.messages import Request, SamplingParams
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step_scheduler import StepScheduler
from tests.scheduling.device import PAGE


def serve(planner, key, prompt):
    """Returns how many of the prompt's tokens were cached."""
    sequence = Sequence(Request(key, prompt, SamplingParams(1)))
    planner.add(sequence)
    planner.plan()
    planner.finish(sequence)
    return sequence.cached_tokens


def test_eviction_takes_the_ends_of_the_least_recently_used_prefixes():
    planner = StepScheduler(pages=8, page_size=PAGE, max_requests=1, prefill_budget=64)
    first, second, third = ([token] * (3 * PAGE + 1) for token in (1, 2, 3))
    cached = [serve(planner, key, prompt) for key, prompt in enumerate([first, second, first, third, first, second])]
    assert cached == [0, 0, 3 * PAGE, 0, 3 * PAGE, PAGE]


def test_a_step_with_decodes_takes_fewer_prompt_tokens():
    planner = StepScheduler(pages=99, page_size=PAGE, max_requests=2, prefill_budget=64, mixed_tokens=16)
    planner.add(Sequence(Request(0, [1] * 60, SamplingParams(9))))
    planner.add(Sequence(Request(1, [2] * 60, SamplingParams(9))))
    assert [planner.plan().counts for _ in range(2)] == [[60, 4], [1, 15]]
