"""Sliding-window layers give their pages back."""

import pytest

from aserve.messages import LogprobParams
from tests.engine.speculation.pairs import accepted, make_pair
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.tiny import save_tiny_model

FIVE_IN_SIX = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
NONE_IN_SIX = {"num_hidden_layers": 6, "layer_types": ["full_attention"] * 6}
LONG = {"max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_tiny_model(folder, "gemma2", **FIVE_IN_SIX, **LONG)


def test_the_same_memory_holds_and_serves_many_more_tokens(gemma, tmp_path, monkeypatch):
    monkeypatch.setattr("aserve.engine.startup.start.free_bytes", lambda device, ranks: 8 << 20)
    save_tiny_model(tmp_path, "gemma2", **NONE_IN_SIX, **LONG)
    settings = {"device": "cpu", "mem_fraction_static": 0.5, "max_total_tokens": None, "chunked_prefill_size": 128}
    with Harness(tmp_path, **settings) as full, Harness(gemma[0], **settings) as sliding:
        tokens = sliding.info.max_total_tokens
        assert tokens >= 4 * full.info.max_total_tokens
        replies = sliding.generate(random_prompts(*[tokens // 4 - 150] * 4), 30)
    assert not any(reply.finish.retractions for reply in replies)
    assert_matches_oracle(gemma[1], replies[-1])


def test_max_total_tokens_caps_what_full_attention_holds_and_one_request_may_take_it_all(gemma):
    with Harness(gemma[0], max_total_tokens=400, chunked_prefill_size=32) as engine:
        assert engine.info.max_total_tokens == 400
        for reply in engine.run([engine.request(prompt, 400 - len(prompt)) for prompt in random_prompts(390, 330)]):
            assert_matches_oracle(gemma[1], reply)
        assert engine.load.used_tokens == 0


def pressure(engine):
    """Requests that outgrow the pool together, and then hits on both sides of the window's edge."""
    shared, *endings = random_prompts(70, 3, 9, 14, 20)
    replies = engine.generate([shared + ending for ending in endings], 130)
    assert any(reply.finish.retractions for reply in replies)
    (first,) = engine.generate([shared * 2], 3, logprob_params=LogprobParams(prompt_start=0))
    hits = engine.generate([(shared * 2)[:length] + endings[0] for length in (140, 96, 33, 17)], 3)
    assert [reply.prefill.cached_tokens for reply in hits] == [128, 96, 32, 16]
    return [*replies, first, *hits]


@pytest.mark.parametrize("overlap", [True, False])
def test_retraction_and_prefix_hits(gemma, overlap):
    settings = {"max_total_tokens": 400, "chunked_prefill_size": 21, "disable_overlap_schedule": not overlap}
    with Harness(gemma[0], **settings) as engine:
        for reply in pressure(engine):
            assert_matches_oracle(gemma[1], reply)


@pytest.mark.parametrize(
    ("algorithm", "family", "shape"),
    [("STANDALONE", "gemma2", FIVE_IN_SIX), ("NGRAM", "mistral", {}), ("EAGLE", "qwen2", {})],
)
def test_drafts_with_retraction_and_prefix_hits(tmp_path, algorithm, family, shape):
    pair = make_pair(tmp_path, algorithm, family, **shape)
    with pair.drafting(max_total_tokens=200 if family == "mistral" else 400, chunked_prefill_size=21) as engine:
        replies = pressure(engine) if family != "mistral" else engine.generate(random_prompts(70, 9, 30, 50), 120)
    assert accepted(replies)
    for reply in replies:
        assert_matches_oracle(pair.model, reply)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_draft_whose_pages_are_of_another_size(tmp_path, compiled):
    """Layers of two sizes then share the pool's buffers, and the smaller ones' pages lie apart."""
    model = save_tiny_model(tmp_path / "target", "qwen2")
    save_tiny_model(tmp_path / "draft", "qwen3", num_hidden_layers=1)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path / "draft")}
    settings = {"enable_torch_compile": compiled, "torch_compile_max_bs": 2, "disable_speculative_backoff": True}
    with Harness(tmp_path / "target", **drafting, **settings) as engine:
        for reply in engine.generate(random_prompts(5, 70), 30):
            assert_matches_oracle(model, reply)
