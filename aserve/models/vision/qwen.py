"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: any size of image, a token for each square of patches, and M-RoPE."""

import copy
import importlib
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aserve.layers.attention import get_head_dim
from aserve.messages import ProcessedImage
from aserve.models.vision.base import Vision, processed

if TYPE_CHECKING:
    from PIL.Image import Image

# For each model type, its tower's class and the default of `mrope_section`.
TOWERS = {
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", (16, 24, 24)),
    "qwen3_5": ("Qwen3_5VisionModel", (11, 11, 10)),
    "qwen3_5_moe": ("Qwen3_5MoeVisionModel", (11, 11, 10)),
    "qwen3_vl": ("Qwen3VLVisionModel", (24, 20, 20)),
    "qwen3_vl_moe": ("Qwen3VLMoeVisionModel", (24, 20, 20)),
}
_WINDOWS = "aserve_windows"  # The name of `_attend_in_windows` in transformers.


class QwenVision(Vision):
    prefixes = ("visual.",)
    channel_dim = -1

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        from transformers import AttentionInterface, vision_utils
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        super().__init__(config, processor_config)
        AttentionInterface.register(_WINDOWS, _attend_in_windows)
        kind, tower = config.model_type, config.vision_config
        class_name, sections = TOWERS[kind]
        self._tower_class = getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), class_name)
        self.processor = Qwen2VLImageProcessorPil.from_dict(dict(processor_config))
        self._smart_resize, self._vision_utils = smart_resize, vision_utils
        self.image_token_id = config.image_token_id
        self.max_patches = self.processor.size.longest_edge // tower.patch_size**2
        self.max_tokens = self.max_patches // tower.spatial_merge_size**2
        self.mrope_axes = _mrope_axes(config.text_config, sections, interleaved=kind != "qwen2_5_vl")
        if kind.startswith("qwen3_vl"):
            self.num_levels = 1 + len(tower.deepstack_visual_indexes)

    @property
    def template_ids(self) -> list[int]:
        return [self.config.vision_start_token_id, self.image_token_id, self.config.vision_end_token_id]

    def preprocess(self, image: "Image") -> ProcessedImage:
        """It only resizes. Cutting patches takes the processor 20 ms a megapixel, and a GPU next to nothing."""
        processor, (width, height) = self.processor, image.size
        side, most = processor.patch_size * processor.merge_size, processor.size.longest_edge
        if processor.do_resize:
            height, width = self._smart_resize(height, width, side, processor.size.shortest_edge, most)
        elif width % side or height % side or width * height > most:
            raise ValueError(f"without do_resize, it needs sides in multiples of {side} and at most {most} pixels")
        if (width, height) != image.size:
            image = image.resize((width, height), processor.resample)
        rows, columns = height // side, width // side
        return processed(np.asarray(image), (rows, columns), rows * columns)

    def expansion(self, image: ProcessedImage) -> list[int | str]:
        return [self.image_token_id] * image.num_tokens

    def make_modules(self) -> dict[str, nn.Module]:
        visual = self._tower_class(self.config.vision_config)
        visual.patch_embed.forward = partial(_embed_patches, visual.patch_embed.proj)
        if self.config.model_type == "qwen2_5_vl":
            windowed = copy.copy(visual.config)
            windowed._attn_implementation = _WINDOWS
            for index, block in enumerate(visual.blocks):
                if index not in visual.fullatt_block_indexes:
                    block.attn.config = windowed
        return {"visual": visual}

    def encode(self, modules: Any, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        tower = self.config.vision_config
        (rows, columns), merge, patch = grid, tower.spatial_merge_size, tower.patch_size
        # A token's patches follow one another, and each holds a still image as several equal frames.
        patches = pixels.view(rows, merge, patch, columns, merge, patch, 3, 1).permute(0, 3, 1, 4, 6, 7, 2, 5)
        frames = patches.expand(*patches.shape[:5], tower.temporal_patch_size, -1, -1).flatten(4).flatten(0, 3)
        grid_thw = torch.tensor([[1, rows * merge, columns * merge]], device="cpu")
        geometry = self._geometry(modules.visual, grid_thw, pixels.device)
        output = modules.visual(frames, grid_thw=grid_thw, **geometry, return_dict=True)
        return torch.stack([output.pooler_output, *(output.deepstack_features if self.num_levels > 1 else ())])

    def _geometry(self, visual: Any, grid_thw: Tensor, device: torch.device) -> dict[str, Any]:
        """What the tower would work out on the device and read back, waiting each time for all the work before."""
        utils, merge = self._vision_utils, visual.spatial_merge_size

        def send(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        geometry = {"position_ids": send(utils.get_vision_position_ids(grid_thw, merge))}
        if self.config.model_type == "qwen2_5_vl":
            order, bounds = utils.get_vision_window_index(grid_thw, merge, visual.window_size, visual.patch_size)
            sizes = bounds.diff()
            by_size = sizes.repeat_interleave(sizes // merge**2).argsort(stable=True)
            windows = sorted(Counter(sizes.tolist()).items())
            return dict(geometry, window_index=send(order[by_size]), cu_window_seqlens=bounds[[0, -1]], windows=windows)
        indices, weights = utils.get_vision_interpolation_indices_and_weights(
            grid_thw, visual.num_grid_per_side, visual.interpolation_mode, visual.interpolation_align_corners, merge
        )
        return geometry | {"interp_indices": send(indices), "interp_weights": send(weights)}


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Its kernel covers a whole patch, so it is a matrix product, for which cuDNN need not plan at each new size."""
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias)


def _attend_in_windows(
    module: nn.Module, *qkv: Tensor, windows: list[tuple[int, int]], scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    """One call for each size of window. transformers makes one for each window: 2,800 for an image of a megapixel.

    `qkv` are [1, heads, patches, head_dim], and their patches are in the order of `windows`, each a size and a count.
    """
    outputs, start = [], 0
    for size, count in windows:
        q, k, v = (part[0].narrow(1, start, count * size).unflatten(1, (count, size)).transpose(0, 1) for part in qkv)
        outputs.append(F.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2).flatten(0, 1))
        start += count * size
    return torch.cat(outputs)[None], None


def _mrope_axes(text_config: Any, default_sections: tuple[int, ...], interleaved: bool) -> tuple[int, ...]:
    rope = text_config.rope_parameters
    sections = rope.get("mrope_section", default_sections)
    pairs = int(get_head_dim(text_config) * (rope.get("partial_rotary_factor") or 1.0)) // 2
    if interleaved:
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section must add up to {pairs}")
    return tuple(axis % 3 for axis, size in enumerate(sections) for _ in range(size))
