"""Writes LoRA adapters in PEFT's format, for measurements."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn


def write_adapter(
    folder: Path, model: nn.Module, rank: int, draw: Callable[[str, tuple[int, int]], Tensor], target_modules: str = "."
) -> None:
    """For the layers' projections whose names match `target_modules`. `draw` takes a tensor's name and shape."""
    tensors = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and ".layers." in name and re.search(target_modules, name):
            for matrix, shape in {"A": (rank, module.in_features), "B": (module.out_features, rank)}.items():
                key = f"base_model.model.{name}.lora_{matrix}.weight"
                tensors[key] = draw(key, shape)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
