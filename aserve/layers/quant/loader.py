"""Loads a matrix from the format in which a checkpoint stores it into the format in which it runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from aserve.layers.parallel import Shard
from aserve.layers.quant.base import Matrix, WeightFormat
from aserve.layers.quant.scheme import Quantization
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.weights import Param, Source, Tensors


@dataclass(frozen=True)
class MatrixLoader:
    """For the matrices below one prefix. Unlike a `Scope`, declarations may keep it."""

    prefix: str
    quantization: Quantization
    dtype: torch.dtype
    device: torch.device

    def common_format(self, names: Iterable[str]) -> WeightFormat:
        """For matrices that share one product. If their formats differ, they all run in float."""
        formats = {self.quantization.format_for(self.prefix + name).runs_as for name in names}
        return formats.pop() if len(formats) == 1 else FLOAT

    def source(self, name: str, shape: tuple[int, ...], shard: Shard) -> Source:
        """A weight as a float checkpoint stores it."""
        return Source(self.prefix + name, shape, self.dtype, shard)

    def param(self, tensors: Tensors, weight: Source, format: WeightFormat, matrix: Matrix) -> Param:
        stored_format, sources, shard = self._find(tensors, weight)
        if stored_format == format:
            return Param(sources, lambda *stored: format.copy(matrix, shard, stored))
        return self.float_param(tensors, weight, lambda values: format.quantize(matrix, values))

    def float_param(self, tensors: Tensors, weight: Source, write: Callable[[Tensor], object]) -> Param:
        """`write` gets this rank's shard on the device, in the model's dtype, however it is stored."""
        stored_format, sources, shard = self._find(tensors, weight)

        def dequantize(*stored: Tensor) -> None:
            write(stored_format.dequantize(shard, [tensor.to(self.device) for tensor in stored]).to(self.dtype))

        return Param(sources, dequantize)

    def _find(self, tensors: Tensors, weight: Source) -> tuple[WeightFormat, tuple[Source, ...], Shard]:
        assert weight.shard is not None
        format = self.quantization.format_for(weight.name)
        sources = format.sources(tensors, weight)
        if sources is None:
            return FLOAT, (weight,), weight.shard
        format.check_shard(weight.name, weight.shard)
        return format, sources, weight.shard
