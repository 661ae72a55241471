"""Write a model with random weights for a soak, and print its folder.

Dummy weights are so small that every prompt gets the same logprobs, so no probe could tell a wrong answer. These keep
the activations' size from layer to layer. A model cut to fewer layers shares their weights, and makes a fair draft.
"""

import argparse
import json
import os
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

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
_CONFIGS = {"qwen3-0.6b": _QWEN, "tiny": _QWEN | _TINY}
_GAINS = {"lm_head": 2.0, "down_proj": 0.25}  # Some tokens are likely, and attention decides which.


def write_model(name: str, layers: int | None = None) -> Path:
    config = _CONFIGS[name] | ({"num_hidden_layers": layers} if layers else {})
    folder = Path(tempfile.gettempdir(), f"aserve-soak-{os.getuid()}", f"{name}-{config['num_hidden_layers']}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    made_up_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).state_dict()
    save_file({key: _draw(key, meta.shape).bfloat16() for key, meta in shapes.items()}, folder / "model.safetensors")
    return folder


def _draw(name: str, shape: torch.Size) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape)
    layer = name.split(".")[-2]
    deviation = 1.0 if layer == "embed_tokens" else _GAINS.get(layer, 1.0) * shape[1] ** -0.5
    return torch.empty(shape).normal_(0, deviation, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=_CONFIGS)
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    print(write_model(**vars(parser.parse_args())))
