"""A projection with the work around it: a norm before, and a bias, a gated activation or a residual after.

Few rows are bound by reading the weights and by launch gaps, so they take one fused kernel. Many rows go to cuBLAS.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import activate, reference_gate, triton_gate
from aserve.kernels.launch import await_inputs, ceil_div, chained, chip, opaque, power_of_two, prefetch, release_next
from aserve.kernels.norm import reference_rms_norm, triton_rms_norm


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1
    prefetched: int = 0  # Leading columns of each weight row that are sent for while the previous kernel runs.


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gain: Tensor | None = None,
    eps: float = 0.0,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + scale * gate(rms_norm(x, gain, eps) @ weight.T + bias)`, less the parts that are not given.

    A residual is consumed: it may be updated in place. `dtype` widens the result of a plain product.
    """
    if not x.is_cuda:
        return reference_project(x, weight, bias, gain, eps, activation, residual, scale).to(dtype or x.dtype)
    width = weight.shape[0] // 2 if activation else weight.shape[0]
    out = x.new_empty((x.shape[0], width), dtype=dtype) if residual is None else residual
    triton_project(out, x, weight, bias, gain, eps, activation, residual is not None, scale)
    return out


def reference_project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    y = F.linear(x if gain is None else reference_rms_norm(x, gain, eps), weight, bias)
    if activation:
        y = reference_gate(y, activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale)
    return y if scale == 1.0 else y * scale


@opaque("out")
def triton_project(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    rows, depth = x.shape
    width = out.shape[1]
    tiling = _tiling(rows, width, depth, activation is not None, weight)
    if gain is not None and rows > 1:
        x, raw = x.new_empty(x.shape), x
        triton_rms_norm(x, raw, gain, eps, False)
    if tiling is None:
        _library_project(out, x, weight, bias, activation, accumulate, scale)
        return
    shape = (width, depth, activation, accumulate, tiling.outputs, tiling.depth, tiling.prefetched)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, **chained(x.device)}
    programs = ceil_div(width, tiling.outputs)
    if rows == 1:
        _project_row[(programs,)](out, x, weight, bias, gain, eps, scale, *shape, **options)
    else:
        grid = (ceil_div(rows, tiling.rows), programs)
        _project_rows[grid](out, x, weight, bias, scale, rows, x.stride(0), tiling.rows, *shape, **options)


def _tiling(rows: int, width: int, depth: int, gated: bool, weight: Tensor) -> Tiling | None:
    """None where cuBLAS is faster."""
    if rows == 1:
        return Tiling(1, 2, min(power_of_two(depth), 1024), warps=4)
    if rows > 32 or weight.element_size() > 2:
        return None
    outputs = 16 if width < 24 * chip(weight.device).processors else 32
    return Tiling(max(power_of_two(rows), 16), outputs, 128, warps=4, stages=4)


def _library_project(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, accumulate: bool, scale: float
) -> None:
    if activation:
        triton_gate(out, F.linear(x, weight, bias), activation)
    elif accumulate:
        out.addmm_(x, weight.T, alpha=scale)
        if bias is not None:
            out.add_(bias, alpha=scale)
    else:
        if bias is not None:
            torch.addmm(bias, x, weight.T, out=out)
        elif out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out.dtype, out=out)
        if scale != 1.0:
            out.mul_(scale)


@triton.jit
def _prefetch_rows(starts: tl.tensor, DEPTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    prefetch(starts[:, None] + tl.minimum(tl.arange(0, COLUMNS // 64) * 64, DEPTH - 1)[None, :])


@triton.jit
def _project_row(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PREFETCHED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = tl.minimum(output, WIDTH - 1)
    if ACTIVATION is not None:  # Each gate row beside its up row.
        pair = tl.arange(0, 2 * OUTPUTS)
        source = tl.minimum(tl.program_id(0) * OUTPUTS + pair // 2, WIDTH - 1) + pair % 2 * WIDTH
    starts = weight + source.to(tl.int64) * DEPTH
    column = tl.arange(0, BLOCK)[None, :]
    tile = tl.load(starts[:, None] + column, column < DEPTH, 0.0, eviction_policy="evict_first")
    if CHAINED and PREFETCHED > 0 and DEPTH > BLOCK:
        _prefetch_rows(starts + BLOCK, DEPTH - BLOCK, PREFETCHED)
    await_inputs(CHAINED)

    products = tl.zeros(tile.shape, tl.float32)
    squares = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        inside = column < DEPTH - start
        if start > 0:
            tile = tl.load(starts[:, None] + start + column, inside, 0.0, eviction_policy="evict_first")
        value = tl.load(x + start + column, inside, 0.0).to(tl.float32)
        if gain is not None:
            squares += value * value
            value *= tl.load(gain + start + column, inside, 0.0)
        products += tile.to(tl.float32) * value
    y = tl.sum(products, 1)
    if gain is not None:  # The norm's divisor is one number, so it can wait until after the product.
        y *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    if bias is not None:
        y += tl.load(bias + source).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (OUTPUTS, 2)))
        y = activate(gate, ACTIVATION) * up
    y *= scale
    if ACCUMULATE:
        y += tl.load(out + output, output < WIDTH, 0.0).to(tl.float32)
    tl.store(out + output, y, output < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _project_rows(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: float,
    rows: int,
    x_stride: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PREFETCHED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = tl.minimum(output, WIDTH - 1)
    if ACTIVATION is not None:
        pair = tl.arange(0, 2 * OUTPUTS)
        source = tl.minimum(tl.program_id(1) * OUTPUTS + pair // 2, WIDTH - 1) + pair % 2 * WIDTH
    starts = weight + source.to(tl.int64) * DEPTH
    if CHAINED and PREFETCHED > 0:
        _prefetch_rows(starts, DEPTH, PREFETCHED)
    await_inputs(CHAINED)

    # The weights are the left operand, whose tile may be tall; the few rows fit the narrow right one.
    column = tl.arange(0, BLOCK)
    weights = starts[:, None] + column[None, :]
    values = x + tl.minimum(row, rows - 1)[None, :] * x_stride + column[:, None]
    y = tl.zeros((source.shape[0], ROWS), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        inside = (column < DEPTH - start) | (DEPTH % BLOCK == 0)
        tile = tl.load(weights + start, inside[None, :], 0.0, eviction_policy="evict_first")
        y = tl.dot(tile, tl.load(values + start, inside[:, None], 0.0), y)
    y = tl.trans(y)
    if bias is not None:
        y += tl.load(bias + source).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS, 2)))
        y = activate(gate, ACTIVATION) * up
    y *= scale
    targets = out + row[:, None] * WIDTH + output[None, :]
    wanted = (row < rows)[:, None] & (output < WIDTH)[None, :]
    if ACCUMULATE:
        y += tl.load(targets, wanted, 0.0).to(tl.float32)
    tl.store(targets, y, wanted)
