"""Reads the matrices of linears and experts, in float or in the checkpoint's 8-bit format."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.gemm.quantize import SCALE_BLOCK, dequantize, reference_quantize
from aserve.kernels.launch import cdiv
from aserve.layers.parallel import COLUMNS, ROWS, IndivisibleError, Shard
from aserve.layers.quant.formats import WeightFormat
from aserve.layers.scope import Scope

_CONVERTED_AT_ONCE = 1 << 25  # Elements; converting takes a few float32 copies of them.


class Matrix(NamedTuple):
    values: Tensor  # [..., rows, depth]
    scales: Tensor | None = None  # [..., runs of rows, groups of columns]; None for float values.

    def select(self, index: int | slice) -> "Matrix":
        """Some experts of a stack."""
        return Matrix(self.values[index], None if self.scales is None else self.scales[index])

    def split(self, heights: Sequence[int]) -> list["Matrix"]:
        parts = self.values.split(list(heights), -2)
        if self.scales is None:
            return [Matrix(part) for part in parts]
        run = self.values.shape[-2] // self.scales.shape[-2]
        return list(map(Matrix, parts, self.scales.split([height // run for height in heights], -2)))


def common_format(scope: Scope, names: Iterable[str]) -> WeightFormat | None:
    """For matrices that share one product. If any of them is float, they all become so."""
    quantization = scope.quantization
    if quantization and all(_scale_name(scope, name) or quantization.converts(scope.prefix + name) for name in names):
        return quantization.format
    return None


def empty_matrix(scope: Scope, format: WeightFormat | None, heights: Sequence[int], depth: int, *stack: int) -> Matrix:
    if format is None:
        return Matrix(scope.empty(*stack, sum(heights), depth))
    values = scope.empty(*stack, sum(heights), depth, dtype=format.dtype)
    return Matrix(values, scope.empty(*stack, *format.scale_shape(heights, depth), dtype=torch.float32))


def read_float(scope: Scope, name: str, rows: int | Shard, depth: int) -> Tensor:
    """For a matrix that no 8-bit kernel takes, however it is stored."""
    cut = Shard.of(rows)
    matrix = empty_matrix(scope, None, [cut.size], depth)
    read_matrix(scope, name, matrix, cut)
    return matrix.values


def read_matrix(scope: Scope, name: str, out: Matrix, cut: Shard) -> None:
    scale_name = _scale_name(scope, name)
    if cut.dim == COLUMNS and cut.size < cut.whole and (scale_name or out.scales is not None):
        assert scope.quantization
        if scope.quantization.format.blocked and cut.size % SCALE_BLOCK:
            raise IndivisibleError(
                f"each rank's {cut.size} columns of {scope.prefix}{name} split its FP8 blocks of {SCALE_BLOCK}"
            )
    if out.scales is None and scale_name is None:
        scope.read_into(name, out.values, cut)
    elif out.scales is None:
        assert scope.quantization
        *stack, rows, depth = out.values.shape
        heights = [1] * rows if cut.dim == ROWS and rows < cut.whole else [rows]  # The cut may begin inside a block.
        stored = empty_matrix(scope, scope.quantization.format, heights, depth, *stack)
        read_matrix(scope, name, stored, cut)
        assert stored.scales is not None
        out.values.copy_(dequantize(stored.values, stored.scales))
    elif scope.device.type == "meta":
        scope.read_into(name, out.values)
        scope.read_into(f"{name}_scale", out.scales)
    elif scale_name:
        scope.read_into(name, out.values, cut)
        _read_scales(scope, scale_name, out.values.shape[-2], out.scales, cut)
    else:
        _convert(scope.read(name, *out.values.shape, cut=cut), out.values, out.scales)
        if out.values.is_cuda and out.values.numel() >= _CONVERTED_AT_ONCE:
            torch.cuda.empty_cache()  # Later weights would settle in the float copy's memory, and waste the rest of it.


def _scale_name(scope: Scope, name: str) -> str | None:
    """Both spellings hold a factor, despite the "inv"."""
    if scope.quantization is None:
        return None
    return next(filter(scope.has, (f"{name}_scale", f"{name}_scale_inv")), None)


def _read_scales(scope: Scope, name: str, rows: int, out: Tensor, cut: Shard) -> None:
    assert scope.quantization
    *stack, runs, groups = out.shape
    if scope.quantization.format.blocked:
        spans, whole, across = cut.spans, cut.whole, None
        if cut.dim == COLUMNS:
            first = cut.spans[0].start // SCALE_BLOCK
            spans, whole = (range(rows),), rows
            across = Shard(cdiv(cut.whole, SCALE_BLOCK), (range(first, first + groups),), COLUMNS)
        blocks = scope.read(name, *stack, cdiv(whole, SCALE_BLOCK), groups, dtype=torch.float32, cut=across)
        out.copy_(blocks[..., [row // SCALE_BLOCK for span in spans for row in span[:: rows // runs]], :])
    elif scope.quantization.per_tensor:
        out.copy_(scope.read(name, *stack, 1, 1, dtype=torch.float32))
    else:  # Ranks that split a row all take its scale.
        scope.read_into(name, out, cut if cut.dim == ROWS else None)


def _convert(source: Tensor, codes: Tensor, scales: Tensor) -> None:
    if source.dim() > 2:
        for expert in zip(source, codes, scales, strict=True):
            _convert(*expert)
        return
    (rows, depth), (runs, groups) = source.shape, scales.shape
    run = rows // runs
    step = max(_CONVERTED_AT_ONCE // (run * depth), 1)
    for first in range(0, runs, step):
        part = slice(first * run, (first + step) * run)
        codes[part], scales[first : first + step] = reference_quantize(source[part], codes.dtype, groups, run=run)
