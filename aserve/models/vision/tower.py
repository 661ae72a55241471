"""transformers' modules for a vision tower, on weights that load like the text model's. Every rank has all of them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from aserve.checkpoint.files import map_weights
from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.loading import check_weights, load_dummy_weights, load_weights
from aserve.checkpoint.tensors import tower_names
from aserve.errors import StartError
from aserve.layers.weights import Param, Source, Tensors, Weights
from aserve.messages import ProcessedImage
from aserve.models.vision.base import Vision
from aserve.models.vision.registry import unusable_tower

# Not cuDNN's, which builds a kernel for each new size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_WARM_UP_SIZE = (224, 224)  # Whole tokens for every Qwen, whose processor may be told not to resize.


class _PatchEmbedding(nn.Conv2d):
    """A convolution whose patches do not overlap, as a matrix product.

    cuDNN would plan for each new number of tiles, and round float32 to TF32.
    """

    def forward(self, input: Tensor) -> Tensor:
        height, width = self.kernel_size
        patches = input.unfold(2, height, height).unfold(3, width, width).movedim(1, 3).flatten(3)
        return F.linear(patches, self.weight.flatten(1), self.bias).movedim(3, 1)


class VisionTower:
    def __init__(self, vision: Vision, device: torch.device, dtype: torch.dtype) -> None:
        """Its weights are allocated, but not loaded."""
        self.vision = vision
        self._device, self._dtype = device, dtype
        try:
            with torch.device("meta"):
                self._modules = nn.ModuleDict(vision.make_modules()).eval().requires_grad_(False)
            self._scale, self._shift = torch.tensor(
                _normalization(vision.processor), dtype=torch.float32, device=device
            )
        except Exception as error:
            raise unusable_tower(error) from error
        for module in self._modules.modules():
            if isinstance(module, nn.Conv2d) and module.stride == module.kernel_size and module.padding == "valid":
                module.__class__ = _PatchEmbedding
        state = {
            name: torch.empty(tensor.shape, dtype=dtype, device=device)
            for name, tensor in self._modules.state_dict().items()
        }
        self._modules.load_state_dict(state, assign=True)
        self.weights = Weights([partial(_params, state)], renames=dict(vision.renames))
        self.weights.ignored_prefixes += [name for name, tensor in state.items() if not tensor.dim()]
        self.weights.nbytes = sum(tensor.nbytes for tensor in state.values())
        self.weights.tensors += state.values()
        if device.type != "meta":
            for module in self._modules.values():
                _fill_derived_buffers(module, device)

    def stored_tensors(self, checkpoint: Checkpoint, load_format: str) -> Tensors:
        tensors = map_weights(checkpoint, load_format)
        if not (names := tower_names(tensors, self.vision.prefixes)):
            raise StartError(f"{checkpoint.name} has no vision weights; pass --language-model-only.")
        return {own: tensors[name] for name, own in names.items()}

    def check(self, tensors: Tensors) -> set[str]:
        return check_weights(self.weights, tensors)

    def load(self, tensors: Tensors) -> None:
        load_weights(self.weights, tensors)

    def load_dummy(self, seed: int) -> None:
        load_dummy_weights(self.weights, self._device, seed)

    def __call__(self, image: ProcessedImage) -> Tensor:
        """[levels, tokens, hidden_size]"""
        host = torch.empty(len(image.pixels), dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
        host.numpy()[:] = np.frombuffer(image.pixels, np.uint8)
        raw = host.to(self._device, non_blocking=True).view(image.shape)
        by_channel = [1] * raw.dim()
        by_channel[self.vision.channel_dim] = 3
        pixels = raw.float().mul_(self._scale.view(by_channel)).add_(self._shift.view(by_channel)).to(self._dtype)
        with sdpa_kernel(_ATTENTION):
            return self.vision.encode(self._modules, pixels, image.grid)

    def warm_up(self) -> None:
        """Also proves that the processor suits the tower, so that no request's image finds out."""
        from PIL import Image

        try:
            image = self.vision.preprocess(Image.new("RGB", _WARM_UP_SIZE))
            if image.num_spans > 1:  # One tile is enough.
                shape = (1, *image.shape[1:])
                image = ProcessedImage(b"", bytes(int(np.prod(shape))), shape, (1, 1), image.span_length)
            expected = (self.vision.num_levels, image.num_tokens, self.vision.config.text_config.hidden_size)
            if (shape := tuple(self(image).shape)) != expected:
                raise ValueError(f"its features have the shape {shape}, but the model needs {expected}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise unusable_tower(error) from error


def _params(state: dict[str, Tensor], tensors: Tensors) -> Iterator[Param]:
    for name, target in state.items():
        if not target.dim() and name in tensors:  # A bound for clipping, which alone may be infinite.
            yield Param((), partial(target.copy_, tensors[name].reshape(())))
        else:
            yield Param((Source(name, tuple(target.shape), target.dtype),), target.copy_)


def _fill_derived_buffers(model: Any, device: torch.device) -> None:
    """Rotary frequencies and the like are in no checkpoint. `from_pretrained` computes them with the same method."""
    for module in model.modules():
        derived = [(name, buffer) for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
        for name, buffer in derived:
            setattr(module, name, torch.empty_like(buffer, device=device))
        if derived:
            model._init_weights(module)


def _normalization(processor: Any) -> tuple[list[float], list[float]]:
    """For each channel, the factor and the summand that do what the processor was told to leave undone."""
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    means, stds = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
    return (factor / stds).tolist(), (-means / stds).tolist()
