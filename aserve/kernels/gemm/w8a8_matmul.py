"""Products of 8-bit activations and 8-bit weights, for linears and experts alike.

An operand is a pair of codes and scales. Activations have scales [rows, groups]. Weights [..., width, depth] have
scales [..., runs, groups], each for an equal run of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.gemm.linear import add_splits, store_result
from aserve.kernels.gemm.quantize import SCALE_BLOCK, for_kernel, has_fp8, widen
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import (
    cdiv,
    interpreting,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch,
)
from aserve.kernels.moe.experts import find_members

Operand = tuple[Tensor, Tensor]

_GROUP = tl.constexpr(SCALE_BLOCK)
_PREFETCHED = tl.constexpr(1024)  # Columns that are sent for while the kernel before still runs.
_UNWIDEN = tl.constexpr(256.0 * 256.0)  # Undoes what `widen` does to both factors.


def multiply_row(
    out: Tensor,
    x: Operand,
    weight: Operand,
    bias: Tensor | None,
    accumulate: bool,
    scale: float,
    tiling: Tiling,
    chosen: Tensor | None = None,
) -> None:
    """One row, or with `chosen` one for each expert that it names. The depth must be a multiple of 16."""
    width = out.shape[1]
    integer = weight[0].dtype == torch.int8
    _multiply_row[(cdiv(width, tiling.outputs), len(out))](
        *(out, x[0].view(torch.int32), x[1], weight[0].view(torch.int32), weight[1], bias, chosen, scale),
        *(len(x[0]) > 1, *_shape(weight), accumulate, tiling.outputs, tiling.depth // 4, tiling.stages),
        *(integer, not interpreting() if integer else has_fp8(out.device)),
        num_warps=tiling.warps,
        **pdl_options(out.device),
    )


def multiply_rows(
    out: Tensor, x: Operand, weight: Operand, bias: Tensor | None, accumulate: bool, scale: float, tiling: Tiling
) -> None:
    rows, width = out.shape
    sums = out.new_empty((tiling.splits, rows, width), dtype=torch.float32) if tiling.splits > 1 else None
    _multiply_rows[(cdiv(rows, tiling.rows), cdiv(width, tiling.outputs), tiling.splits)](
        *(out, sums, for_kernel(x[0]), x[1], for_kernel(weight[0]), weight[1], bias, scale, rows),
        *(*_shape(weight), accumulate, tiling.splits, *_tile(weight, tiling)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(out.device),
    )
    if sums is not None:
        add_splits(out, sums, bias, accumulate, scale)


def multiply_groups(out: Tensor, x: Operand, weight: Operand, members: Tensor, counts: Tensor, tiling: Tiling) -> None:
    """`out` has a row for each slot of each token; `x` has that too, or else one for each token."""
    (pairs, width), (experts, tokens) = out.shape, members.shape
    tiles = min(pairs // tiling.rows + experts, pairs)  # Each expert may leave one tile partly filled.
    _multiply_groups[(tiles * cdiv(width, tiling.outputs),)](
        *(out, for_kernel(x[0]), x[1], for_kernel(weight[0]), weight[1], members, counts, tokens),
        *(pairs // len(x[0]), experts, next_power_of_2(experts), *_shape(weight), *_tile(weight, tiling)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(out.device),
    )


def _shape(weight: Operand) -> tuple[int, int, int, int]:
    (width, depth), (runs, groups) = weight[0].shape[-2:], weight[1].shape[-2:]
    return width, depth, width // runs, groups


def _tile(weight: Operand, tiling: Tiling) -> tuple[int, int, int]:
    return tiling.rows, tiling.outputs, tiling.depth if weight[1].shape[-1] == 1 else SCALE_BLOCK


@triton.jit
def _unpack_fp8(words: tl.tensor, NATIVE: tl.constexpr) -> tl.tuple:
    if NATIVE:
        return tl.inline_asm_elementwise(
            """{
            .reg .b16 a, b, c, d; .reg .b32 low, high;
            mov.b32 {a, b}, $4; cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
            mov.b32 {a, b}, low; mov.b32 {c, d}, high;
            cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
            }""",
            "=f,=f,=f,=f,r",
            [words],
            dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    else:
        numbers: tl.tuple = ()
        for byte in tl.static_range(4):
            numbers += (widen(words >> 8 * byte).to(tl.float32),)
        return numbers


@triton.jit
def _multiply_words(tile: tl.tensor, value: tl.tensor, INTEGER: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Each 32-bit word holds four codes. Returns the sum of their four products."""
    if INTEGER and NATIVE:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [tile, value], tl.int32, True, 1)
    elif INTEGER:
        total = (tile >> 24) * (value >> 24)
        for byte in tl.static_range(1, 4):
            total += (tile << 8 * byte >> 24) * (value << 8 * byte >> 24)
    else:
        left, right = _unpack_fp8(tile, NATIVE), _unpack_fp8(value, NATIVE)
        total = left[0] * right[0] + left[1] * right[1] + left[2] * right[2] + left[3] * right[3]
    return total


@triton.jit
def _multiply_row(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    scale: float,
    ROW_PER_SLOT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    GROUPS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    INTEGER: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Columns are counted in words of four codes."""
    pdl_launch_dependents(PDL)
    WORDS: tl.constexpr = DEPTH // 4
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = tl.minimum(output, WIDTH - 1)
    if chosen is not None:
        slot = tl.program_id(1)
        out += slot * WIDTH
        if ROW_PER_SLOT:
            x += slot * WORDS
            x_scales += slot * GROUPS
        pdl_wait(PDL)
        source += tl.maximum(tl.load(chosen + slot), 0) * WIDTH
    column = tl.arange(0, BLOCK)[None, :]
    weights = weight + source.to(tl.int64)[:, None] * WORDS + column
    early: tl.tuple = ()
    for start in tl.static_range(0, min(WORDS, EARLY * BLOCK), BLOCK):
        early += (tl.load(weights + start, column < WORDS - start, 0, eviction_policy="evict_first"),)
    scales += source // RUN * GROUPS
    factor = tl.load(scales) if GROUPS == 1 else 1.0
    pdl_wait(PDL)

    if GROUPS == 1:
        factor *= tl.load(x_scales)
    residual = tl.load(out + output, output < WIDTH, 0.0).to(tl.float32) if ACCUMULATE else 0.0
    sums = tl.zeros((OUTPUTS, BLOCK // 4), tl.int32 if INTEGER and GROUPS == 1 else tl.float32)
    for start in tl.static_range(0, WORDS, BLOCK):
        inside = column < WORDS - start
        if start < EARLY * BLOCK:
            tile = early[start // BLOCK]
        else:
            tile = tl.load(weights + start, inside, 0, eviction_policy="evict_first")
        products = _multiply_words(tile, tl.load(x + start + column, inside, 0), INTEGER, NATIVE)
        products = tl.sum(tl.reshape(products, (OUTPUTS, BLOCK // 4, 4)), 2)  # The four words that a thread loaded.
        if GROUPS > 1:
            group = tl.minimum((4 * start + 16 * tl.arange(0, BLOCK // 4)) // _GROUP, GROUPS - 1)[None, :]
            products *= tl.load(scales[:, None] + group) * tl.load(x_scales + group)
        sums += products
    y = tl.sum(sums, 1).to(tl.float32) * (1.0 if INTEGER or NATIVE else _UNWIDEN) * factor
    if bias is not None:
        y += tl.load(bias + source).to(tl.float32)
    tl.store(out + output, y * scale + residual, output < WIDTH)


@triton.jit
def _multiply_tile(
    x: tl.tuple,
    weight: tl.tuple,
    row: tl.tensor,
    real: tl.tensor,
    source: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[rows, outputs], over the blocks from `first` to `last`."""
    run = source // RUN
    if tl.constexpr(RUN) % source.shape[0] == 0:  # One scale serves the whole tile.
        run = tl.min(run, 0, keep_dims=True)
    values = (x[0] + row.to(tl.int64) * DEPTH, x[1] + tl.where(real, row, 0) * GROUPS, real)
    weights = (weight[0] + source.to(tl.int64) * DEPTH, weight[1] + run * GROUPS, tl.full(source.shape, True, tl.int1))
    # The tensor cores take 64 rows of the left operand at a time, and 8 to 256 of the right one.
    if row.shape[0] < 64 or row.shape[0] >= source.shape[0]:
        return tl.trans(_dot(weights, values, first, last, DEPTH, GROUPS, BLOCK))
    else:
        return _dot(values, weights, first, last, DEPTH, GROUPS, BLOCK)


@triton.jit
def _dot(
    left: tl.tuple,
    right: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Each side points to the starts of its rows of codes and of its rows of scales, and says which rows exist."""
    CODE: tl.constexpr = left[0].dtype.element_ty
    column = tl.arange(0, BLOCK)
    lefts, rights = left[0][:, None] + column[None, :], right[0][None, :] + column[:, None]
    y = tl.zeros((lefts.shape[0], rights.shape[1]), tl.int32 if tl.int8 == CODE else tl.float32)
    for block in range(first, last):
        start = block * BLOCK
        inside = (column < DEPTH - start) | (DEPTH % BLOCK == 0)
        a = tl.load(lefts + start, left[2][:, None] & inside[None, :], 0.0)
        b = tl.load(rights + start, right[2][None, :] & inside[:, None], 0.0)
        if tl.uint8 == CODE:
            a, b = widen(a), widen(b)
        if GROUPS > 1:
            y += tl.dot(a, b) * (tl.load(left[1] + block)[:, None] * tl.load(right[1] + block)[None, :])
        else:  # Hopper keeps some 14 bits of an FP8 sum, which costs a tenth of what the codes' rounding does.
            y = tl.dot(a, b, y, out_dtype=y.dtype)
    result = y.to(tl.float32) * (_UNWIDEN if tl.uint8 == CODE else 1.0)
    if GROUPS == 1:
        result = result * tl.load(left[1])[:, None] * tl.load(right[1])[None, :]
    return result


@triton.jit(do_not_specialize=["rows"])
def _multiply_rows(
    out: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    scale: float,
    rows: int,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    GROUPS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = tl.minimum(output, WIDTH - 1)
    blocks = (DEPTH + BLOCK - 1) // BLOCK
    first, last = tl.program_id(2) * blocks // SPLITS, (tl.program_id(2) + 1) * blocks // SPLITS
    if PDL:
        line = tl.minimum(first * BLOCK + tl.arange(0, _PREFETCHED // 128) * 128, DEPTH - 1)
        prefetch(weight + source.to(tl.int64)[:, None] * DEPTH + line[None, :])
    pdl_wait(PDL)

    y = _multiply_tile((x, x_scales), (weight, scales), row, row < rows, source, first, last, DEPTH, RUN, GROUPS, BLOCK)
    places = row.to(tl.int64)[:, None] * WIDTH + output[None, :]
    wanted = (row < rows)[:, None] & (output < WIDTH)[None, :]
    if SPLITS > 1:
        tl.store(sums + tl.program_id(2) * rows * WIDTH + places, y, wanted)
    else:
        if bias is not None:
            y += tl.load(bias + source).to(tl.float32)[None, :]
        store_result(out + places, y * scale, wanted, ACCUMULATE)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    blocks = (WIDTH + OUTPUTS - 1) // OUTPUTS
    tile = tl.program_id(0) // blocks  # Neighbours share an expert, and so L2.
    output = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    pdl_wait(PDL)
    expert, member = find_members(counts, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    real = member < tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + member, real, 0)
    source = expert * WIDTH + tl.minimum(output, WIDTH - 1)
    row, last = pair // PAIRS_PER_ROW, (DEPTH + BLOCK - 1) // BLOCK
    y = _multiply_tile((x, x_scales), (weight, scales), row, real, source, 0, last, DEPTH, RUN, GROUPS, BLOCK)
    wanted = real[:, None] & (output < WIDTH)[None, :]
    tl.store(out + pair.to(tl.int64)[:, None] * WIDTH + output[None, :], y, wanted)
