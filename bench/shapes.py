"""The published shapes of the measured models, and folders for serving them with `--load-format dummy`."""

import argparse
import hashlib
import itertools
import json
import os
import string
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def _factors(text: str) -> list[float]:
    return [float(word) for word in text.split()]


def _shape(
    architecture: str,
    model_type: str,
    *,
    layers: int,
    hidden: int,
    mlp: int,
    heads: tuple[int, int],
    vocab: int,
    context: int,
    eps: float,
    bos: int,
    eos: int | list[int],
    **rest: Any,
) -> dict[str, Any]:
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "rms_norm_eps": eps,
        "bos_token_id": bos,
        "eos_token_id": eos,
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
        "transformers_version": "4.51.0",  # Without one, transformers suspects the tokenizer of being Mistral's.
        **rest,
    }


_PHI_LONG = _factors(
    "1.08 1.11 1.14 1.34 1.59 1.6 1.62 2.62 3.23 3.23 4.79 7.4 7.7 9.09 12.2 17.67 24.46 28.57 30.42 30.84 32.59 "
    "32.93 42.32 44.96 50.34 50.45 57.55 57.93 58.21 60.14 62.61 62.62 62.71 63.14 63.14 63.77 63.93 63.96 63.97 "
    "64.03 64.07 64.08 64.12 64.41 64.48 64.51 64.53 64.84 "
)
_PHI_SHORT = _factors(
    "1 1.02 1.03 1.03 1.05 1.05 1.05 1.05 1.05 1.07 1.1 1.11 1.16 1.16 1.17 1.29 1.34 1.68 1.79 1.82 1.85 1.88 1.91 "
    "1.94 1.99 2.02 2.02 2.02 2.02 2.02 2.02 2.03 2.03 2.03 2.03 2.03 2.03 2.03 2.03 2.03 2.08 2.09 2.19 2.22 2.59 "
    "2.73 2.75 2.84 "
)
_MINICPM = _factors(
    "1.0591 1.1242 1.2597 1.538 2.094 3.1447 4.938 7.5245 10.4755 13.062 14.8553 15.906 16.462 16.7403 16.8758 16.9409 "
)

_GEMMA4_ROPE = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


# fmt: off
def _qwen3_5(architecture: str, model_type: str, layers: int, value_heads: int, **sizes: Any) -> dict[str, Any]:
    return _shape(
        architecture, model_type, layers=layers, vocab=248320, context=262144, eps=1e-6, bos=248044, eos=248044,
        tie_word_embeddings=False, head_dim=256, linear_conv_kernel_dim=4, linear_key_head_dim=128,
        linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=value_heads,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4), mtp_num_hidden_layers=1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                         "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        **sizes,
    )


def _gemma4(layers: int, **sizes: Any) -> dict[str, Any]:
    return _shape(
        "Gemma4", "gemma4_text", layers=layers, vocab=262144, context=262144, eps=1e-6, bos=2, eos=[1, 106],
        pad_token_id=0, tie_word_embeddings=True, head_dim=256, global_head_dim=512, attention_k_eq_v=True,
        hidden_activation="gelu_pytorch_tanh", hidden_size_per_layer_input=0, final_logit_softcapping=30.0,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6), sliding_window=1024,
        rope_parameters=_GEMMA4_ROPE, **sizes,
    )


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    return _shape(
        "GptOss", "gpt_oss", layers=layers, hidden=2880, mlp=2880, heads=(64, 8), vocab=201088, context=131072,
        eps=1e-5, bos=199998, eos=200002, pad_token_id=199999, tie_word_embeddings=False, head_dim=64,
        attention_bias=True, num_local_experts=experts, num_experts_per_tok=4, swiglu_limit=7.0, sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * (layers // 2), rope_theta=150000,
        rope_scaling={"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
                      "original_max_position_embeddings": 4096},
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]},
    )


def _sparse(architecture: str, model_type: str, **sizes: Any) -> dict[str, Any]:
    return _shape(
        architecture, model_type, tie_word_embeddings=False, kv_lora_rank=512, qk_rope_head_dim=64, index_topk=2048,
        index_head_dim=128, first_k_dense_replace=3, moe_intermediate_size=2048, n_routed_experts=256,
        n_shared_experts=1, num_experts_per_tok=8, norm_topk_prob=True, routed_scaling_factor=2.5, bos=0, eos=1,
        quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3",
                             "weight_block_size": [128, 128]},
        **sizes,
    )


_W4A16 = {"quantization_config": {
    "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {
        "num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}}},
}}
SHAPES = {
    "llama-3.1-8b": _shape(
        "Llama", "llama", layers=32, hidden=4096, mlp=14336, heads=(32, 8), vocab=128256, context=131072,
        eps=1e-5, bos=128000, eos=[128001, 128008, 128009], tie_word_embeddings=False, rope_theta=500000.0,
        rope_scaling={"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                      "original_max_position_embeddings": 8192},
    ),
    "qwen3-0.6b": _shape(
        "Qwen3", "qwen3", layers=28, hidden=1024, mlp=3072, heads=(16, 8), vocab=151936, context=40960,
        eps=1e-6, bos=151643, eos=151645, tie_word_embeddings=True, rope_theta=1e6, head_dim=128,
    ),
    "gemma-2-2b": _shape(
        "Gemma2", "gemma2", layers=26, hidden=2304, mlp=9216, heads=(8, 4), vocab=256000, context=8192,
        eps=1e-6, bos=2, eos=[1, 107], pad_token_id=0, rope_theta=1e4, head_dim=256, sliding_window=4096,
        hidden_act="gelu_pytorch_tanh", hidden_activation="gelu_pytorch_tanh", query_pre_attn_scalar=256,
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0,
    ),
    "phi-3.5-mini": _shape(
        "Phi3", "phi3", layers=32, hidden=3072, mlp=8192, heads=(32, 32), vocab=32064, context=131072,
        eps=1e-5, bos=1, eos=32000, pad_token_id=32000, tie_word_embeddings=False, rope_theta=1e4,
        sliding_window=262144, original_max_position_embeddings=4096,
        rope_scaling={"type": "longrope", "long_factor": _PHI_LONG, "short_factor": _PHI_SHORT},
    ),
    "minicpm3-4b": _shape(
        "MiniCPM3", "minicpm3", layers=62, hidden=2560, mlp=6400, heads=(40, 40), vocab=73448, context=32768,
        eps=1e-5, bos=1, eos=[2, 73440], qk_nope_head_dim=64, qk_rope_head_dim=32, q_lora_rank=768,
        kv_lora_rank=256, scale_emb=12, dim_model_base=256, scale_depth=1.4,
        rope_scaling={"type": "longrope", "long_factor": _MINICPM, "short_factor": _MINICPM,
                      "original_max_position_embeddings": 32768},
    ),
    "deepseek-v2-lite": _shape(
        "DeepseekV2", "deepseek_v2", layers=27, hidden=2048, mlp=10944, heads=(16, 16), vocab=102400, context=163840,
        eps=1e-6, bos=100000, eos=100001, tie_word_embeddings=False, rope_theta=1e4,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, q_lora_rank=None, kv_lora_rank=512,
        first_k_dense_replace=1, moe_layer_freq=1, moe_intermediate_size=1408, n_routed_experts=64,
        n_shared_experts=2, num_experts_per_tok=6, n_group=1, topk_group=1, topk_method="greedy",
        scoring_func="softmax", norm_topk_prob=False, routed_scaling_factor=1.0,
        rope_scaling={"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 0.707,
                      "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096},
    ),
    "qwen3-30b-a3b": _shape(
        "Qwen3Moe", "qwen3_moe", layers=48, hidden=2048, mlp=6144, heads=(32, 4), vocab=151936, context=40960,
        eps=1e-6, bos=151643, eos=151645, tie_word_embeddings=False, rope_theta=1e6, head_dim=128,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
        decoder_sparse_step=1, mlp_only_layers=[],
    ),
    "qwen3.5-9b": _qwen3_5("Qwen3_5", "qwen3_5_text", 32, 32, hidden=4096, mlp=12288, heads=(16, 4)),
    "qwen3.5-27b": _qwen3_5("Qwen3_5", "qwen3_5_text", 64, 48, hidden=5120, mlp=17408, heads=(24, 4)),
    "qwen3.5-35b-a3b": _qwen3_5(
        "Qwen3_5Moe", "qwen3_5_moe_text", 40, 32, hidden=2048, mlp=512, heads=(16, 2), num_experts=256,
        num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    ),
    "gemma-4-26b-a4b": _gemma4(
        30, hidden=2816, mlp=2112, heads=(16, 8), num_global_key_value_heads=2, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "gemma-4-31b": _gemma4(60, hidden=5376, mlp=21504, heads=(32, 16), num_global_key_value_heads=4),
    "gpt-oss-20b": _gpt_oss(layers=24, experts=32),
    "gpt-oss-120b": _gpt_oss(layers=36, experts=128),
    "nemotron-3-nano-30b-a3b": _shape(
        "NemotronH", "nemotron_h", layers=52, hidden=2688, mlp=1856, heads=(32, 2), vocab=131072, context=262144,
        eps=1e-5, bos=1, eos=2, pad_token_id=0, tie_word_embeddings=False, head_dim=128, layer_norm_epsilon=1e-5,
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", mamba_num_heads=64,
        mamba_head_dim=64, n_groups=8, ssm_state_size=128, conv_kernel=4, mlp_hidden_act="relu2", n_routed_experts=128,
        n_shared_experts=1, num_experts_per_tok=6, moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
        n_group=1, topk_group=1, norm_topk_prob=True, routed_scaling_factor=2.5,
    ),
    # These two have the sizes that transformers' config classes default to, in FP8. One GPU holds them with --layers.
    "deepseek-v3.2": _sparse(
        "DeepseekV32", "deepseek_v32", layers=61, hidden=7168, mlp=18432, heads=(128, 128), vocab=129280,
        context=163840, eps=1e-6, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128, index_n_heads=64, n_group=8,
        topk_group=4, rope_theta=1e4,
        rope_scaling={"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
                      "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
    ),
    "glm-5": _sparse(
        "GlmMoeDsa", "glm_moe_dsa", layers=78, hidden=6144, mlp=12288, heads=(64, 64), vocab=154880, context=202752,
        eps=1e-5, q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256, index_n_heads=32, n_group=1, topk_group=1,
    ),
}
SHAPES["llama-3.1-70b-w4a16"] = SHAPES["llama-3.1-8b"] | _W4A16 | {
    "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
SHAPES |= {f"{name}-w4a16": SHAPES[name] | _W4A16 for name in ("llama-3.1-8b", "qwen3-30b-a3b")}
DRAFT_SHAPES = {
    "llama-3.1-8b-eagle3": _shape(
        "Llama", "llama", layers=1, hidden=4096, mlp=14336, heads=(32, 8), vocab=128256, context=2048,
        eps=1e-5, bos=128000, eos=128001, tie_word_embeddings=False, draft_vocab_size=32000, torch_dtype="float16",
    ),
}
# fmt: on


def made_up_tokenizer(size: int) -> Tokenizer:
    """All 256 bytes, then lowercase words, so that the detokenizer and the stream carry their true load."""
    space = "\u0120"
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = (word for n in itertools.count(1) for word in itertools.product(string.ascii_lowercase, repeat=n))
    merges = [(space + "".join(word[:-1]), word[-1]) for word in itertools.islice(words, size - len(tokens) - 2)]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def model_folder(name: str, layers: int | None = None) -> Path:
    """A folder with the model's config and a tokenizer of its size, written once into the temporary directory."""
    config = (SHAPES | DRAFT_SHAPES)[name] | ({"num_hidden_layers": layers} if layers else {})
    for name_of_list in config.keys() & {"layer_types", "hybrid_override_pattern"}:
        config[name_of_list] = config[name_of_list][:layers]
    text = json.dumps(config, indent=1)
    cache = Path(tempfile.gettempdir(), f"aserve-bench-{os.getuid()}")
    folder = cache / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        made_up_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "config.json").write_text(text)  # Last, since it marks the folder as complete.
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a model's folder and print its path.")
    parser.add_argument("name", choices=SHAPES | DRAFT_SHAPES)
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    print(model_folder(**vars(parser.parse_args())))
