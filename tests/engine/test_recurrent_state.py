"""Recurrent state under every way of scheduling. Most of these are faults that other servers have shipped."""

import pytest
import torch

from aserve.engine.kv_pool import allocate_pool
from aserve.errors import StartError
from aserve.messages import Abort, LogprobParams
from tests.engine.distributed.cluster import Cluster
from tests.engine.speculation.pairs import accepted, make_pair
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import save_tiny_model

FAMILY = "qwen3_5_text"
SHAPE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "max_position_embeddings": 2048,
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_tiny_model(folder, FAMILY, **SHAPE)


@pytest.fixture(autouse=True)
def nan_in_free_memory(monkeypatch):
    """A state that was never written, or that is read as KV, then shows."""

    def allocate(layout, layers, *rest):
        allocate_pool(layout, layers, *rest)
        for layer in layers:
            layer.cache.storage.fill_(torch.nan)

    monkeypatch.setattr("aserve.engine.runner.allocate_pool", allocate)


def served(model, replies):
    """Checks them, and returns their cached tokens."""
    for reply in replies:
        assert_matches_oracle(model, reply)
    return [reply.prefill.cached_tokens for reply in replies]


@pytest.mark.parametrize("chunk", [1, 2, 65])
def test_chunks_shorter_than_the_convolution_on_rows_that_others_have_left(hybrid, chunk):
    (prompt,) = random_prompts(100)
    with Harness(hybrid[0], chunked_prefill_size=chunk, max_running_requests=1) as engine:
        replies = engine.generate([prompt, prompt[:1], prompt[:65], prompt[:66], prompt[5:7], prompt], 4)
    assert served(hybrid[1], replies) == [0, 0, 64, 64, 0, 64]


@pytest.mark.parametrize("length", [96, 128, 159, 160, 700])
def test_the_next_turn_and_a_repeat_reuse_all_but_128_tokens(hybrid, length):
    """The template drops the reasoning, so the next turn leaves the last one within its generation prompt."""
    prompt, answer = random_prompts(length, 40)
    with Harness(hybrid[0]) as engine:
        engine.generate([prompt], 20)
        cached = served(hybrid[1], engine.generate([prompt[:-8] + answer, prompt], 3))
    assert min(cached) >= max(length - 128, 64)


def test_every_request_of_a_batch_files_its_own_snapshot_and_none_reads_one_of_the_same_step(hybrid):
    prompts = random_prompts(100, 170, 131)
    with Harness(hybrid[0], chunked_prefill_size=1024) as engine:
        assert served(hybrid[1], engine.generate([*prompts, prompts[0]], 3)) == [0, 0, 0, 0]
        assert served(hybrid[1], engine.generate(prompts, 3)) == [64, 128, 64]


def test_a_shared_system_prompt_hits_from_the_third_request_on(hybrid):
    system, *questions = random_prompts(200, 150, 150, 150)
    with Harness(hybrid[0]) as engine:
        assert served(hybrid[1], [engine.generate([system + own], 2)[0] for own in questions]) == [0, 0, 192]


@pytest.mark.parametrize("page_size", [1, 128])
def test_page_sizes_and_prompt_logprobs(hybrid, page_size):
    (prompt,) = random_prompts(170)
    with Harness(hybrid[0], page_size=page_size) as engine:
        replies = [engine.generate([prompt], 3, logprob_params=LogprobParams(prompt_start=at))[0] for at in (0, 150)]
    assert served(hybrid[1], replies) == [0, 128]


def test_a_page_that_holds_no_row_of_state_is_refused(tmp_path):
    save_tiny_model(tmp_path, FAMILY, linear_value_head_dim=256)
    with pytest.raises(StartError, match="--page-size 1 is too small"), Harness(tmp_path, page_size=1):
        pass


def pressure(engine):
    """Retractions, a batch that shrinks, an abort in flight, and then hits on what all those left."""
    prompts = random_prompts(100, 3, 130, 70)
    replies = engine.run([engine.request(prompt, 130 + 10 * index) for index, prompt in enumerate(prompts)])
    assert any(reply.finish.retractions for reply in replies)
    aborted = engine.request(prompts[2] * 2, 50)
    engine.send_when(lambda step: step.outputs, Abort((aborted.key,)))
    engine.run([aborted])
    (hit,) = engine.generate([aborted.prompt], 8)
    assert hit.prefill.cached_tokens == 192
    return [*replies, hit]


@pytest.mark.parametrize("overlap", [True, False])
def test_retraction_aborts_and_pages_that_change_kind(hybrid, overlap):
    with Harness(
        hybrid[0], max_total_tokens=560, chunked_prefill_size=50, disable_overlap_schedule=not overlap
    ) as engine:
        served(hybrid[1], pressure(engine))
        assert engine.load.used_tokens == 0


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN"])
def test_every_drafter_with_retraction_and_prefix_hits(tmp_path, algorithm):
    options = {
        "export": algorithm != "NEXTN",
        "head_options": {"layer_ids": [0, 2, 1]} if algorithm == "EAGLE3" else None,
    }
    pair = make_pair(tmp_path, algorithm, FAMILY, **options, **SHAPE)
    with pair.drafting(max_total_tokens=560, chunked_prefill_size=50) as engine:
        replies = pressure(engine)
    assert accepted(replies)
    served(pair.model, replies)


def test_drafts_are_accepted_after_a_batch_that_was_too_large_to_draft_for(tmp_path, monkeypatch):
    """Keys that the draft left unwritten would be an old state's bytes, and so NaN."""
    monkeypatch.setattr("aserve.engine.speculation.config._MAX_REQUESTS", 2)
    pair = make_pair(tmp_path, "NEXTN", FAMILY, export=False)
    with pair.drafting() as engine:
        replies = engine.run(list(map(engine.request, random_prompts(30, 20, 10), (100, 20, 20))))
    assert accepted(replies) > 10
    served(pair.model, replies)


def test_the_checkpoints_mtp_head_at_two_ranks_and_compiled(tmp_path):
    pair = make_pair(tmp_path, "NEXTN", FAMILY, export=False)
    settings = {"device": "cpu", "disable_speculative_backoff": True, **pair.settings}
    for launch in (Cluster(pair.folder, 2, **settings), Harness(pair.folder, enable_torch_compile=True, **settings)):
        with launch as engine:
            replies = [engine.generate(random_prompts(100), 30)[0] for _ in range(2)]
        assert accepted(replies)
        assert served(pair.model, replies) == [0, 64]
