"""Integer weights with a scale and a zero point for each group of inputs: `(code - zero) * scale`.

AWQ, GPTQ and compressed-tensors differ only in how they store these.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.launch import cdiv
from aserve.kernels.weight_only.layout import BLOCK_K, LANES, NO_INPUT, PackedWeight, pack_codes, pack_integer_scales
from aserve.layers.parallel import COLUMNS, IndivisibleError, Shard
from aserve.layers.quant.base import Allocate, Matrix
from aserve.layers.quant.weight_only import WeightOnlyFormat, in_pieces, unpack_codes
from aserve.layers.weights import Source, Tensors

MIN_GROUP_SIZE = 16


class _Unpacked(NamedTuple):
    codes: Tensor  # [N, K]
    scales: Tensor  # [N, groups]
    zeros: Tensor  # [N, groups]
    g_idx: Tensor  # [K], each input's group.


@dataclass(frozen=True)
class IntegerFormat(WeightOnlyFormat):
    name: str
    bits: int = 4
    group_size: int | None = 128  # None for a whole row.
    symmetric: bool = True
    act_order: bool = False  # A group's inputs lie scattered.

    g_idx_name: ClassVar[str] = "g_idx"

    @property
    def code_type(self) -> str:
        return f"int{self.bits}"

    @abstractmethod
    def _layout(self, N: int, K: int, groups: int) -> tuple[Source, Source, Source]:
        """The stored codes, scales and zero points."""

    @abstractmethod
    def _read_codes(self, stored: Tensor) -> Tensor:
        """As [N, K]."""

    @abstractmethod
    def _read_zeros(self, stored: Tensor) -> Tensor:
        """As [N or a few more, groups]."""

    def _read_scales(self, stored: Tensor) -> Tensor:
        return stored.T

    def stored_as(self, out_features: int, in_features: int) -> tuple[list[Source], list[Source]]:
        """Symmetric files store zero points in several conventions, or none. They all mean the middle code."""
        codes, scales, zeros = self._layout(out_features, in_features, self._count_groups(in_features))
        needed, optional = [codes, scales], list[Source]()
        (optional if self.symmetric else needed).append(zeros)
        (needed if self.act_order else optional).append(Source(self.g_idx_name, (in_features,), torch.int32))
        return needed, optional

    def check_values(self, module: str, tensors: Tensors, out_features: int, in_features: int) -> None:
        if self.symmetric:
            self._check_symmetric(module, tensors, out_features, in_features)
        self._check_order(module, tensors, in_features)

    def _check_symmetric(self, module: str, tensors: Tensors, out_features: int, in_features: int) -> None:
        *_, source = self._layout(out_features, in_features, self._count_groups(in_features))
        stored = tensors.get(name := module + source.name)
        if stored is None or (stored.shape, stored.dtype) != (source.shape, source.dtype):
            return
        if (zeros := self._read_zeros(stored)[:out_features]).min() != zeros.max():
            raise StartError(
                f"The tensor {name} holds several zero points, but the config says that the weights are symmetric; "
                "correct its sym, symmetric or zero_point."
            )

    def _check_order(self, module: str, tensors: Tensors, in_features: int) -> None:
        g_idx = tensors.get(name := module + self.g_idx_name)
        if g_idx is None or g_idx.shape != (in_features,):
            return
        if (g_idx == (in_order := self._groups_in_order(in_features, g_idx.device))).all():
            return
        if (g_idx.sort().values != in_order).any():
            raise StartError(f"The tensor {name} does not make groups of {self.group_size or in_features} inputs.")
        if not self.act_order:
            raise StartError(f"The tensor {name} is in act-order, but the config's desc_act or actorder denies that.")

    def allocate(self, empty: Allocate, output_sizes: Sequence[int], inputs: int | Shard, *experts: int) -> Matrix:
        inputs, rows = Shard.of(inputs), sum(output_sizes)
        group_size, columns = self._packed_group_size(inputs), inputs.size
        if self.act_order:  # A shard has some inputs of every group, and each such part is padded.
            columns = min(columns + (group_size - 1) * self._count_groups(inputs.whole), inputs.whole)
        blocks = cdiv(columns, BLOCK_K)
        matrix = (
            empty(*experts, blocks, rows, BLOCK_K * self.bits // 16, dtype=torch.int16),
            empty(*experts, blocks * BLOCK_K // group_size, rows, 1, dtype=torch.int32),
        )
        if not self.act_order:
            return matrix
        return (*matrix, empty(*experts, rows // math.gcd(*output_sizes), blocks * BLOCK_K, dtype=torch.int32))

    def can_split_inputs(self, in_features: int) -> bool:
        return not self.act_order and in_features % (self.group_size or 1) == 0

    def check_shard(self, name: str, shard: Shard) -> None:
        if shard.dim == COLUMNS and self._packed_group_size(shard) < MIN_GROUP_SIZE:
            raise IndivisibleError(f"each rank's {shard.size} inputs of {name} are no multiple of {MIN_GROUP_SIZE}")

    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        packed = PackedWeight.of(self.code_type, matrix)
        codes, scales, zeros, g_idx = self._unpack(shard, [tensor.to(packed.codes.device) for tensor in stored])
        if packed.input_order is not None:
            order = _sort_by_group(g_idx, packed.group_size, columns=packed.input_order.shape[-1])
            packed.input_order.copy_(order)
            codes, g_idx = codes[:, order], g_idx[order]
        pack_codes(packed.codes, codes, self.bits)
        groups = g_idx[:: packed.group_size]
        pack_integer_scales(packed.scales, scales[:, groups], zeros[:, groups])

    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        codes, scales, zeros, g_idx = self._unpack(shard, stored)
        return codes.float().sub_(zeros[:, g_idx]).mul_(scales[:, g_idx])

    def quantize(self, matrix: Matrix, weight: Tensor) -> None:
        """Rounds to the nearest code."""
        middle = 1 << self.bits - 1
        for tensors, floats in in_pieces(matrix, weight):
            packed, in_features = PackedWeight.of(self.code_type, tensors), floats.shape[-1]
            groups = F.pad(floats, (0, -in_features % packed.group_size)).unflatten(-1, (-1, packed.group_size))
            scales = groups.abs().amax(-1).clamp(min=1e-20) / (middle - 1)
            codes = (groups / scales[..., None]).round_().add_(middle).to(torch.uint8)
            pack_codes(packed.codes, codes.flatten(-2), self.bits)
            pack_integer_scales(packed.scales, scales, torch.full_like(scales, middle))
            if packed.input_order is not None:
                packed.input_order.fill_(NO_INPUT)[..., :in_features] = torch.arange(in_features, device=weight.device)

    def _unpack(self, shard: Shard, stored: Sequence[Tensor]) -> _Unpacked:
        """From the whole stored tensors, this rank's rows or columns. Every rank keeps the scales of all groups."""
        codes, scales, rest = self._read_codes(stored[0]), self._read_scales(stored[1]), iter(stored[2:])
        if self.symmetric:
            zeros = torch.full_like(scales, 1 << self.bits - 1, dtype=torch.uint8)
        else:
            zeros = self._read_zeros(next(rest))[: len(scales)]
        g_idx = next(rest).long() if self.act_order else self._groups_in_order(codes.shape[1], codes.device)
        if shard.dim == COLUMNS:
            return _Unpacked(shard.select(codes), scales, zeros, shard.select(g_idx))
        return _Unpacked(shard.select(codes[: len(scales)]), shard.select(scales), shard.select(zeros), g_idx)

    def _packed_group_size(self, inputs: Shard) -> int:
        """Where a shard or a kernel's block would cut a group, its scale is repeated for smaller ones."""
        if self.group_size is None:
            return BLOCK_K
        cut = 0 if inputs.size == inputs.whole else LANES if self.act_order else inputs.size
        return math.gcd(BLOCK_K, self.group_size, cut)

    def _count_groups(self, in_features: int) -> int:
        return cdiv(in_features, self.group_size or in_features)

    def _groups_in_order(self, in_features: int, device: torch.device) -> Tensor:
        return torch.arange(in_features, device=device) // (self.group_size or in_features)


def _sort_by_group(g_idx: Tensor, multiple: int, columns: int) -> Tensor:
    """The input for each of `columns`: group after group, each padded with NO_INPUT to a `multiple`."""
    groups, inputs = g_idx.sort(stable=True)
    padding = -groups.bincount() % multiple
    places = torch.arange(len(inputs), device=inputs.device) + (padding.cumsum(0) - padding)[groups]
    return inputs.new_full((columns,), NO_INPUT).index_put_((places,), inputs)


class AWQFormat(IntegerFormat):
    def _layout(self, N: int, K: int, groups: int) -> tuple[Source, Source, Source]:
        return (
            Source("qweight", (K, cdiv(N, 8)), torch.int32),
            Source("scales", (groups, N), torch.float32, is_scale=True),
            Source("qzeros", (groups, cdiv(N, 8)), torch.int32),
        )

    def _read_codes(self, stored: Tensor) -> Tensor:
        """A word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
        return unpack_codes(stored, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T

    def _read_zeros(self, stored: Tensor) -> Tensor:
        return self._read_codes(stored)


@dataclass(frozen=True)
class GPTQFormat(IntegerFormat):
    zeros_less_one: bool = True  # So they are stored, except under the label gptq_v2.

    def _layout(self, N: int, K: int, groups: int) -> tuple[Source, Source, Source]:
        return (
            Source("qweight", (K * self.bits // 32, N), torch.int32),
            Source("scales", (groups, N), torch.float32, is_scale=True),
            Source("qzeros", (groups, cdiv(N * self.bits, 32)), torch.int32),
        )

    def _read_codes(self, stored: Tensor) -> Tensor:
        return unpack_codes(stored.T, self.bits)

    def _read_zeros(self, stored: Tensor) -> Tensor:
        """Writers subtract from the whole word, so that a zero point of 0 borrows from its neighbour."""
        ones = 0x11111111 if self.bits == 4 else 0x01010101
        return unpack_codes(stored + ones * self.zeros_less_one, self.bits).T


class PackQuantizedFormat(IntegerFormat):
    """compressed-tensors' layout. Its signed codes and zero points are stored plus the middle code, which cancels."""

    g_idx_name = "weight_g_idx"

    def _layout(self, N: int, K: int, groups: int) -> tuple[Source, Source, Source]:
        return (
            Source("weight_packed", (N, K * self.bits // 32), torch.int32),
            Source("weight_scale", (N, groups), torch.float32, is_scale=True),
            Source("weight_zero_point", (cdiv(N * self.bits, 32), groups), torch.int32),
        )

    def _read_codes(self, stored: Tensor) -> Tensor:
        return unpack_codes(stored, self.bits)

    def _read_zeros(self, stored: Tensor) -> Tensor:
        return unpack_codes(stored.T, self.bits).T

    def _read_scales(self, stored: Tensor) -> Tensor:
        return stored
