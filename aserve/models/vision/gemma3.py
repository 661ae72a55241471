"""Gemma 3: SigLIP on a square of fixed size, and on crops too if the processor is set to pan and scan."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from aserve.messages import ProcessedImage
from aserve.models.vision.base import RAW_PIXELS, Vision, processed

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3Vision(Vision):
    prefixes = ("vision_tower.", "multi_modal_projector.")
    renames: ClassVar[Mapping[str, str]] = {"vision_tower.vision_model.": "vision_tower."}

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
        from transformers.models.siglip.modeling_siglip import SiglipVisionModel

        super().__init__(config, processor_config)
        self._tower_class, self._projector_class = SiglipVisionModel, Gemma3MultiModalProjector
        crops = {
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        }
        self.processor = Gemma3ImageProcessorPil.from_dict({**crops, **processor_config})
        self.image_token_id = config.image_token_id
        self.bidirectional_tokens = config.mm_tokens_per_image
        max_crops = self.processor.pan_and_scan_max_num_crops if self.processor.do_pan_and_scan else 0
        self.max_tokens = (1 + max_crops) * config.mm_tokens_per_image
        self.max_patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2

    @property
    def placeholder_id(self) -> int:
        return self.config.boi_token_id

    def preprocess(self, image: "Image") -> ProcessedImage:
        pixels = np.stack(self.processor(image, **RAW_PIXELS)["pixel_values"])
        return processed(pixels, (1, len(pixels)), self.config.mm_tokens_per_image, len(pixels))

    def expansion(self, image: ProcessedImage) -> list[int | str]:
        config = self.config
        span = ["\n\n", config.boi_token_id, *[self.image_token_id] * image.span_length, config.eoi_token_id, "\n\n"]
        if image.num_spans == 1:
            return span
        crops = [*span, " "] * (image.num_spans - 1)
        return ["Here is the original image ", *span, " and here are some crops to help you see better ", *crops[:-1]]

    def make_modules(self) -> dict[str, nn.Module]:
        tower = self._tower_class(self.config.vision_config)
        return {"vision_tower": tower, "multi_modal_projector": self._projector_class(self.config)}

    def encode(self, modules: Any, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        states = (modules.vision_tower(pixel_values=crop).last_hidden_state for crop in pixels.split(1))
        return torch.cat(list(map(modules.multi_modal_projector, states)), dim=1)
