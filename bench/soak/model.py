"""Write a model with random weights for a soak, and print its folder.

Dummy weights are so small that every prompt gets the same logprobs, so no probe could tell a wrong answer. These keep
the activations' size from layer to layer. A model cut to fewer layers shares their weights, and makes a fair draft.
LoRA adapters for it lie in its folder, under `adapters`.
"""

import argparse
import json
import math
import os
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from bench.adapters import write_adapter
from bench.shapes import SHAPES, made_up_tokenizer

_QWEN = SHAPES["qwen3-0.6b"] | {"tie_word_embeddings": False}  # A tied random head would only repeat its input.
_TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 1024,
    "bos_token_id": 1022,
    "eos_token_id": 1023,
}
_SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": SHAPES["qwen3.5-9b"]["head_dim"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "mtp_num_hidden_layers": 0,
    "vocab_size": 1088,  # The image's tokens follow the others, and then comes padding.
}
_CONFIGS = {
    "qwen3-0.6b": _QWEN,
    "tiny": _QWEN | _TINY,
    "tiny-sliding": _QWEN | _TINY | _SLIDING,
    "tiny-qwen3.5": SHAPES["qwen3.5-9b"] | _TINY | _HYBRID,
}
_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}

_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "num_position_embeddings": 256}
_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 8 * 8, "longest_edge": 128 * 128}}
_TEMPLATE = """\
{%- for message in messages %}{{ message.role }}:
{% if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}</s>
{%- endfor %}{% if add_generation_prompt %}assistant:{% endif %}""".replace("IMAGE", "".join(_IMAGE_TOKENS.values()))

_GAINS = {"lm_head": 2.0, "down_proj": 0.25, "lora_B": 0.25}  # Some tokens are likely, and attention decides which.
# Each adapter's rank and modules. One that takes over a slot must leave nothing of a larger one there.
_ADAPTERS = [(16, "."), (4, "."), (8, "attn"), (16, "mlp"), (8, "[qv]_proj|qkv"), (2, "o_proj|out_proj|down_proj")]


def write_model(name: str, layers: int | None = None) -> Path:
    config = _CONFIGS[name] | ({"num_hidden_layers": layers} if layers else {})
    layers = config["num_hidden_layers"]
    if "layer_types" in config:
        config["layer_types"] = (config["layer_types"] * layers)[:layers]
    folder = Path(tempfile.gettempdir(), f"aserve-soak-{os.getuid()}", f"{name}-{layers}")
    folder.mkdir(parents=True, exist_ok=True)
    write = _write_vision_model if config["model_type"] == "qwen3_5_text" else _write_text_model
    model = write(folder, config)
    for number, (rank, modules) in enumerate(_ADAPTERS):
        _write_adapter(folder / "adapters" / f"adapter-{number}", model, rank, modules)
    return folder


def _write_text_model(folder: Path, config: dict[str, Any]) -> nn.Module:
    made_up_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(_TOKENIZER))
    return _write_weights(folder, config, AutoModelForCausalLM)


def _write_vision_model(folder: Path, text_config: dict[str, Any]) -> nn.Module:
    """Its text model is stored as W4A16."""
    from tests.models.packed import PACKED, pack_checkpoint  # The other models need no test dependencies.

    tokenizer = made_up_tokenizer(_TINY["vocab_size"])
    tokenizer.add_special_tokens(list(_IMAGE_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(_TOKENIZER | {"chat_template": _TEMPLATE}))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text_config,
        "vision_config": _TOWER | {"patch_size": _PROCESSOR["patch_size"], "out_hidden_size": _TINY["hidden_size"]},
        **{key: tokenizer.token_to_id(token) for key, token in _IMAGE_TOKENS.items()},
    }
    model = _write_weights(folder, config, AutoModelForImageTextToText)
    pack_checkpoint(folder, PACKED["w4a16"], also=r".*in_proj_(qkv|z)\.weight")
    return model


def _write_weights(folder: Path, config: dict[str, Any], auto_class: Any) -> nn.Module:
    """Returns the model, on the meta device."""
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = auto_class.from_config(AutoConfig.from_pretrained(folder))
    tensors = {key: _draw(key, meta.shape) for key, meta in model.state_dict().items()}
    for name, module in model.named_modules():
        if type(module).__name__ == "Qwen3_5RMSNorm":  # It scales by one plus its weight.
            tensors[f"{name}.weight"].zero_()
    save_file(tensors, folder / "model.safetensors")
    return model


def _write_adapter(folder: Path, model: nn.Module, rank: int, modules: str) -> None:
    write_adapter(folder, model, rank, lambda name, shape: _draw(f"{folder.name}.{name}", shape), modules)


def _draw(name: str, shape: Sequence[int]) -> torch.Tensor:
    if len(shape) == 1:
        # With this A_log, a recurrent state remembers hundreds of tokens.
        return torch.full(shape, {"A_log": -6, "bias": 0}.get(name.split(".")[-1], 1), dtype=torch.bfloat16)
    layer = name.split(".")[-2]
    deviation = 1.0 if layer == "embed_tokens" else _GAINS.get(layer, 1.0) * math.prod(shape[1:]) ** -0.5
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).normal_(0, deviation, generator=generator).bfloat16()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=_CONFIGS)
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    print(write_model(**vars(parser.parse_args())))
