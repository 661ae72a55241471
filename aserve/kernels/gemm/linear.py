"""A projection with the work around it: a norm before, and a bias, a gated activation or a residual after.

Few rows are bound by reading the weights and by launch gaps, so they take one fused kernel. Many rows go to cuBLAS.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import activate, reference_gate, triton_gate
from aserve.kernels.gemm.tiling import Tiling, one_wave
from aserve.kernels.launch import (
    cdiv,
    chip,
    custom_op,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch,
    prefetch_rows,
)
from aserve.kernels.norm import reference_rms_norm, triton_rms_norm

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_SUM_BLOCK = 512
_PREFETCHED = tl.constexpr(512)  # Columns that are sent for while the kernel before still runs.


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + scale * gate(rms_norm(x, norm_weight, eps) @ weight.T + bias)`, less the parts that are not given.

    A residual is consumed: it may be updated in place. `dtype` widens the result of a plain product.
    """
    if not x.is_cuda:
        return reference_fused_linear(x, weight, bias, norm_weight, eps, activation, residual, scale).to(
            dtype or x.dtype
        )
    width = weight.shape[0] // 2 if activation else weight.shape[0]
    out = x.new_empty((x.shape[0], width), dtype=dtype) if residual is None else residual
    triton_fused_linear(out, x, weight, bias, norm_weight, eps, activation, residual is not None, scale)
    return out


def reference_fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    if norm_weight is not None:
        x = reference_rms_norm(x, norm_weight, eps)
    # On many CPUs, BLAS gives few rows only one core. Inductor makes its own choice.
    if _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        y = F.linear(x, weight, bias)
    if activation:
        y = reference_gate(y, activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale)
    return y if scale == 1.0 else y * scale


@custom_op("out")
def triton_fused_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    rows, depth = x.shape
    width = out.shape[1]
    tiling = _tiling(rows, width, depth, activation is not None, weight)
    if norm_weight is not None and rows > 1:
        x, raw = x.new_empty(x.shape), x
        triton_rms_norm(x, raw, norm_weight, eps, False)
    if tiling is None:
        _library_project(out, x, weight, bias, activation, accumulate, scale)
        return
    shape = (width, depth, activation, accumulate, tiling.outputs, tiling.depth)
    options = {"num_warps": tiling.warps, **pdl_options(x.device)}
    programs = cdiv(width, tiling.outputs)
    if rows == 1:
        _project_row[(programs,)](out, x, weight, bias, norm_weight, eps, scale, *shape, tiling.stages, **options)
        return
    sums = x.new_empty((tiling.splits, rows, width), dtype=torch.float32) if tiling.splits > 1 else None
    _project_rows[(cdiv(rows, tiling.rows), programs, tiling.splits)](
        *(out, sums, x, weight, bias, scale, rows, x.stride(0), tiling.rows, tiling.splits, *shape),
        num_stages=tiling.stages,
        **options,
    )
    if sums is not None:
        add_splits(out, sums, bias, accumulate, scale)


def add_splits(out: Tensor, sums: Tensor, bias: Tensor | None, accumulate: bool, scale: float) -> None:
    splits, rows, width = sums.shape
    grid = (cdiv(width, _SUM_BLOCK), rows)
    _add_splits[grid](out, sums, bias, scale, width, splits, accumulate, _SUM_BLOCK, **pdl_options(out.device))


def _tiling(rows: int, width: int, depth: int, gated: bool, weight: Tensor) -> Tiling | None:
    """None where cuBLAS is faster."""
    device = chip(weight.device)
    if rows == 1:
        outputs = 2 if gated else 4
        if depth >= 4096:
            return Tiling(1, outputs, 2048, warps=8, stages=1)
        return Tiling(1, outputs, min(max(next_power_of_2(depth), 8), 1024), warps=4, stages=1 if gated else 2)
    if rows > (128 if device.capability == 90 else 64) or weight.element_size() > 2:
        return None
    if rows <= 64:
        tile = Tiling(32 if rows <= 32 else 64, 64, 128, warps=4, stages=6 if device.shared_bytes >= 200 << 10 else 3)
        tiling: Tiling | None = tile.filling(rows, width, 2 * depth, device)
    else:
        tiling = one_wave(128, len(weight), depth, 2, device)
    if not gated:
        return tiling
    tiling = tiling or Tiling(128, 128, 64, warps=8, stages=6)  # As fast as cuBLAS, and it spares the gate's kernel.
    return tiling._replace(outputs=tiling.outputs // 2, splits=1)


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
def weight_rows(first: tl.tensor, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The rows for a tile of outputs; if gated, each gate row beside its up row. Rows past the end repeat the last."""
    if GATED:
        pair = tl.arange(0, 2 * OUTPUTS)
        return tl.minimum(first + pair // 2, WIDTH - 1) + pair % 2 * WIDTH
    else:
        return tl.minimum(first + tl.arange(0, OUTPUTS), WIDTH - 1)


@triton.jit
def _add_neighbours(values: tl.tensor) -> tl.tensor:
    """Sums the eight columns that one thread has loaded, which spares registers and costs no exchange."""
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8)), 2)


@triton.jit
def _project_row(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = weight_rows(tl.program_id(0) * OUTPUTS, WIDTH, OUTPUTS, ACTIVATION is not None)
    column = tl.arange(0, BLOCK)[None, :]
    weights = weight + source.to(tl.int64)[:, None] * DEPTH + column
    early: tl.tuple = ()
    for start in tl.static_range(0, min(DEPTH, EARLY * BLOCK), BLOCK):
        early += (tl.load(weights + start, column < DEPTH - start, 0.0, eviction_policy="evict_first"),)
    if PDL and norm_weight is not None:  # noqa: SIM102
        if tl.program_id(0) == 0:
            prefetch(norm_weight + tl.minimum(tl.arange(0, triton.next_power_of_2(DEPTH // 32 + 1)) * 32, DEPTH - 1))
    pdl_wait(PDL)

    residual = tl.load(out + output, output < WIDTH, 0.0).to(tl.float32) if ACCUMULATE else 0.0
    products = tl.zeros((source.shape[0], BLOCK // 8), tl.float32)
    squares = tl.zeros((1, BLOCK // 8), tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        inside = column < DEPTH - start
        if start < EARLY * BLOCK:
            tile = early[start // BLOCK]
        else:
            tile = tl.load(weights + start, inside, 0.0, eviction_policy="evict_first")
        value = tl.load(x + start + column, inside, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += _add_neighbours(value * value)
            value *= tl.load(norm_weight + start + column, inside, 0.0)
        products += _add_neighbours(tile.to(tl.float32) * value)
    if norm_weight is not None:  # The norm's divisor is one number, so it can wait until after the product.
        y = tl.sum(products, 1) * tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)
    else:
        y = tl.sum(products, 1)
    if bias is not None:
        y += tl.load(bias + source).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (OUTPUTS, 2)))
        y = activate(gate, ACTIVATION) * up
    tl.store(out + output, y * scale + residual, output < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _project_rows(
    out: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: float,
    rows: int,
    x_stride: int,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = weight_rows(tl.program_id(1) * OUTPUTS, WIDTH, OUTPUTS, ACTIVATION is not None)
    starts = weight + source.to(tl.int64) * DEPTH
    blocks = (DEPTH + BLOCK - 1) // BLOCK
    first, last = tl.program_id(2) * blocks // SPLITS, (tl.program_id(2) + 1) * blocks // SPLITS
    if PDL:
        prefetch_rows(starts + tl.maximum(tl.minimum(first * BLOCK, DEPTH - _PREFETCHED), 0), min(_PREFETCHED, DEPTH))
    pdl_wait(PDL)

    # The weights are the left operand, whose tile may be tall; the few rows fit the narrow right one.
    column = tl.arange(0, BLOCK)
    weights = starts[:, None] + column[None, :]
    values = x + row[None, :] * x_stride + column[:, None]
    real = (row < rows)[None, :]  # Repeating the last row instead would have all programs queue for its lines in L2.
    y = tl.zeros((source.shape[0], ROWS), tl.float32)
    for block in range(first, last):
        start = block * BLOCK
        inside = (column < DEPTH - start) | (DEPTH % BLOCK == 0)
        tile = tl.load(weights + start, inside[None, :], 0.0, eviction_policy="evict_first")
        y = tl.dot(tile, tl.load(values + start, inside[:, None] & real, 0.0), y)
    y = tl.trans(y)
    places = row[:, None] * WIDTH + output[None, :]
    wanted = (row < rows)[:, None] & (output < WIDTH)[None, :]
    if SPLITS > 1:
        tl.store(sums + tl.program_id(2) * rows * WIDTH + places, y, wanted)
    else:
        if bias is not None:
            y += tl.load(bias + source).to(tl.float32)[None, :]
        if ACTIVATION is not None:
            gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS, 2)))
            y = activate(gate, ACTIVATION) * up
        store_result(out + places, y * scale, wanted, ACCUMULATE)


@triton.jit
def _add_splits(
    out: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = tl.program_id(1) * WIDTH + output
    y = tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + output, output < WIDTH, 0.0).to(tl.float32)
    pdl_wait(PDL)
    for split in tl.static_range(SPLITS):
        y += tl.load(sums + split * tl.num_programs(1) * WIDTH + places, output < WIDTH, 0.0)
    store_result(out + places, y * scale, output < WIDTH, ACCUMULATE)


@triton.jit
def store_result(targets: tl.tensor, y: tl.tensor, wanted: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        y += tl.load(targets, wanted, 0.0).to(tl.float32)
    tl.store(targets, y, wanted)
