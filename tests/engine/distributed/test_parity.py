"""Several ranks give what one gives."""

import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.engine.distributed import steps
from aserve.messages import Abort, LogprobParams
from tests.engine.distributed.cluster import Cluster, rounding_by_rank
from tests.engine.speculation.pairs import ALGORITHMS, RECIPES, accepted, assert_same, make_pair
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.quantized import LAYOUTS, quantize_checkpoint, simulate
from tests.tiny import FAMILIES, GEMMA4_EDGE, oracle_logprobs, save_tiny_model

CPU = {"device": "cpu", "random_seed": 5}
VOCABULARY = 509  # A prime.


def traffic(engine):
    prompts = random_prompts(1, 45, vocabulary=VOCABULARY)
    prompts[1][-2:] = [0, VOCABULARY - 1]
    return engine.generate(prompts, 4, logprob_params=LogprobParams(3, (0, VOCABULARY - 1), prompt_start=0))


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family, ranks):
    biases = {"attention_bias": True, "mlp_bias": True} if family in ("llama", "minicpm3") else {}
    model = save_tiny_model(tmp_path, family, vocab_size=VOCABULARY, **biases)
    with Harness(tmp_path, **CPU) as engine:
        expected, whole = traffic(engine), engine.info.plan
    with Cluster(tmp_path, ranks, **CPU) as cluster:
        replies = traffic(cluster)
    assert whole["attention"][0]["layers"].startswith("4 heads")
    assert cluster.info.plan["attention"][0]["layers"].startswith(f"{4 // ranks} heads")
    assert [follower.cause for follower in cluster.followers] == [None] * (ranks - 1)
    assert_same(replies, expected, tolerance=1e-4)
    assert_matches_oracle(model, replies[1])


def test_per_layer_embeddings_and_shared_kv(tmp_path):
    model = save_tiny_model(tmp_path, "gemma4_text", **GEMMA4_EDGE)
    with Cluster(tmp_path, 2, **CPU) as cluster:
        assert_matches_oracle(model, *cluster.generate(random_prompts(45), 4))


def test_experts_that_are_stored_as_stacks(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3_moe")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    with Cluster(tmp_path, 2, **CPU) as cluster:
        assert_matches_oracle(model, *cluster.generate(random_prompts(20), 4))


# No input of a product that ranks split is as wide as one of a product that they don't.
WIDE = {"hidden_size": 192, "intermediate_size": 512, "initializer_range": 0.05}
SHAPES = {
    "phi3": {**WIDE, "head_dim": 64, "rope_parameters": None},
    "deepseek_v3": {**WIDE, "v_head_dim": 64, "moe_intermediate_size": 256},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", SHAPES)
def test_8_bit_checkpoints(tmp_path, family, layout):
    model = save_tiny_model(tmp_path, family, **SHAPES[family])
    model = simulate(model, quantize_checkpoint(tmp_path, LAYOUTS[layout]), LAYOUTS[layout])
    with Cluster(tmp_path, 2, **CPU) as cluster:
        replies = cluster.generate(random_prompts(*range(1, 17)), 1)
    with rounding_by_rank(2, (256, 512)):
        exact = [oracle_logprobs(model, reply.request.prompt)[-1, reply.tokens[0]] for reply in replies]
    errors = (torch.tensor([reply.logprobs[0].logprob for reply in replies]) - torch.stack(exact)).abs()
    # Where a value lies between two codes, the order of a sum decides its rounding.
    assert errors.median() < 1e-4
    assert errors.max() < 0.1


@pytest.mark.parametrize(("quantization", "tolerance"), [("w8a8_int8", 0.1), ("fp8", 0.4)])
def test_weights_that_are_converted_as_they_load(tmp_path, quantization, tolerance):
    model = save_tiny_model(tmp_path, "phi3", initializer_range=0.05)
    with Cluster(tmp_path, 4, quantization=quantization, **CPU) as cluster:
        assert cluster.info.plan["quantization"] == quantization
        assert_matches_oracle(model, *cluster.generate(random_prompts(30), 4), tolerance)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_drafter(tmp_path, name):
    def both_kinds(engine):
        late = engine.generate(random_prompts(9), 20, repetition_penalty=1.01)
        return late + engine.generate(random_prompts(3, 30), 20)

    pair, settings = make_pair(tmp_path, **RECIPES[name]), {"chunked_prefill_size": 13, **CPU}
    with pair.drafting(**settings) as engine:
        expected = both_kinds(engine)
    with Cluster(pair.folder, 2, disable_speculative_backoff=True, **pair.settings, **settings) as cluster:
        replies = both_kinds(cluster)
    assert_same(replies, expected, tolerance=2e-3)
    assert len(cluster.info.plan["attention"]) == len(engine.info.plan["attention"])  # The draft's heads are split too.
    assert accepted(replies) == accepted(expected) > 0


class OddTokens:
    """A grammar that only rank 0 knows."""

    def fill_mask(self, mask):
        mask[:] = ~0x55555555

    def advance(self, token):
        assert token % 2


@pytest.mark.parametrize("overlap", [True, False])
def test_sampling_grammars_retraction_prefixes_and_aborts(tmp_path, overlap):
    def mixed(engine):
        shared, *prompts = random_prompts(32, 3, 9, 20, 5, 7)
        options = [
            {"temperature": 0.9, "top_k": 20},
            {"temperature": 1.1, "top_p": 0.8, "min_p": 0.01, "seed": 2**63 + 5},
            {"frequency_penalty": 1.5, "logit_bias": ((7, 3.0),)},
            {"grammar": OddTokens(), "temperature": 1.0},
        ]
        replies = engine.run([engine.request(shared + p, 90, **o) for p, o in zip(prompts, options, strict=False)])
        (aborted,) = engine.submit([engine.request(shared, 200)])
        engine.next_event()
        engine.thread.send(Abort((aborted.request.key,)))
        return replies + engine.generate([shared + prompts[-1]], 5)

    save_tiny_model(tmp_path)
    settings = {"max_total_tokens": 400, "chunked_prefill_size": 25, "disable_overlap_schedule": not overlap, **CPU}
    with Harness(tmp_path, **settings) as engine:
        expected = mixed(engine)
    with Cluster(tmp_path, 2, **settings) as cluster:
        replies = mixed(cluster)
    assert_same(replies, expected)
    assert any(reply.finish.retractions for reply in replies)
    assert replies[-1].prefill.cached_tokens


def test_a_rank_that_lags_at_every_step_follows_the_first_ones_aborts_grammars_and_draws(tmp_path, monkeypatch):
    def mixed(engine):
        options = [{"temperature": 1.0}, {"grammar": OddTokens(), "temperature": 1.0}, {}]
        requests = [engine.request(p, 12, **o) for p, o in zip(random_prompts(5, 9, 7), options, strict=True)]
        engine.send_when(lambda step: step.outputs, Abort((requests[-1].key,)))
        return engine.run(requests)

    save_tiny_model(tmp_path)
    with Harness(tmp_path, **CPU) as engine:
        expected = mixed(engine)
    receive = steps.receive
    monkeypatch.setattr(steps, "receive", lambda control: (receive(control), time.sleep(0.05))[0])
    with Cluster(tmp_path, 2, **CPU) as cluster:
        replies = mixed(cluster)
    assert_same(replies, expected)
    assert [reply.finish.reason for reply in replies] == ["length", "length", "abort"]
    assert cluster.followers[0].cause is None


def test_a_step_that_needs_two_broadcasts(tmp_path):
    model = save_tiny_model(tmp_path)
    with Cluster(tmp_path, 2, chunked_prefill_size=4096, **CPU) as cluster:
        for reply in cluster.generate(random_prompts(*[400] * 6), 2):
            assert_matches_oracle(model, reply)
