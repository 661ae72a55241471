"""A tiny random checkpoint of any causal-LM type in transformers, made by shrinking the type's default config."""

import dataclasses

import torch
import transformers

from tests.tiny import FAMILIES, randomize, save_tiny_model

WINDOW = 24
_MOST_PARAMETERS = 100_000_000
# Each value, and the names under which config classes hold it.
_SIZES = {
    512: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_target_positions max_seq_len",
    112: "intermediate_size ffn_dim ffn_hidden_size n_inner dff d_ff decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mlp_intermediate_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width",
    48: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    32: "kv_lora_rank q_lora_rank",
    WINDOW: "sliding_window sliding_window_size attention_window_size attention_chunk_size index_topk",
    16: "head_dim kv_channels qk_nope_head_dim v_head_dim swa_head_dim global_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads attention_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk n_group",
    1: "first_k_dense_replace topk_group",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_FIXED = {"initializer_range": 0.1, "init_std": 0.1, "is_decoder": True, "use_sliding_window": True}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_INKLING = {"unpadded_vocab_size": 512, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
_QWEN4_EXP = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
# For the types whose defaults are incomplete, or contradict the sizes above.
_OWN = {
    "blt": {"encoder_hash_byte_group_vocab": 512},
    "cohere_compass_text": {
        **_ALTERNATING,
        "rope_parameters": {kind: _ROPE | {"mrope_section": [3, 3, 2]} for kind in _ALTERNATING["layer_types"]},
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1, "max_window_layers": 2},
    "gemma3n_text": {**_ALTERNATING, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {**_INKLING, "num_hidden_layers": 24},
    "inkling2_text": _INKLING,
    "kolibri1_1": {"num_hidden_layers": 5, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2, "index_n_heads": 2},
    "phi3": {"original_max_position_embeddings": 512},
    "qwen4_exp_text": _QWEN4_EXP,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 12},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config_class, **overrides):
    entries = {}
    for field in dataclasses.fields(config_class):
        if field.name in _TINY or field.name in _FIXED or field.name in _TOKENS:
            entries[field.name] = (_TINY | _FIXED | _TOKENS)[field.name]
    if "kv_lora_rank" in entries:  # Latent attention has a key for every head.
        entries |= {"num_key_value_heads": 4, "head_dim": entries.get("qk_rope_head_dim")}
    for name, sub_class in config_class.sub_configs.items():
        if sub_class is transformers.AutoConfig:
            sub_class = type(getattr(config_class(), name))
        if issubclass(sub_class, transformers.PreTrainedConfig):
            entries[name] = tiny_config(sub_class)
    return config_class(**entries | _OWN.get(config_class.model_type, {}) | overrides)


def save_any_type(folder, model_type, seed=0, **overrides):
    if model_type in FAMILIES:
        return save_tiny_model(folder, model_type, seed, **_OWN.get(model_type, {}) | overrides)
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], **overrides)

    def build():
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)

    with torch.device("meta"):
        if (size := build().num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it would still have {size:,} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        randomize(model := build())
    model.save_pretrained(folder)
    return model.eval()
