"""NVFP4 as weight-only: e2m1 codes, an FP8 scale for each 16 inputs, and a float32 one for the matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.launch import cdiv
from aserve.kernels.moe.mxfp4 import E2M1, e2m1_values, nearest_e2m1
from aserve.kernels.weight_only.layout import BLOCK_K, LANES, NVFP4_GROUP, pack_codes, pack_nvfp4_scales
from aserve.layers.parallel import COLUMNS, IndivisibleError, Shard
from aserve.layers.quant.base import Allocate, Matrix
from aserve.layers.quant.weight_only import WeightOnlyFormat, in_pieces, unpack_codes
from aserve.layers.weights import Source, Tensors

_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class NVFP4Format(WeightOnlyFormat):
    codes_name: str
    global_scale_name: str
    divides: bool  # By the global scale, instead of multiplying.
    name: str = "nvfp4"

    @property
    def code_type(self) -> str:
        return "nvfp4"

    def stored_as(self, out_features: int, in_features: int) -> tuple[list[Source], list[Source]]:
        return [
            Source(self.codes_name, (out_features, in_features // 2), torch.uint8),
            Source("weight_scale", (out_features, in_features // NVFP4_GROUP), _FP8, is_scale=True),
            Source(self.global_scale_name, (1, 1), torch.float32, is_scale=True),
        ], []

    def check_values(self, module: str, tensors: Tensors, out_features: int, in_features: int) -> None:
        if (scales := tensors.get(name := f"{module}weight_scale")) is not None and (scales.float() < 0).any():
            raise StartError(f"The scale {name} holds a negative number, which NVFP4 does not allow.")
        scale = tensors.get(name := module + self.global_scale_name)
        if self.divides and scale is not None and not scale.all():
            raise StartError(f"The scale {name} is zero, but the weights are divided by it.")

    def allocate(self, empty: Allocate, output_sizes: Sequence[int], inputs: int | Shard, *experts: int) -> Matrix:
        blocks, rows = cdiv(Shard.of(inputs).size, BLOCK_K), sum(output_sizes)
        return (
            empty(*experts, blocks, rows, LANES, dtype=torch.int16),
            empty(*experts, blocks * BLOCK_K // NVFP4_GROUP // 4, rows, 1, dtype=torch.int32),
            empty(*experts, rows, 1, dtype=torch.float32),
        )

    def can_split_inputs(self, in_features: int) -> bool:
        return in_features % NVFP4_GROUP == 0

    def check_shard(self, name: str, shard: Shard) -> None:
        if shard.dim == COLUMNS and shard.size < shard.whole and not self.can_split_inputs(shard.size):
            raise IndivisibleError(f"each rank's {shard.size} inputs of {name} are no multiple of {NVFP4_GROUP}")

    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        self._pack(matrix, *self._unpack(shard, [tensor.to(matrix[0].device) for tensor in stored]))

    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        codes, scales, global_scale = self._unpack(shard, stored)
        return e2m1_values(codes).mul_((scales.float() * global_scale).repeat_interleave(NVFP4_GROUP, 1))

    def quantize(self, matrix: Matrix, weight: Tensor) -> None:
        """Rounds to the nearest code."""
        for tensors, floats in in_pieces(matrix, weight):
            groups = floats.unflatten(-1, (-1, NVFP4_GROUP))
            exact = groups.abs().amax(-1) / E2M1[-1]
            global_scale = exact.amax((-2, -1), keepdim=True).clamp(min=1e-20) / torch.finfo(_FP8).max
            scales = (exact / global_scale).to(_FP8)
            codes = nearest_e2m1(groups / (scales.float() * global_scale).clamp(min=1e-30)[..., None])
            self._pack(tensors, codes.flatten(-2), scales, global_scale)

    def _unpack(self, shard: Shard, stored: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's codes and scales, and the factor for all of them."""
        words, scales, global_scale = stored
        of_scales = shard.in_blocks(NVFP4_GROUP) if shard.dim == COLUMNS else shard
        return (
            shard.select(unpack_codes(words, 4)),
            of_scales.select(scales.view(torch.uint8)).view(_FP8),
            global_scale.float().reciprocal() if self.divides else global_scale.float(),
        )

    def _pack(self, matrix: Sequence[Tensor], codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
        pack_codes(matrix[0], codes, 4)
        pack_nvfp4_scales(matrix[1], scales)
        matrix[2].copy_(global_scale)


MODELOPT_NVFP4 = NVFP4Format("weight", "weight_scale_2", divides=False)
COMPRESSED_NVFP4 = NVFP4Format("weight_packed", "weight_global_scale", divides=True)
