"""Single decisions of the step scheduler."""

from aserve.messages import Request, SamplingParams
from aserve.scheduling.sequence import Sequence
from tests.scheduling.device import make_scheduler


def test_a_step_with_decodes_takes_fewer_prompt_tokens():
    scheduler = make_scheduler(99, max_requests=2, prefill_budget=64, mixed_tokens=16)
    scheduler.add(Sequence(Request(0, [1] * 60, SamplingParams(9))))
    scheduler.add(Sequence(Request(1, [2] * 60, SamplingParams(9))))
    assert [scheduler.schedule().step.counts for _ in range(2)] == [[60, 4], [1, 15]]
