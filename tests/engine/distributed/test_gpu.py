"""What one GPU can show of tensor parallelism."""

import json

import pytest
import torch

from aserve.engine.distributed.collectives import Collectives
from aserve.messages import LogprobParams
from aserve.settings.engine import EngineSettings
from bench.rank_share import R1
from tests.engine.distributed.cluster import Cluster
from tests.engine.speculation.pairs import accepted, assert_same, make_pair
from tests.harness import Harness, random_prompts
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.gpu

SMALL = {"dtype": "bfloat16", "max_running_requests": 4, "chunked_prefill_size": 64, "random_seed": 0}
HEADS = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.04}


def errors_against(reference, replies):
    """Of each generated token's logprob, when the reference reads the same tokens as a prompt."""
    errors = []
    for reply in replies:
        prompt = reply.request.prompt
        (scored,) = reference.generate(
            [prompt + reply.tokens], 1, logprob_params=LogprobParams(prompt_start=len(prompt) - 1)
        )
        errors += [
            ours.logprob - theirs.logprob for ours, theirs in zip(reply.logprobs, scored.prefill.logprobs, strict=True)
        ]
    return torch.tensor(errors).abs()


def telling_weights(source, generator):
    """The usual dummy weights are so small that every token is equally likely, whatever the kernels do."""
    tensor = torch.empty(source.shard_shape, dtype=source.dtype, device=generator.device)
    mean, deviation = (1.0, 0.1) if "norm" in source.name else (0.0, tensor.shape[-1] ** -0.5)
    return tensor.normal_(mean, deviation, generator=generator)


@pytest.mark.parametrize("ranks", [16, 1])
def test_r1s_features_together_at_its_true_widths(tmp_path, monkeypatch, ranks):
    """All of a dense and a sparse layer, or the first of 16 ranks' share of them."""
    monkeypatch.setattr("aserve.checkpoint.loading._random_tensor", telling_weights)
    monkeypatch.setattr(EngineSettings, "has_followers", False)
    (tmp_path / "config.json").write_text(json.dumps(R1 | {"num_hidden_layers": 2, "first_k_dense_replace": 1}))
    common = {**SMALL, "load_format": "dummy", "quantization": "w8a8_int8", "context_length": 512, "tp_size": ranks}
    fast = {"enable_flashinfer_mla": True, "enable_torch_compile": True, "torch_compile_max_bs": 4}
    drafting = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "disable_speculative_backoff": True}
    with Harness(tmp_path, **common, **fast, **drafting, speculative_draft_model_path=str(tmp_path)) as engine:
        replies, plan = engine.generate(random_prompts(5, 40, 150), 16), engine.info.plan
    assert [layers["backend"] for layers in plan["attention"]] == ["triton+flashinfer"], plan["attention"]
    assert plan["compile_size"] == 16
    assert bool(plan["decode_graph_size"]) == torch.cuda.is_available()
    with Harness(tmp_path, **common, disable_cuda_graph=True, attention_backend="torch") as reference:
        errors = errors_against(reference, replies)
    assert errors.median() < 0.1  # Logits deviate by about 1, and a token from a wrong model would be 3 off.
    assert errors.mean() < 0.2


def test_nccl_collectives_are_captured_and_replayed_in_a_group_of_one(tmp_path, monkeypatch):
    def traffic(engine):
        return engine.generate(random_prompts(3, 30, 90), 24) + engine.generate([[5]], 8, presence_penalty=0.1)

    pair = make_pair(tmp_path, "STANDALONE", **HEADS)
    with pair.drafting(**SMALL) as engine:
        expected = traffic(engine)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(EngineSettings, "has_followers", True)
    gather, captured = Collectives.all_gather, []

    def watched_gather(self, out, x):
        captured.append(x.is_cuda and torch.cuda.is_current_stream_capturing())
        gather(self, out, x)  # Alone, it is the one collective whose absence would show.

    monkeypatch.setattr(Collectives, "all_gather", watched_gather)
    with pair.drafting(**SMALL) as engine:
        replies = traffic(engine)
    assert any(captured) == torch.cuda.is_available()
    assert accepted(replies)
    assert_same(replies, expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_two_ranks_that_share_the_card_over_gloo(tmp_path, monkeypatch, family):
    save_tiny_model(tmp_path, family, **HEADS, vocab_size=517)
    monkeypatch.setattr("aserve.engine.distributed.collectives.uses_nccl", lambda device: False)
    with Cluster(tmp_path, 2, disable_cuda_graph=True, **SMALL) as cluster:
        replies = cluster.generate(random_prompts(3, 30, 90), 16)
    with Harness(tmp_path, disable_cuda_graph=True, **SMALL) as reference:
        errors = errors_against(reference, replies)
    assert errors.median() < 0.02
    assert errors.mean() < 0.05
