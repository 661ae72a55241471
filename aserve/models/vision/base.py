"""What a family of vision-language models must say about its images."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from aserve.messages import ProcessedImage

if TYPE_CHECKING:
    from PIL.Image import Image

RAW_PIXELS = {"do_convert_rgb": False, "do_rescale": False, "do_normalize": False}
"""For an image processor. The tower normalises on the device, so that pixels travel in a quarter of the bytes."""


class Vision(ABC):
    """It holds no weights, and the event loop's workers and the engine thread share it.

    A subclass imports from transformers in its constructor, so that nothing is imported for a model without a tower,
    and so that no two threads import the same modules at once.
    """

    prefixes: ClassVar[tuple[str, ...]]  # Of the tower's stored tensors.
    renames: ClassVar[Mapping[str, str]] = {}  # From other spellings of parts of their names.
    channel_dim: ClassVar[int] = 1  # In `ProcessedImage.shape`.

    processor: Any  # transformers' image processor, on Pillow.
    image_token_id: int  # The token in whose place the model sees a feature.
    max_tokens: int  # Of one image.
    max_patches: int  # The most that the tower takes in one call.
    bidirectional_tokens: int = 0  # The longest span whose tokens attend both ways, if any do.
    mrope_axes: tuple[int, ...] = ()  # For each rotary pair, whether it turns with time (0), row (1) or column (2).
    num_levels: int = 1  # Of features: the input embeddings, and DeepStack's.

    def __init__(self, config: Any, processor_config: Mapping[str, Any]) -> None:
        """`config` is the whole wrapper's."""
        self.config = config

    @property
    def placeholder_id(self) -> int:
        """The token that stands for a whole image in a prompt, until `expansion` replaces it."""
        return self.image_token_id

    @property
    def template_ids(self) -> list[int]:
        """What the model's own chat template writes for an image."""
        return [self.placeholder_id]

    @abstractmethod
    def preprocess(self, image: "Image") -> ProcessedImage:
        """`image` is in RGB. A size that the model cannot take raises ValueError."""

    @abstractmethod
    def expansion(self, image: ProcessedImage) -> list[int | str]:
        """The tokens and pieces of text that replace the placeholder."""

    @abstractmethod
    def make_modules(self) -> dict[str, nn.Module]:
        """transformers' modules, by the names under which they are stored."""

    @abstractmethod
    def encode(self, modules: Any, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        """From normalised pixels to [levels, tokens, hidden_size]."""

    def patch_bytes(self, itemsize: int) -> int:
        """A bound on the activations for each patch, whose peak is in the MLP or in RoPE's float32 copies."""
        tower = self.config.vision_config
        hidden, mlp = tower.hidden_size, tower.intermediate_size
        return max((8 * itemsize + 32) * hidden, itemsize * (3 * mlp + 4 * hidden)) + 36 * tower.patch_size**2


def processed(pixels: NDArray[Any], grid: tuple[int, int], span_length: int, num_spans: int = 1) -> ProcessedImage:
    data = pixels.astype(np.uint8, copy=False).tobytes()
    key = sha256(repr((pixels.shape, grid)).encode())
    key.update(data)
    return ProcessedImage(key.digest(), data, pixels.shape, grid, span_length, num_spans)
