"""FP8 checkpoints that no kernel of ours multiplies as they are stored. Their weights are converted as they load."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aserve.kernels.launch import cdiv
from aserve.layers.parallel import COLUMNS, ROWS, Shard
from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.unquantized import FLOAT
from aserve.layers.quant.w8a8 import FP8, W8A8Format, scale_factors


@dataclass(frozen=True)
class WidenedFP8(W8A8Format):
    name: str = "fp8"
    dtype: torch.dtype = FP8.dtype
    block: tuple[int | None, int | None] = (None, None)  # The rows and the columns that share a scale; None for all.
    target: WeightFormat = FLOAT

    @property
    def runs_as(self) -> WeightFormat:
        return self.target

    def stored_scale_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        return cdiv(out_features, self.block[0] or out_features), cdiv(in_features, self.block[1] or in_features)

    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        codes, scales = stored[0], scale_factors(stored[1])
        for dim, size in zip((ROWS, COLUMNS), self.block, strict=True):
            if size:
                spans = shard.spans if shard.dim == dim else [range(codes.shape[dim])]
                positions = torch.cat([torch.arange(span.start, span.stop, span.step) for span in spans])
                scales = scales.index_select(dim, (positions // size).to(scales.device))
        return codes.float().mul_(scales)
