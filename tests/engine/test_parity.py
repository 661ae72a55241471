"""The engine gives transformers' logprobs, however it schedules."""

import itertools

import pytest

from aserve.messages import LogprobParams
from tests.api.serving import serving
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import HTTP_SETTINGS, assert_serves_over_http
from tests.tiny import FAMILIES, save_tiny_model


@pytest.mark.parametrize("family", FAMILIES)
async def test_family_across_window_edges_chunk_edges_and_prefix_hits(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    async with serving(tmp_path, **HTTP_SETTINGS) as client:
        await assert_serves_over_http(client, model)


@pytest.mark.parametrize(
    ("overlap", "chunking", "reuse", "preemption"), list(itertools.product([True, False], repeat=4))
)
def test_every_way_of_scheduling(llama, overlap, chunking, reuse, preemption):
    folder, model = llama
    shared, *endings = random_prompts(35, 3, 9, 14, 20)
    with Harness(
        folder,
        disable_overlap_schedule=not overlap,
        chunked_prefill_size=13 if chunking else -1,
        disable_radix_cache=not reuse,
        max_total_tokens=304 if preemption else 4096,
    ) as engine:
        replies = engine.generate([shared + ending for ending in endings], 160, logprob_params=LogprobParams())
        assert engine.load.used_tokens == 0
    assert any(reply.prefill.cached_tokens for reply in replies) == reuse
    assert any(reply.finish.retractions for reply in replies) == preemption
    for reply in replies:
        assert_matches_oracle(model, reply)


def test_triton_back_end_with_shared_prefixes(llama):
    folder, model = llama
    shared, *endings = random_prompts(150, 1, 5, 20)
    with Harness(folder, attention_backend="triton", chunked_prefill_size=100) as engine:
        replies = engine.generate([*(shared + ending for ending in endings), endings[-1]], 5)
        assert engine.info.plan["attention"][0]["backend"] == "triton"
    for reply in replies:
        assert_matches_oracle(model, reply)


@pytest.mark.parametrize("page_size", [1, 64])
def test_page_sizes(llama, page_size):
    folder, model = llama
    prompts = random_prompts(70, 5)
    with Harness(folder, page_size=page_size) as engine:
        replies = engine.generate([*prompts, prompts[0]], 70)
    assert replies[2].prefill.cached_tokens == 69 // page_size * page_size
    for reply in replies:
        assert_matches_oracle(model, reply)


def test_prompt_and_output_may_fill_the_context_and_the_pool(llama):
    folder, model = llama
    with Harness(folder, context_length=64, max_total_tokens=64) as engine:
        requests = [engine.request(prompt, 64 - len(prompt)) for prompt in random_prompts(1, 48, 63, 64)]
        for reply in engine.run(requests):
            assert_matches_oracle(model, reply)
