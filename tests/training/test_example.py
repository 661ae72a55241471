import pytest

from examples.policy_gradient import train

pytestmark = pytest.mark.hub


async def test_the_engine_follows_the_trainer_on_real_weights():
    steps = [progress async for progress in train("HuggingFaceTB/SmolLM2-135M-Instruct", steps=2)]
    assert steps[0].reward > 0  # Else the first step would have left the weights as they were.
    assert [step.logprob_gap < 1e-3 for step in steps] == [True, True]
