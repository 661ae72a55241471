"""What is particular to DeepSeek-V3.2 and GLM-5. The tests of every family run them beyond their top-k as well."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from aserve.cli import main
from aserve.errors import StartError
from aserve.messages import LogprobParams
from bench.shapes import SHAPES
from tests.engine.distributed.cluster import Cluster
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import assert_serves, assert_serves_mixed_traffic, edit_config
from tests.tiny import oracle_logprobs, save_tiny_model

SHARED = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}


def test_beyond_the_top_k_it_is_not_dense_attention(tmp_path):
    save_tiny_model(tmp_path, "deepseek_v32")
    (prompt,) = random_prompts(60)
    dense = oracle_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path, index_topk=512), prompt)
    with Harness(tmp_path) as engine:
        (reply,) = engine.generate([prompt], 1, logprob_params=LogprobParams(prompt_start=0))
    gaps = [abs(score.logprob - dense[position, score.token]) for position, score in enumerate(reply.prefill.logprobs)]
    assert max(gaps[:24]) < 1e-3 < 0.05 < max(gaps[24:])


def test_layers_that_share_an_indexer(tmp_path):
    model = save_tiny_model(tmp_path, "glm_moe_dsa", **SHARED)
    with Harness(tmp_path, chunked_prefill_size=40) as engine:
        assert_serves_mixed_traffic(engine, model)
    with Cluster(tmp_path, 2, device="cpu") as cluster:
        assert_matches_oracle(model, *cluster.generate(random_prompts(45), 4))
    with pytest.raises(StartError, match="share an indexer"), Harness(tmp_path, enable_torch_compile=True):
        pass


def test_an_8_bit_cache_holds_the_indexers_keys_too(tmp_path):
    save_tiny_model(tmp_path, "glm_moe_dsa")
    scores = {}
    for dtype in ("auto", "fp8"):
        with Harness(tmp_path, kv_cache_dtype=dtype, device="cpu") as engine:
            (reply,) = engine.generate(random_prompts(60), 1, logprob_params=LogprobParams(prompt_start=0))
        scores[dtype] = torch.tensor([score.logprob for score in reply.prefill.logprobs])
    assert 0 < (scores["fp8"] - scores["auto"]).abs().median() < 0.1


@pytest.mark.parametrize("layer_type", ["deepseek_sparse_attention", "indexed_attention"])
def test_a_config_from_any_release_of_transformers(tmp_path, layer_type):
    model = save_tiny_model(tmp_path, "glm_moe_dsa")
    edit_config(tmp_path, layer_types=[layer_type] * 2)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(("name", "indexer"), [("deepseek-v3.2", "64 heads"), ("glm-5", "32 heads")])
def test_check_plans_the_published_shapes_on_eight_gpus(tmp_path, capsys, monkeypatch, name, indexer):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    flags = "--tp 8 --card-memory 141 --speculative-algorithm NEXTN --attention-backend torch"
    assert main(["check", "--model", str(tmp_path), *flags.split()]) == 0
    plan = capsys.readouterr().out
    assert f"an indexer of {indexer} of 128, top 2048: triton, not torch" in plan
    assert "CUDA graphs: decodes of up to" in plan
