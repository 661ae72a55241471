"""Turns a config.json, however it is spelled, into a transformers config, and refuses one that describes no model."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args

from transformers import CONFIG_MAPPING

from aserve.checkpoint.auto_config import is_causal_lm
from aserve.checkpoint.overrides import apply_overrides
from aserve.errors import StartError

_POSITIVE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "original_max_position_embeddings",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "dim_model_base",
    "scale_emb",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "rms_norm_eps",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "n_group",
    "topk_group",
    "decoder_sparse_step",
    "global_head_dim",
    "num_global_key_value_heads",
    "top_k_experts",
    "shared_expert_intermediate_size",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "layer_norm_epsilon",
    "layer_norm_eps",
    "norm_eps",
    "type_vocab_size",
    "local_attention",
    "mamba_num_heads",
    "mamba_head_dim",
    "ssm_state_size",
    "n_groups",
    "conv_kernel",
    "moe_latent_size",
    "moe_shared_expert_intermediate_size",
    "mamba_n_heads",
    "mamba_n_groups",
    "mamba_d_state",
    "mamba_d_conv",
    "shared_intermediate_size",
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "no_rope_layer_interval",
    "rotary_dim",
    "index_topk",
    "index_n_heads",
    "index_head_dim",
)
_ZERO_IF_DENSE = ("num_local_experts", "num_experts_per_tok")  # In Granite 4.
_OLDER_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
_SPARSE_TYPES = ("deepseek_v32", "glm_moe_dsa")
_SPARSE_LAYER_TYPES = ["deepseek_sparse_attention", "indexed_attention"]  # Each release of transformers knows only one.
_POSITIVE_IN_ROPE = (
    "rope_theta",
    "factor",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "attention_factor",
)
UNDECLARED_ENTRIES = (
    "head_dim",
    "indexer_rope_interleave",
    "is_causal",
    "layer_types",
    "mlp_bias",
    "original_max_position_embeddings",
    "output_gate_type",
    "rope_interleave",
    "scoring_func",
    "sliding_window",
    "swiglu_alpha",
    "swiglu_limit",
    "topk_method",
    "use_bidirectional_attention",
)
"""A family may read these although its config class has no default for them."""
_RERANKER_ENTRIES = ("classifier_from_token", "is_original_qwen3_reranker")  # vLLM's, given as overrides.
# Wrappers that can hold any text model, each with the type that it holds unless its text_config names one.
_OPEN_WRAPPERS = {"idefics3": "llama", "kimi_k25": "deepseek_v3", "mistral3": "mistral"}
_ALIASES = {"kimi_k2": "deepseek_v3"}  # Other names of a type, which transformers does not know.
# These outrank the same entries of a wrapper's text_config.
_WRAPPER_ENTRIES = (
    "architectures",
    "tie_word_embeddings",
    "eos_token_id",
    "dtype",
    "torch_dtype",
    "quantization_config",
)


def is_native_type(stored: Mapping[str, Any], served: Collection[str]) -> bool:
    """A wrapper is if its text model is of a `served` type. What the fallback cannot run either is refused."""
    known = sorted({*served, *(name.removesuffix("_text") for name in served), *_OPEN_WRAPPERS, *_ALIASES})
    if stored["model_type"] in known:
        if (text_type := _text_model_type(stored)) not in sorted(served):
            raise StartError(
                f"The text_config's model_type {text_type!r} is not supported; aserve runs {', '.join(sorted(served))}."
            )
        return True
    if not is_causal_lm(stored):
        raise StartError(
            f"The config's model_type {stored['model_type']!r} is not supported; aserve runs {', '.join(known)}, and "
            "transformers' other causal language models."
        )
    return False


def _text_model_type(stored: Mapping[str, Any]) -> Any:
    """The type of the config that `parse_config` makes."""
    model_type, text = stored["model_type"], stored.get("text_config")
    if model_type in _OPEN_WRAPPERS:
        model_type = (isinstance(text, dict) and text.get("model_type")) or _OPEN_WRAPPERS[model_type]
    elif f"{model_type}_text" in CONFIG_MAPPING:
        model_type = f"{model_type}_text"
    return _ALIASES.get(str(model_type), model_type)


def parse_config(stored: dict[str, Any], path: Path, overrides: Mapping[str, Any] | None = None) -> Any:
    """Of a multimodal wrapper, the result is the text model's config."""
    if _text_model_type(stored) != stored["model_type"]:
        stored = _text_config(stored, path)
    config_class = CONFIG_MAPPING[stored["model_type"]]
    if overrides:
        stored = apply_overrides(
            stored, overrides, [*dir(config_class), *vars(config_class()), *_POSITIVE, *_RERANKER_ENTRIES]
        )
    stored = {**stored, **_retyped_numbers(stored, config_class)}
    if stored.get("use_sliding_window") is False and not stored.get("sliding_window"):
        stored["sliding_window"] = None
    is_dense = stored["model_type"] == "granitemoehybrid" and stored.get("num_local_experts") == 0
    _check_positive(stored, tuple(name for name in _POSITIVE if not (is_dense and name in _ZERO_IF_DENSE)), path)
    if stored["model_type"] == "minimax_m2" and stored.get("rotary_dim"):  # Not every transformers reads it.
        stored.setdefault("partial_rotary_factor", stored["rotary_dim"] / (stored.get("head_dim") or 128))
    if stored["model_type"] in _SPARSE_TYPES:
        _drop_sparse_layer_types(stored, path)
    if isinstance(limits := stored.get("time_step_limit"), list):
        stored["time_step_limit"] = [_as_float(limit) for limit in limits]
    if not _has_rope_by_layer_type(config_class):
        _unify_rope(stored, path)
    try:
        config = config_class.from_dict(stored)
    except Exception as error:  # The config classes validate with errors of many types.
        raise StartError(f"{path} is invalid: {' '.join(str(error).split()).rstrip('.')}.") from error
    _check_same_in_all_layers(config, path)
    if config.model_type == "gemma3_text":  # Its activations overflow float16, however it was saved.
        config.dtype = "bfloat16"
    for rope in config.rope_parameters.values() if _has_rope_by_layer_type(config_class) else ():
        _check_positive(rope if isinstance(rope, dict) else {}, _POSITIVE_IN_ROPE, path)
    _unify_names(config)
    if "num_hidden_layers" in (overrides or ()) and config.num_hidden_layers != stored["num_hidden_layers"]:
        raise StartError("--hf-overrides sets num_hidden_layers, but this model's list of layer types decides that.")
    _check_layers(config, path)
    return config


def _text_config(wrapper: dict[str, Any], path: Path) -> dict[str, Any]:
    # Qwen2.5-VL was published with its text model's entries at the top.
    flat = {name: value for name, value in wrapper.items() if name not in ("text_config", "vision_config")}
    text = wrapper.get("text_config") or flat
    if not isinstance(text, dict):
        raise StartError(f"{path} has text_config {text!r}, but it must be a JSON object.")
    outer = {name: wrapper[name] for name in _WRAPPER_ENTRIES if wrapper.get(name) is not None}
    return {**text, **outer, "model_type": _text_model_type(wrapper)}


def _drop_sparse_layer_types(stored: dict[str, Any], path: Path) -> None:
    layer_types = stored.pop("layer_types", None) or []
    if not isinstance(layer_types, list) or any(name not in _SPARSE_LAYER_TYPES for name in layer_types):
        raise StartError(f"{path} has layer_types other than sparse attention, which a {stored['model_type']} lacks.")


def _has_rope_by_layer_type(config_class: Any) -> bool:
    """Such a class merges the spellings itself."""
    return "full_attention" in (getattr(config_class(), "rope_parameters", None) or ())


def _unify_names(config: Any) -> None:
    """Gives a sparse or Mamba model the entries that every other config has, under their usual names."""
    if config.model_type in _SPARSE_TYPES:  # Its cache keeps every position.
        config.layer_types = ["full_attention"] * config.num_hidden_layers
    if config.model_type == "nemotron_h":
        config.rms_norm_eps = config.layer_norm_epsilon
        config.rope_parameters = {}  # It has no positions, whatever is stored.
        config.mtp_layers_block_type = [_OLDER_LAYER_TYPES.get(name, name) for name in config.mtp_layers_block_type]
    if config.model_type in ("nemotron_h", "granitemoehybrid"):
        config.layer_types = [_OLDER_LAYER_TYPES.get(name, name) for name in config.layer_types]


def _check_same_in_all_layers(config: Any, path: Path) -> None:
    allowed = {"head_dim", "num_key_value_heads"} if config.model_type.startswith("gemma4") else set()
    if varied := set(getattr(config, "per_layer_attributes", None) or ()) - allowed:
        raise StartError(f"{path} varies {min(varied)} by layer in per_layer_config, which aserve does not support.")


def _check_layers(config: Any, path: Path) -> None:
    for layer in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
        kv_heads = getattr(layer, "num_key_value_heads", None) or 1
        if layer.num_attention_heads % kv_heads and not hasattr(config, "kv_lora_rank"):
            raise StartError(
                f"{path} has {layer.num_attention_heads} attention heads, "
                f"which {kv_heads} key-value heads cannot share evenly."
            )
    layer_types = getattr(config, "layer_types", None) or ()
    is_hybrid = any(hasattr(config, name) for name in ("linear_num_key_heads", "mamba_n_heads", "mamba_num_heads"))
    known = {"full_attention", "linear_attention" if is_hybrid else "sliding_attention"}
    if unknown := set(layer_types) - known - ({"mlp", "moe"} if config.model_type == "nemotron_h" else set()):
        raise StartError(f"{path} has the layer type {unknown.pop()!r}, which aserve does not support.")
    if 0 < len(layer_types) < config.num_hidden_layers:
        raise StartError(f"{path} has {len(layer_types)} layer_types for {config.num_hidden_layers} layers.")
    if is_hybrid and "full_attention" not in layer_types:
        raise StartError(f"{path} has only layers of linear attention, but aserve needs one with a KV cache.")


def check_generates_text(config: Any) -> None:
    """A bare `...Model` passes, since a tied embedding gives it a head."""
    family = type(config).__name__.removesuffix("Config").removesuffix("Text")
    names = config.architectures or [f"{family}Model"]
    if not any(
        re.search(f"(^{family}(Text)?Model|ForCausalLM|LMHeadModel|ForConditionalGeneration)$", name) for name in names
    ):
        raise StartError(f"The architecture {names[0]} is not a causal language model, so it cannot generate.")


def check_is_causal(config: Any) -> None:
    # "vision" concerns only the tokens of images.
    if (
        getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or getattr(config, "is_causal", None) is False
    ):
        raise StartError("The config asks for bidirectional attention, but aserve runs this type only causally.")


def _retyped_numbers(stored: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """JSON tools write 50.0 as 50 and the reverse, which the config classes reject."""
    changed: dict[str, Any] = {}
    for field in dataclasses.fields(config_class):
        value, allowed = stored.get(field.name), get_args(field.type) or (field.type,)
        if type(value) is int and float in allowed and int not in allowed:
            changed[field.name] = float(value)
        elif type(value) is float and value.is_integer() and int in allowed and float not in allowed:
            changed[field.name] = int(value)
    return changed


def _as_float(stored: Any) -> Any:
    """JSON has no infinity, so transformers writes a tag for it."""
    return math.inf if stored == {"__float__": "Infinity"} else float(stored) if type(stored) is int else stored


def _check_positive(stored: dict[str, Any], names: tuple[str, ...], path: Path) -> None:
    for name in names:
        value = stored.get(name)
        if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise StartError(f"{path} has {name} {value!r}, but it must be a positive number.")


def _unify_rope(stored: dict[str, Any], path: Path) -> None:
    """Merges the spellings. transformers would drop a stored theta when `rope_scaling` is added to a newer config."""
    rope = {name: stored.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
    rope = {name: value for name, value in rope.items() if value is not None}
    for spelling in ("rope_parameters", "rope_scaling"):
        part = stored.pop(spelling, None) or {}
        if not isinstance(part, dict):
            raise StartError(f"{path} has {spelling} {part!r}, but it must be a JSON object.")
        if part.get("type"):
            rope["rope_type"] = part["type"]
        rope.update({name: value for name, value in part.items() if name != "type" and value is not None})
    _check_positive(rope, _POSITIVE_IN_ROPE, path)
    if not rope:
        return
    stored["rope_parameters"] = rope

    original = stored.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    if original:
        stored["original_max_position_embeddings"] = rope["original_max_position_embeddings"] = original
        if rope.get("rope_type") in ("longrope", "su", "yarn") and stored.get("max_position_embeddings"):
            rope.setdefault("factor", stored["max_position_embeddings"] / original)
