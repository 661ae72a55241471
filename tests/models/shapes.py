"""Published models' heads and routing, at reduced depth, hidden size, vocabulary and expert count.

Windows stay short, so that they bite.
"""

from tests.tiny import longrope, save_tiny_model


def _shape(heads, kv_heads, **more):
    common = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 2048, "initializer_range": 0.04}
    return {**common, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


_DEEPSEEK = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_HYBRID = {"head_dim": 256, "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN_EXPERTS = {"num_experts": 16, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_GEMMA4 = {"head_dim": 256, "global_head_dim": 512}

TRUE_SHAPES = {
    "llama": _shape(32, 8, head_dim=128),  # Llama-3.1-8B
    "mistral": _shape(32, 8, head_dim=128),  # Mistral-7B
    "qwen2": _shape(14, 2, hidden_size=896),  # Qwen2.5-0.5B
    "qwen3": _shape(16, 8, head_dim=128),  # Qwen3-0.6B
    "gemma2": _shape(8, 4, head_dim=256, query_pre_attn_scalar=256),  # Gemma-2-2B
    # Phi-3.5-mini, with a quarter of its heads: they must add up to the hidden size.
    "phi3": _shape(8, 8, hidden_size=768, rope_parameters=longrope(pairs=48)),
    "minicpm3": _shape(  # MiniCPM3-4B
        40,
        40,
        hidden_size=640,
        q_lora_rank=768,
        kv_lora_rank=256,
        qk_nope_head_dim=64,
        qk_rope_head_dim=32,
        v_head_dim=64,
        dim_model_base=256,
        rope_parameters=longrope(pairs=16, factor=1.0, original_max_position_embeddings=512),
    ),
    "deepseek_v2": _shape(  # DeepSeek-V2-Lite
        16, 16, **_DEEPSEEK, n_routed_experts=16, num_experts_per_tok=6, moe_intermediate_size=384
    ),
    "deepseek_v3": _shape(  # DeepSeek-R1
        128,
        128,
        **_DEEPSEEK,
        q_lora_rank=384,
        n_routed_experts=32,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        moe_intermediate_size=128,
    ),
    "kimi_k2": _shape(  # Kimi K2 and K2.5, which route without groups.
        64,
        64,
        **_DEEPSEEK,
        q_lora_rank=384,
        n_routed_experts=24,
        num_experts_per_tok=8,
        n_group=1,
        topk_group=1,
        moe_intermediate_size=128,
    ),
    "qwen3_moe": _shape(  # Qwen3-30B-A3B
        32, 4, head_dim=128, num_experts=16, num_experts_per_tok=8, moe_intermediate_size=192
    ),
    "mixtral": _shape(32, 8, head_dim=128, num_local_experts=8),  # Mixtral-8x7B
    "qwen3_5_text": _shape(24, 4, **_HYBRID, linear_num_value_heads=48),  # Qwen3.5-27B
    "qwen3_5_moe_text": _shape(  # Qwen3.5-35B-A3B
        16, 2, **_HYBRID, **_QWEN_EXPERTS, linear_num_value_heads=32, num_experts_per_tok=8
    ),
    "qwen3_next": _shape(  # Qwen3-Next-80B-A3B
        16, 2, **_HYBRID, **_QWEN_EXPERTS, linear_num_value_heads=32, num_experts_per_tok=10
    ),
    "gemma3_text": _shape(8, 4, head_dim=256, query_pre_attn_scalar=256),  # Gemma-3-4B
    "gemma4_text": _shape(  # Gemma-4-26B-A4B
        16, 8, **_GEMMA4, num_global_key_value_heads=2, num_experts=16, top_k_experts=8, moe_intermediate_size=192
    ),
    "gemma4_unified_text": _shape(8, 2, **_GEMMA4, num_hidden_layers=4, num_kv_shared_layers=2),  # Gemma-4-E4B's heads
    "gpt_oss": _shape(64, 8, head_dim=64, intermediate_size=320, num_local_experts=16, num_experts_per_tok=4),  # 20b
    "nemotron_h": _shape(  # Nemotron-3-Nano-30B-A3B
        32,
        2,
        head_dim=128,
        mamba_num_heads=64,
        mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128,
        n_routed_experts=16,
        num_experts_per_tok=6,
        moe_intermediate_size=192,
        moe_shared_expert_intermediate_size=384,
    ),
    "granite": _shape(16, 4, hidden_size=1024, attention_multiplier=1 / 64),  # Granite-3.3-2B, with half of its heads.
    "granitemoehybrid": _shape(  # Granite-4.0-H-Tiny, with half of its heads.
        6,
        2,
        hidden_size=768,
        attention_multiplier=1 / 128,
        mamba_n_heads=24,
        mamba_d_state=128,
        intermediate_size=128,
        shared_intermediate_size=256,
        num_local_experts=16,
        num_experts_per_tok=6,
    ),
    "glm4_moe": _shape(  # GLM-4.6
        96, 8, head_dim=128, n_routed_experts=20, num_experts_per_tok=8, moe_intermediate_size=128
    ),
    "glm4_moe_lite": _shape(  # GLM-4.7-Flash
        20,
        20,
        **_DEEPSEEK | {"qk_nope_head_dim": 192, "v_head_dim": 256},
        q_lora_rank=768,
        n_routed_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=192,
    ),
    "deepseek_v32": _shape(  # DeepSeek-V3.2, with a top-k that bites.
        128,
        128,
        **_DEEPSEEK,
        q_lora_rank=384,
        index_n_heads=64,
        index_head_dim=128,
        n_routed_experts=32,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        moe_intermediate_size=128,
    ),
    "glm_moe_dsa": _shape(  # GLM-5, with a top-k that bites.
        64,
        64,
        **_DEEPSEEK | {"qk_nope_head_dim": 192, "v_head_dim": 256},
        q_lora_rank=512,
        index_n_heads=32,
        index_head_dim=128,
        n_routed_experts=16,
        num_experts_per_tok=8,
        moe_intermediate_size=128,
    ),
    "minimax_m2": _shape(  # MiniMax-M2
        48, 8, head_dim=128, intermediate_size=128, num_local_experts=16, num_experts_per_tok=8
    ),
    "ministral3": _shape(32, 8, head_dim=128),  # Ministral-3-8B
    "smollm3": _shape(8, 2, hidden_size=1024),  # SmolLM3-3B, with half of its heads.
}


def save_true_shape(folder, family, tiny=False, **overrides):
    """With `tiny`, the heads are small enough for a CPU."""
    model_type = "deepseek_v3" if family == "kimi_k2" else family  # transformers knows Kimi K2 only by that name.
    return save_tiny_model(folder, model_type, **({} if tiny else TRUE_SHAPES[family]) | overrides)
