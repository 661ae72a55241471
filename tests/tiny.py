"""Tiny random checkpoints, and what transformers makes of them."""

import copy
from itertools import cycle, islice

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_COMMON = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # The default is so small that it hides faults.
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}

_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}

_DEEPSEEK = {
    **_LATENT,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 8.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 64,
    },
}
# With few heads, many keys would tie at a score of zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 16}

# `save_tiny_model` repeats each `layer_types` over the layers.
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_GEMMA4 = {**_ALTERNATING, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25},
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_GLM_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "routed_scaling_factor": 1.8,
}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4, "logits_scaling": 1.5}


def longrope(pairs, **more):
    """Both lists are the same, since transformers switches between them by length and aserve by its settings."""
    factors = [1.0 + 0.4 * pair for pair in range(pairs)]
    return {"rope_type": "longrope", "rope_theta": 10000.0, "short_factor": factors, "long_factor": factors, **more}


FAMILIES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "mistral": {"sliding_window": 24, "head_dim": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": {
        "head_dim": 32,
        "sliding_window": 24,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 3.0,
    },
    "phi3": {
        "hidden_size": 96,
        "sliding_window": 40,
        "original_max_position_embeddings": 32,
        "rope_parameters": longrope(pairs=12),
    },
    "minicpm3": {
        **_LATENT,
        "scale_emb": 3,
        "dim_model_base": 48,
        "rope_parameters": longrope(pairs=4, factor=1.0, original_max_position_embeddings=512),
    },
    "deepseek_v2": {**_DEEPSEEK, "q_lora_rank": None, "n_shared_experts": 2, "routed_scaling_factor": 1.5},
    "deepseek_v3": {**_DEEPSEEK, "n_shared_experts": 1, "n_group": 4, "topk_group": 2},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 24},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 48},
    "qwen3_next": {**_HYBRID, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 40, "norm_topk_prob": False},
    "gemma3_text": {
        **_ALTERNATING,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {  # As the 26B.
        **_GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 48,
    },
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": {
        **_ALTERNATING,
        "head_dim": 16,
        "intermediate_size": 160,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 15000.0,
            "factor": 8.0,
            "truncate": False,
            "original_max_position_embeddings": 64,
        },
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 4,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "time_step_min": 1e-6,  # Some releases of transformers floor the time step here, though only in prompts.
        "rescale_prenorm_residual": False,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 1.5,
    },
    "granite": _GRANITE,
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["linear_attention", "full_attention"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "intermediate_size": 48,
        "shared_intermediate_size": 80,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
    },
    "glm4_moe": {**_GLM_EXPERTS, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": {**_GLM_EXPERTS, **_LATENT},
    "deepseek_v32": {**_DEEPSEEK, **_INDEXER, "n_group": 4, "topk_group": 2},
    "glm_moe_dsa": {**_GLM_EXPERTS, **_LATENT, **_INDEXER, "first_k_dense_replace": 1},
    "minimax_m2": {
        "head_dim": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
    },
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "smollm3": {"no_rope_layer_interval": 2},
}
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid"]
# As Gemma 4 E2B and E4B.
GEMMA4_EDGE = {
    "num_hidden_layers": 6,
    "enable_moe_block": False,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 512,
}


@torch.no_grad()
def randomize(model):
    """What transformers initializes to a constant would hide faults."""
    for name, tensor in model.state_dict().items():
        if any(part in name for part in ("norm", "bias", "scale", "scalar")):
            tensor.add_(0.2 * torch.randn_like(tensor))
        elif name.endswith("A_log"):  # Slow decays, so that a state remembers a whole prompt.
            tensor.uniform_(-6, -1)
        elif name.endswith("sinks"):
            tensor.normal_(1, 1)
        elif name.endswith(".D"):
            tensor.normal_(0.5, 0.3)
        if name.endswith(("mixer.dt_bias", "mamba.dt_bias")):  # Long steps, so that Mamba's state matters.
            tensor.normal_(-1, 1)
        elif name.endswith(("mixer.conv1d.weight", "mamba.conv1d.weight")):
            tensor.normal_(0, 0.5)
        if name.endswith("gate_up_proj_bias"):  # So that the clamps bite.
            tensor[:, ::7] *= 40


def save_tiny_model(folder, family="llama", seed=0, **overrides):
    entries = copy.deepcopy({**_COMMON, **FAMILIES[family], **overrides})
    for name in entries.keys() & {"layer_types", "layers_block_type"}:
        entries[name] = list(islice(cycle(entries[name]), entries["num_hidden_layers"]))
    config = transformers.AutoConfig.for_model(family, **entries)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        randomize(model)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """[positions, vocabulary]; row i is the distribution of token i + 1."""
    ids = torch.tensor([list(tokens)], device=model.device)
    return model(ids, use_cache=False).logits[0].float().log_softmax(-1).cpu()
