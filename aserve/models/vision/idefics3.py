"""SmolVLM and Idefics3: an image is cut into tiles, and followed by a tile of the whole."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from aserve.messages import ProcessedImage
from aserve.models.vision.base import RAW_PIXELS, Vision, processed

if TYPE_CHECKING:
    from PIL.Image import Image

_EDGE = "<fake_token_around_image>"
_TILES_PER_CALL = 17  # All of an image of the usual size.


class Idefics3Vision(Vision):
    prefixes = ("vision_model.", "connector.")

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        super().__init__(config, processor_config)
        self._tower_class, self._connector_class = Idefics3VisionTransformer, Idefics3Connector
        self.processor = processor = Idefics3ImageProcessorPil.from_dict(dict(processor_config))
        self.image_token_id = config.image_token_id
        tile_size = processor.max_image_size["longest_edge"]
        tile_patches = (tile_size // config.vision_config.patch_size) ** 2
        self._tile_tokens = tile_patches // config.scale_factor**2
        tiles_per_side = -(-processor.size.longest_edge // tile_size) if processor.do_image_splitting else 0
        self.max_tokens = (tiles_per_side**2 + 1) * self._tile_tokens
        self.max_patches = min(tiles_per_side**2 + 1, _TILES_PER_CALL) * tile_patches

    def preprocess(self, image: "Image") -> ProcessedImage:
        output = self.processor(image, do_pad=False, return_row_col_info=True, **RAW_PIXELS)
        pixels = np.stack(output["pixel_values"][0])
        return processed(pixels, (output["rows"][0][0], output["cols"][0][0]), self._tile_tokens, len(pixels))

    def expansion(self, image: ProcessedImage) -> list[int | str]:
        (rows, columns), span = image.grid, [self.image_token_id] * image.span_length
        pieces: list[int | str] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [f"{_EDGE}<row_{row}_col_{column}>", *span]
            pieces.append("\n" if row < rows else "\n\n")
        return [*pieces, f"{_EDGE}<global-img>", *span, _EDGE]

    def make_modules(self) -> dict[str, nn.Module]:
        tower = self._tower_class(self.config.vision_config)
        return {"vision_model": tower, "connector": self._connector_class(self.config)}

    def encode(self, modules: Any, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        states = (modules.vision_model(tiles).last_hidden_state for tiles in pixels.split(_TILES_PER_CALL))
        return torch.cat(list(map(modules.connector, states))).flatten(0, 1)[None]
