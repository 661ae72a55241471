"""Reads a LoRA adapter as PEFT saves it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from aserve.checkpoint.files import map_file
from aserve.checkpoint.folder import find_folder, read_json
from aserve.checkpoint.tensors import usual_name
from aserve.errors import StartError
from aserve.layers.lora import LoRAPair

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<matrix>[AB])(?:\.default)?\.weight")
# The options that are read here, that the tensors show, or that matter only in training. No other may be set.
_KNOWN = frozenset(
    """
    lora_alpha alpha_pattern use_rslora peft_type init_lora_weights
    r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out ensure_weight_tying
    task_type auto_mapping peft_version base_model_name_or_path revision inference_mode lora_dropout runtime_config
    megatron_core qalora_group_size eva_config corda_config loftq_config lora_ga_config
    """.split()  # noqa: SIM905
)
_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")  # Of the ways to initialize.


def find_adapter_folder(path: str) -> Path:
    """A folder, or a name on the hub, which is then downloaded."""
    return find_folder(path, None, [_CONFIG, *_WEIGHTS])


def read_adapter(path: str) -> dict[str, LoRAPair]:
    """By module, named as in a text model of transformers. The tensors are memory-mapped."""
    folder = find_adapter_folder(path)
    config = read_json(folder / _CONFIG)
    _check_options(config)
    if not (file := next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)):
        raise StartError(f"{path} holds neither {' nor '.join(_WEIGHTS)}.")
    matrices: dict[str, dict[str, Tensor]] = {}
    for name, tensor in map_file(file).items():
        if not (match := _TENSOR.fullmatch(name)):
            raise StartError(
                f"The adapter holds {name}, but aserve takes only the lora_A and lora_B of linear layers; merge it "
                "into its base model."
            )
        if tensor.dim() != 2 or not tensor.is_floating_point() or not tensor.numel():
            raise StartError(f"The adapter's {name} is not a matrix of floats.")
        matrices.setdefault(match["module"], {})[match["matrix"]] = tensor
    if not matrices:
        raise StartError(f"{file} holds no tensors.")
    return {usual_name(module): _pair(module, found, config) for module, found in matrices.items()}


def _check_options(config: Mapping[str, Any]) -> None:
    refused = [name for name, value in config.items() if name not in _KNOWN and value and value != "none"]
    if str(config.get("peft_type", "lora")).lower() != "lora":
        refused.insert(0, "peft_type")
    if str(config.get("init_lora_weights", True)).lower() not in _LEAVE_THE_BASE:
        refused.append("init_lora_weights")
    if refused:
        raise StartError(
            f"The adapter has {refused[0]} {config[refused[0]]!r}, which aserve does not support; merge it into its "
            "base model."
        )


def _pair(module: str, matrices: Mapping[str, Tensor], config: Mapping[str, Any]) -> LoRAPair:
    if missing := {"A", "B"} - matrices.keys():
        raise StartError(f"The adapter lacks {module}.lora_{missing.pop()}.weight.")
    rank = len(matrices["A"])
    try:
        patterns = dict(config.get("alpha_pattern") or {})
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = float(next(alphas, config.get("lora_alpha", 8)))
    except (re.error, TypeError, ValueError) as error:
        raise StartError(f"The adapter's lora_alpha or alpha_pattern is invalid: {error}.") from error
    return LoRAPair(matrices["A"], matrices["B"], alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
