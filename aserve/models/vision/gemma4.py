"""Gemma 4: an image keeps its shape within a budget of tokens. The unified models embed pixels without a tower."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from aserve.messages import ProcessedImage
from aserve.models.vision.base import RAW_PIXELS, Vision, processed

if TYPE_CHECKING:
    from PIL.Image import Image


class _Gemma4Images(Vision):
    channel_dim = -1

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        super().__init__(config, processor_config)
        self.processor = Gemma4ImageProcessorPil.from_dict(dict(processor_config))
        self.image_token_id = config.image_token_id
        self.max_tokens = self.processor.max_soft_tokens
        self.max_patches = self.max_tokens * self.processor.pooling_kernel_size**2
        if config.text_config.use_bidirectional_attention == "vision":
            self.bidirectional_tokens = self.max_tokens

    def preprocess(self, image: "Image") -> ProcessedImage:
        output, pooling = self.processor(image, **RAW_PIXELS), self.processor.pooling_kernel_size
        columns, rows = (int(last + 1) // pooling for last in output["image_position_ids"][0].max(0))
        pixels = output["pixel_values"][0][: rows * columns * pooling**2]  # Alone, an image needs no padding.
        return processed(pixels.reshape(len(pixels), -1, 3), (rows, columns), rows * columns)

    def expansion(self, image: ProcessedImage) -> list[int | str]:
        return [self.config.boi_token_id, *[self.image_token_id] * image.num_tokens, self.config.eoi_token_id]

    def _patches(self, pixels: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """A batch of one image: its patches, and each one's column and row."""
        index = torch.arange(len(pixels), device=pixels.device)
        columns = grid[1] * self.processor.pooling_kernel_size
        return pixels.flatten(1)[None], torch.stack([index % columns, index // columns], dim=1)[None]


class Gemma4Vision(_Gemma4Images):
    prefixes = ("vision_tower.", "embed_vision.")

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        super().__init__(config, processor_config)
        self._tower_class, self._embedder_class = Gemma4VisionModel, Gemma4MultimodalEmbedder

    def make_modules(self) -> dict[str, nn.Module]:
        tower, text = self.config.vision_config, self.config.text_config
        return {"vision_tower": self._tower_class(tower), "embed_vision": self._embedder_class(tower, text)}

    def encode(self, modules: Any, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        return modules.embed_vision(modules.vision_tower(*self._patches(pixels, grid)).last_hidden_state)[None]


class Gemma4UnifiedVision(_Gemma4Images):
    prefixes = ("vision_embedder.", "embed_vision.")
    renames: ClassVar[Mapping[str, str]] = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
    }

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        # Its own processor needs torchvision. That one joins each square of patches, which larger patches also do.
        joined = {"patch_size": config.vision_config.model_patch_size, "pooling_kernel_size": 1}
        super().__init__(config, {**processor_config, **joined})
        self._embedder_class = Gemma4UnifiedVisionEmbedder

    def make_modules(self) -> dict[str, nn.Module]:
        return {"embed_vision": self._embedder_class(self.config.vision_config, self.config.text_config)}

    def encode(self, modules: Any, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        output = modules.embed_vision(*self._patches(pixels, grid))
        return getattr(output, "pooler_output", output)

    def patch_bytes(self, itemsize: int) -> int:
        tower = self.config.vision_config
        return 32 * tower.mm_embed_dim + 36 * tower.model_patch_size**2
