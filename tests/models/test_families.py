"""Options of each family beyond those in FAMILIES, against transformers."""

import logging
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from aserve.errors import StartError
from aserve.kernels.gemm.linear import reference_fused_linear
from aserve.kernels.moe.routing import route
from aserve.layers.mla_prefill import MHAPrefill
from aserve.messages import LogprobParams
from aserve.models.registry import open_checkpoint
from tests.engine.distributed.cluster import Cluster
from tests.engine.speculation.pairs import accepted, make_pair
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import assert_serves, edit_config
from tests.models.shapes import TRUE_SHAPES, save_true_shape
from tests.tiny import DEVICE, FAMILIES, GEMMA4_EDGE, longrope, save_tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}
VARIANTS = {
    "query rank, biases": ("deepseek_v2", {"q_lora_rank": 24, "attention_bias": True}),
    "no query rank, biases": ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
    "groups": ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
    "one group, raw weights": ("deepseek_v3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "halves, plain rope": ("deepseek_v3", {"rope_interleave": False, "rope_parameters": PLAIN_ROPE}),
    "yarn without mscale": ("deepseek_v2", {"rope_parameters": YARN, "first_k_dense_replace": 0}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "linear rope, biases": (
        "llama",
        {"rope_parameters": {**PLAIN_ROPE, "rope_type": "linear", "factor": 3.0}, "attention_bias": True},
    ),
    "partial rotary": ("phi3", {"rope_parameters": longrope(pairs=9, partial_rotary_factor=0.75)}),
    "shared KV, per-layer embeddings": ("gemma4_text", GEMMA4_EDGE),
    "per-layer embeddings beside experts": (
        "gemma4_text",
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512},
    ),
    "shared expert of two sizes, biases": (
        "qwen3_5_moe_text",
        {"shared_expert_intermediate_size": 96, "attention_bias": True},
    ),
    "dense layers, short convolution": ("qwen3_next", {"mlp_only_layers": [0], "linear_conv_kernel_dim": 2}),
    "latent experts, biases": (
        "nemotron_h",
        {"moe_latent_size": 24, "mlp_bias": True, "use_bias": True, "use_conv_bias": False, "conv_kernel": 2},
    ),
    "shared expert apart, expert groups": (
        "nemotron_h",
        {"moe_shared_expert_intermediate_size": 56, "n_group": 3, "topk_group": 2, "norm_topk_prob": False},
    ),
    "biased shared expert": ("nemotron_h", {"mlp_bias": True}),
    "Mamba biases, limited time steps": (
        "granitemoehybrid",
        {"mamba_proj_bias": True, "time_step_limit": (0.2, 0.5)},
    ),
    "dense Granite 4 with RoPE": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "attention_bias": True},
    ),
    "no head norms": ("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "n_group": 3, "topk_group": 2}),
    "windows without positions": ("smollm3", {"use_sliding_window": True, "sliding_window": 24}),
    "scaled queries in a window": ("ministral3", {"sliding_window": 24}),
    "no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "dense layers, window": (
        "qwen3_moe",
        {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "norm_topk_prob": False,
            "use_sliding_window": True,
            "sliding_window": 24,
        },
    ),
}


@pytest.mark.parametrize(("family", "overrides"), VARIANTS.values(), ids=VARIANTS)
def test_variant(tmp_path, family, overrides):
    assert_serves(tmp_path, save_tiny_model(tmp_path, family, **overrides))


@pytest.mark.parametrize("name", ["latent experts, biases", "Mamba biases, limited time steps"])
def test_variant_on_two_ranks(tmp_path, name):
    family, overrides = VARIANTS[name]
    model = save_tiny_model(tmp_path, family, **overrides)
    with Cluster(tmp_path, 2, device="cpu") as cluster:
        assert_matches_oracle(model, *cluster.generate(random_prompts(45), 4))


@pytest.mark.parametrize(
    ("family", "remove", "changes"),
    [
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "M-*E", "rope_theta": 10000}),
        (
            "nemotron_h",
            [],
            {"layers_block_type": ["mamba", "mlp", "attention", "moe"], "time_step_limit": [0, math.inf]},
        ),
        ("granitemoehybrid", ["time_step_limit"], {"layer_types": ["mamba", "attention"]}),
        ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rope_theta": 10000, "rotary_dim": 16}),
        ("glm4_moe", ["rope_parameters", "partial_rotary_factor"], {"rope_theta": 10000}),
    ],
)
def test_published_spellings(tmp_path, family, remove, changes):
    model = save_tiny_model(tmp_path, family)
    edit_config(tmp_path, remove, **changes)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    "family",
    [
        *("nemotron_h", "granite", "granitemoehybrid", "glm4_moe", "glm4_moe_lite", "minimax_m2", "ministral3"),
        *("smollm3", "deepseek_v32", "glm_moe_dsa", "qwen3_next", "gemma3_text", "gemma4_text", "gpt_oss"),
    ],
)
def test_drafts_after_chunks_and_after_a_prefix_hit(tmp_path, family):
    pair, (prompt,) = make_pair(tmp_path, "STANDALONE", family, noise=0.005), random_prompts(110)
    with pair.drafting(chunked_prefill_size=40) as engine:
        replies = engine.generate([prompt, prompt[:9]], 24) + engine.generate([prompt], 24)
    assert replies[-1].prefill.cached_tokens >= 64
    assert accepted(replies) > 0
    for reply in replies:
        assert_matches_oracle(pair.model, reply)


def test_experts_without_a_gate_may_be_stored_as_stacks(tmp_path):
    model = save_tiny_model(tmp_path, "nemotron_h")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.3.mixer.experts.up_proj" in load_file(tmp_path / "model.safetensors")
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act is 'silu'"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "activation 'gelu'"),
        ("nemotron_h", {"n_groups": 3}, "cannot share its 3 groups"),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp"]}, "needs one with a KV cache"),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
        ("granitemoehybrid", {"num_experts_per_tok": 0}, "num_experts_per_tok 0"),
        ("granite", {"logits_scaling": 0}, "logits_scaling 0"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}, "indexer_types"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk 0"),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 2}, "other than sparse attention"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("smollm3", {"no_rope_layers": [1]}, "1 no_rope_layers"),
    ],
)
def test_refusals(tmp_path, family, changes, cause):
    save_tiny_model(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartError, match=cause), Harness(tmp_path):
        pass


def test_an_override_of_the_depth_is_refused_where_it_would_do_nothing(tmp_path):
    save_tiny_model(tmp_path, "nemotron_h")
    with pytest.raises(StartError, match="list of layer types decides"):
        open_checkpoint(str(tmp_path), overrides={"num_hidden_layers": 3})


def test_a_mistral_whose_config_windows_only_some_layers(tmp_path):
    save_tiny_model(tmp_path, "mistral", head_dim=16)
    edit_config(tmp_path, layer_types=["full_attention", "sliding_attention"])
    assert_serves(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"))


def test_deepseek_v2_normalises_weights_when_its_config_says_so(tmp_path):
    model = save_tiny_model(tmp_path, "deepseek_v2", norm_topk_prob=True)

    def normalise(module, inputs, outputs):  # transformers ignores the setting.
        logits, weights, chosen = outputs
        return logits, weights / weights.sum(-1, keepdim=True), chosen

    model.model.layers[1].mlp.gate.register_forward_hook(normalise)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("family", sorted({*FAMILIES, *TRUE_SHAPES}))
def test_true_head_shapes(tmp_path, family):
    assert_serves(tmp_path, save_true_shape(tmp_path, family), max_total_tokens=256)


@pytest.mark.parametrize(("context_length", "kind"), [(32, "short"), (33, "long")])
def test_longrope_uses_one_set_of_factors_and_says_so_once(tmp_path, caplog, context_length, kind):
    model = save_tiny_model(tmp_path, "phi3")
    rope = model.config.rope_parameters
    edit_config(tmp_path, rope_parameters={**rope, "long_factor" if kind == "short" else "short_factor": [7.0] * 12})
    with caplog.at_level(logging.INFO, "aserve.layers.rope"):
        assert_serves(tmp_path, model, lengths=(29, 3), context_length=context_length)
    assert caplog.text.count("LongRoPE") == caplog.text.count(f"its {kind} factors") == 1


def test_longrope_keeps_its_factors_across_the_original_limit_in_one_batch_and_one_prefix(tmp_path):
    model = save_tiny_model(tmp_path, "phi3")  # Its original limit is 32.
    edit_config(tmp_path, rope_parameters={**model.config.rope_parameters, "short_factor": [7.0] * 12})
    (prompt,) = random_prompts(60)
    with Harness(tmp_path) as engine:
        replies = engine.generate([prompt[:18], prompt[:28], prompt], 8)  # Short, crossing, and long.
        replies += engine.generate([prompt[:20]], 8)
    assert [reply.prefill.cached_tokens for reply in replies] == [0, 16, 16, 16]
    for reply in replies:
        assert_matches_oracle(model, reply)


@pytest.mark.parametrize("way", ["prefill", "chunks", "cache hits", "decode", "verification"])
def test_lengths_at_the_edges_of_a_window(tmp_path, way):
    model, lengths = save_tiny_model(tmp_path, "mistral"), (23, 24, 25, 72)  # The window is 24.
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path)}
    settings = {"chunks": {"chunked_prefill_size": 7}, "verification": {**draft, "disable_speculative_backoff": True}}
    prompts = random_prompts(*lengths)
    with Harness(tmp_path, page_size=1 if way == "cache hits" else 16, **settings.get(way, {})) as engine:
        if way in ("decode", "verification"):
            replies = engine.generate(random_prompts(20, 21), 55)
        else:
            replies = engine.generate(prompts, 1, logprob_params=LogprobParams(prompt_start=0))
        if way == "cache hits":
            replies = engine.generate(prompts, 1)
            assert [reply.prefill.cached_tokens + 1 for reply in replies] == list(lengths)
    for reply in replies:
        assert_matches_oracle(model, reply)
        assert (reply.steps < len(reply.tokens) / 3) == (way == "verification")


@pytest.fixture
def expanded(monkeypatch):
    """Records, for each expanded step, how many decodes it held and where its chunks started."""
    steps, prepare = [], MHAPrefill.prepare

    def record(self):
        layout = self._batch.layout
        steps.append((layout.num_decodes, layout.starts[layout.num_decodes :]))
        prepare(self)

    monkeypatch.setattr(MHAPrefill, "prepare", record)
    return steps


@pytest.mark.parametrize("family", ["minicpm3", "deepseek_v2"])
def test_long_chunks_are_expanded_and_short_suffixes_absorbed(tmp_path, expanded, family):
    model = save_tiny_model(tmp_path, family)
    prompts = random_prompts(5, 37, 300)
    with Harness(tmp_path, chunked_prefill_size=128, disable_cuda_graph=True) as engine:
        replies = engine.generate(prompts, 6, logprob_params=LogprobParams(prompt_start=0))
        assert any(len(starts) > 1 for _, starts in expanded)
        assert any(decodes and starts[0] for decodes, starts in expanded)
        expanded.clear()
        replies += engine.generate([prompts[2] + prompts[0]], 3)
    assert replies[-1].prefill.cached_tokens == 288
    assert not expanded
    for reply in replies:
        assert_matches_oracle(model, reply)


def test_contexts_beyond_the_workspace_are_absorbed(tmp_path, expanded, monkeypatch):
    monkeypatch.setattr("aserve.layers.mla_prefill._MAX_KEYS", 128)
    model = save_tiny_model(tmp_path, "deepseek_v3")
    assert_serves(tmp_path, model, lengths=(256,), chunked_prefill_size=64)
    assert max(starts[0] for _, starts in expanded) == 64


@pytest.mark.skipif(DEVICE == "cuda", reason="every other test runs these kernels on a GPU")
def test_layers_drive_the_gpu_kernels_correctly(tmp_path, expanded, monkeypatch):
    model = save_tiny_model(
        tmp_path,
        "deepseek_v3",
        num_hidden_layers=1,
        first_k_dense_replace=0,
        n_routed_experts=8,
        hidden_size=32,
        moe_intermediate_size=16,
    )
    with (
        Harness(tmp_path, chunked_prefill_size=36, attention_backend="triton") as engine,
        monkeypatch.context() as patch,
    ):
        patch.setattr(torch.Tensor, "is_cuda", property(lambda self: self.shape[-1:] != (512,)))  # Not the logits.
        patch.setattr("aserve.layers.quant.unquantized.fused_linear", reference_linear)
        patch.setattr("aserve.layers.embedding.fused_linear", reference_linear)
        replies = engine.generate(random_prompts(3, 67), 2)
    assert [bool(decodes) for decodes, _ in expanded] == [False, True]
    for reply in replies:
        assert_matches_oracle(model, reply)


@pytest.mark.skipif(DEVICE == "cuda", reason="every other test runs these kernels on a GPU")
def test_nemotrons_layers_drive_the_gpu_kernels_correctly(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "mamba_num_heads": 2, "n_groups": 2, "n_routed_experts": 4}
    model = save_tiny_model(tmp_path, "nemotron_h", **sizes)
    with Harness(tmp_path) as engine, monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", property(lambda self: self.shape[-1:] != (512,)))  # Not the logits.
        patch.setattr("aserve.layers.quant.unquantized.fused_linear", reference_linear)
        patch.setattr("aserve.layers.embedding.fused_linear", reference_linear)
        (reply,) = engine.generate(random_prompts(9), 3)
    assert_matches_oracle(model, reply)


def reference_linear(x, weight, bias=None, *, norm_weight, eps, activation=None, residual=None, scale, dtype=None):
    """The projections have tests of their own, and are slow in the interpreter."""
    return reference_fused_linear(x, weight, bias, norm_weight, eps, activation, residual, scale)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"])
def test_dummy_weights_spread_tokens_over_the_experts(tmp_path, monkeypatch, family):
    save_tiny_model(tmp_path, family)
    choices = []

    def record(*arguments):
        choices.append(route(*arguments))
        return choices[-1]

    with Harness(tmp_path, load_format="dummy", dtype="bfloat16", random_seed=0, disable_cuda_graph=True) as engine:
        monkeypatch.setattr("aserve.layers.moe.layer.route", record)
        # With prompt logprobs, the last layer too routes every token.
        engine.generate(random_prompts(240), 1, logprob_params=LogprobParams(prompt_start=0))
    for _, topk_ids, _ in choices:
        loads = topk_ids.flatten().bincount()[: 12 if "deepseek" in family else 6]
        assert loads.min() > loads.max() / 4
    assert choices


def test_building_a_meta_model_imports_no_compiler(tmp_path):
    """Arithmetic on meta tensors would, and that takes seconds."""
    for family in FAMILIES:
        save_tiny_model(tmp_path / family, family)
    script = """
import sys, torch
from aserve.models.registry import open_checkpoint
from aserve.models.loader import BuildOptions, build_model
checkpoints = [open_checkpoint(folder) for folder in sys.argv[1:]]
for name in [name for name in sys.modules if name.startswith(("torch._dynamo", "sympy"))]:
    del sys.modules[name]  # Some releases of transformers import them.
sys.modules.update({"torch._dynamo": None, "sympy": None, "torch.fx.experimental.symbolic_shapes": None})
for checkpoint in checkpoints:
    assert build_model(checkpoint.config, (), BuildOptions(torch.device("meta"), torch.bfloat16, 64)).weights.nbytes
"""
    result = subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
