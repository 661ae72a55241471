"""Drafting shortens or stops where it would not pay, and comes back."""

from aserve.scheduling.draft_length import DraftLengthPolicy
from tests.harness import assert_matches_oracle, random_prompts


def make_draft_policy(draft_cost=0.06):
    return DraftLengthPolicy(max_drafts=3, max_requests=64, draft_cost=draft_cost, token_cost=0.004, adaptive=True)


def run(draft_policy, steps, right, requests=1):
    """The drafts of each step, when all of them are right or all wrong."""
    counts = []
    for _ in range(steps):
        counts.append(drafts := draft_policy.drafts_for(requests))
        draft_policy.record(requests * drafts * right, requests * (drafts > 0 and not right))
    return counts


def test_rejected_drafts_dwindle_to_rare_probes_and_recover():
    draft_policy = make_draft_policy()
    falling = run(draft_policy, 100, right=False)
    assert falling[0] == 3 and 2 in falling and falling[-1] == 0
    assert 1 <= sum(run(draft_policy, 320, right=False)) <= 10
    assert run(draft_policy, 100, right=True)[-1] == 3


def test_larger_batches_get_shorter_chains_and_then_none():
    draft_policy = make_draft_policy()
    for _ in range(200):
        draft_policy.record(1, 1)
    assert [draft_policy.drafts_for(requests) for requests in (1, 64, 65)] == [3, 1, 0]


def drafts_by_step(engine, replies):
    counts = []
    while not all(reply.finish for reply in replies):
        counts.append([output.drafted for output in engine.next_event().outputs])
    return counts


def test_the_engine_stops_drafting_for_text_without_repeats_and_resumes(pairs):
    pair = pairs("NGRAM")
    with pair.drafting(disable_speculative_backoff=False, device="cpu") as engine:
        fresh = engine.request(random_prompts(4)[0], 150, presence_penalty=1000.0)
        falling = drafts_by_step(engine, engine.submit([fresh]))
        steady = engine.request(random_prompts(4)[0], 200, logit_bias=((7, 1000.0),))
        rising = drafts_by_step(engine, engine.submit([steady]))
    assert falling[1] == [3]
    assert sum(map(sum, falling[-64:])) <= 2
    assert rising[1] == [0] and [3] in rising


def test_a_large_batch_drafts_only_once_it_has_shrunk(pairs):
    pair = pairs("EAGLE")
    with pair.drafting(max_running_requests=70, device="cpu") as engine:
        prompts = random_prompts(*[3] * 70)
        replies = engine.submit(
            [engine.request(prompt, 9 if index > 2 else 30) for index, prompt in enumerate(prompts)]
        )
        counts = drafts_by_step(engine, replies)  # Admitting them all takes two steps.
    assert {drafts for step in counts[2:] if len(step) > 64 for drafts in step} == {0}
    assert [3, 3, 3] in counts
    for reply in replies[:5]:
        assert_matches_oracle(pair.model, reply)
