"""Drafting and verifying inside CUDA graphs."""

import pytest
import triton

from aserve.messages import LogprobParams
from tests.engine.speculation.pairs import RECIPES, accepted, assert_same, make_pair
from tests.harness import random_prompts

pytestmark = pytest.mark.gpu

SETTINGS = {"max_running_requests": 6, "chunked_prefill_size": 100, "attention_backend": "triton"}


def traffic(engine):
    """More requests than rows, with chunks and prefix hits; then seeded sampling, and steps that sample late."""
    shared, *endings = random_prompts(150, *range(1, 9))
    prompts = [shared + ending for ending in endings[:4]] + endings[4:]
    replies = engine.run([engine.request(prompt, 12 + 5 * index) for index, prompt in enumerate(prompts)])
    replies += engine.generate(prompts[3:6], 24, temperature=0.7, top_k=20, seed=3)
    return replies + engine.generate(prompts[3:5], 24, presence_penalty=0.5, logprob_params=LogprobParams(2, (), 0))


@pytest.mark.parametrize("name", ["NGRAM", "STANDALONE", "EAGLE3", "NEXTN"])
def test_graphs_equal_eager_steps_and_plain_decoding(pairs, name, monkeypatch):
    pair, compiled = pairs(name), []
    with pair.plain(disable_cuda_graph=True, **SETTINGS) as engine:
        expected = traffic(engine)
    with pair.drafting(**SETTINGS) as engine, monkeypatch.context() as patch:
        assert engine.info.plan["decode_graph_size"] == 24
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
        captured = traffic(engine)
    assert not compiled
    with pair.drafting(disable_cuda_graph=True, **SETTINGS) as engine:
        eager = traffic(engine)
    assert_same(eager, expected)
    assert_same(captured, expected)
    assert accepted(captured) > 50
    assert [reply.steps for reply in captured] == [reply.steps for reply in eager]  # So the drafts were the same too.


def test_nothing_compiles_in_bfloat16_with_an_8_bit_cache_and_steps_beyond_the_graphs(tmp_path, monkeypatch):
    pair, compiled = make_pair(tmp_path, **RECIPES["EAGLE3"], hidden_size=256, head_dim=128), []
    settings = {**SETTINGS, "dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "cuda_graph_max_bs": 4}
    with pair.drafting(**settings) as engine:
        assert {layers["backend"] for layers in engine.info.plan["attention"]} == {"triton"}
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
        replies = traffic(engine)
    assert not compiled
    assert {reply.finish.reason for reply in replies} == {"length"}
    assert accepted(replies) > 50
