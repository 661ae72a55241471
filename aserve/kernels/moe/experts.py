"""The gated MLPs of a mixture of experts, and their weighted sum.

`gate_up` is [experts, 2 * width, hidden] and `down` [experts, hidden, width]. One token streams its experts through two
matrix-vector kernels. More are listed by expert on the device and take two grouped products. Nothing is read back to
the host and nothing is atomic, so a step can be captured and always gives the same bits.
"""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import activate, reference_gate
from aserve.kernels.gemm.linear import store_result, weight_rows
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import (
    Chip,
    cdiv,
    chip,
    custom_op,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)
from aserve.kernels.moe.routing import NO_EXPERT

_SCAN_BLOCK = 2048
_SUM_BLOCK = 1024


# In these tilings, a gate row and its up row count as two outputs.
ONE_TOKEN = (Tiling(1, 2, 1024, warps=4), Tiling(1, 2, 512, warps=2))  # For `gate_up` and for `down`.


def fused_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shared: int,
    activation: str,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`residual + scale * sum(weights * experts(x))` for the slots that `route` filled. The residual is consumed."""
    out = torch.empty_like(x) if residual is None else residual
    mix = triton_fused_experts if x.is_cuda else reference_fused_experts
    mix(out, x, chosen, weights, gate_up, down, shared, activation, residual is not None, scale)
    return out


@custom_op("out")
def reference_fused_experts(
    out: Tensor,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
) -> None:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(chosen.flatten().tolist()) - {NO_EXPERT}:
        token, slot = torch.where(chosen == expert)
        result = F.linear(reference_gate(F.linear(x[token], gate_up[expert]), activation), down[expert])
        total.index_add_(0, token, result * weights[token, slot, None])
    out.copy_(torch.add(out, total, alpha=scale) if accumulate else total * scale)


@custom_op("out")
def triton_fused_experts(
    out: Tensor,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
) -> None:
    tokens, slots = chosen.shape
    experts, hidden, width = down.shape
    gated = x.new_empty((tokens * slots, width))
    if tokens == 1:
        gate_one(gated, x, chosen, weights, gate_up, shared, activation, ONE_TOKEN[0])
        sum_one(out, gated, chosen, down, accumulate, scale, ONE_TOKEN[1])
        return
    load = tokens * (slots - shared) // (experts - shared)
    gate_up_tiling, down_tiling = _tilings(next_power_of_2(load + 1), x.element_size(), chip(x.device))
    members, counts = list_members(chosen, experts)
    results = x.new_empty((tokens * slots, hidden))
    project_groups(gated, x, gate_up, members, counts, activation, gate_up_tiling)
    project_groups(results, gated, down, members, counts, None, down_tiling)
    sum_slots(out, results, weights, accumulate, scale)


def sum_slots(out: Tensor, results: Tensor, weights: Tensor, accumulate: bool, scale: float) -> None:
    (tokens, slots), hidden = weights.shape, out.shape[1]
    grid = (tokens, cdiv(hidden, _SUM_BLOCK))
    _sum_slots[grid](out, results, weights, scale, slots, hidden, accumulate, _SUM_BLOCK, **pdl_options(out.device))


@functools.cache
def _tilings(load: int, element_size: int, device: Chip) -> tuple[Tiling, Tiling]:
    """For the two products, when the average expert has fewer than `load` tokens."""
    if element_size > 2:
        return (Tiling(16, 64, 32, warps=4, stages=2),) * 2
    if load <= 8:
        return (Tiling(16, 64, 128, warps=4, stages=4),) * 2
    if load <= 64 and device.shared_bytes >= 200 << 10:
        return (Tiling(64, 128, 128, warps=4, stages=4),) * 2
    if load <= 64 or device.shared_bytes < 160 << 10:
        return (Tiling(64, 128, 64, warps=4, stages=4),) * 2
    if device.shared_bytes < 200 << 10:
        return (Tiling(128, 128, 64, warps=8, stages=3),) * 2
    return (Tiling(128, 256, 64, warps=8, stages=4),) * 2


def gate_one(
    gated: Tensor,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    shared: int,
    activation: str,
    tiling: Tiling,
) -> None:
    """Fills `gated` [slots, width] with one token's activations, already weighted."""
    (slots, width), (experts, _, hidden) = gated.shape, gate_up.shape
    _gate_one[(cdiv(2 * width, tiling.outputs), slots)](
        *(gated, x, chosen, weights, gate_up, experts - shared, shared, width, hidden, activation),
        *(tiling.outputs, min(tiling.depth, next_power_of_2(hidden))),
        num_warps=tiling.warps,
        **pdl_options(x.device),
    )


def sum_one(
    out: Tensor, gated: Tensor, chosen: Tensor, down: Tensor, accumulate: bool, scale: float, tiling: Tiling
) -> None:
    (slots, width), hidden = gated.shape, out.shape[1]
    _sum_one[(cdiv(hidden, tiling.outputs),)](
        *(out, gated, chosen, down, scale, slots, width, hidden, accumulate),
        *(tiling.outputs, min(tiling.depth, next_power_of_2(slots * width))),
        num_warps=tiling.warps,
        **pdl_options(out.device),
    )


def list_members(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For each expert, the indices into the flattened `chosen` that name it, and how many there are."""
    tokens, slots = chosen.shape
    members, counts = chosen.new_empty((experts, tokens)), chosen.new_empty(experts)
    _list_members[(experts,)](members, counts, chosen, tokens, slots, _SCAN_BLOCK, **pdl_options(chosen.device))
    return members, counts


def project_groups(
    out: Tensor, x: Tensor, weight: Tensor, members: Tensor, counts: Tensor, activation: str | None, tiling: Tiling
) -> None:
    """`out` has a row for each slot of each token; `x` has that too, or else one for each token."""
    (pairs, width), (experts, outputs, depth) = out.shape, weight.shape
    tiles = min(pairs // tiling.rows + experts, pairs)  # Each expert may leave one tile partly filled.
    _project_groups[(tiles * cdiv(outputs, tiling.outputs),)](
        *(out, x, weight, members, counts, members.shape[1], pairs // x.shape[0], experts, next_power_of_2(experts)),
        *(width, depth, activation, tiling.rows, tiling.outputs, tiling.depth),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(x.device),
    )


@triton.jit
def _gate_one(
    gated: tl.tensor,
    x: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    gate_up: tl.tensor,
    ROUTED: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    slot = tl.program_id(1)
    expert = ROUTED + slot  # Shared experts are known in advance, so their weights stream while the router works.
    if slot >= SHARED:
        pdl_wait(PDL)
        expert = tl.maximum(tl.load(chosen + slot), 0)
    column = tl.arange(0, BLOCK)[None, :]
    source = weight_rows(tl.program_id(0) * (OUTPUTS // 2), WIDTH, OUTPUTS // 2, True)
    starts = gate_up + expert.to(tl.int64) * (2 * WIDTH * HIDDEN) + source[:, None] * HIDDEN
    tile = tl.load(starts + column, column < HIDDEN, 0.0, eviction_policy="evict_first")
    pdl_wait(PDL)

    weight = tl.load(weights + slot)
    products = tl.zeros(tile.shape, tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        inside = column < HIDDEN - start
        if start > 0:
            tile = tl.load(starts + start + column, inside, 0.0, eviction_policy="evict_first")
        products += tile.to(tl.float32) * tl.load(x + start + column, inside, 0.0).to(tl.float32)
    gate, up = tl.split(tl.reshape(tl.sum(products, 1), (OUTPUTS // 2, 2)))
    output = tl.program_id(0) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    tl.store(gated + slot * WIDTH + output, activate(gate, ACTIVATION) * up * weight, output < WIDTH)


@triton.jit
def _sum_one(
    out: tl.tensor,
    gated: tl.tensor,
    chosen: tl.tensor,
    down: tl.tensor,
    scale: float,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Treats the chosen experts' rows, laid end to end, as one long row."""
    pdl_launch_dependents(PDL)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    starts = down + tl.minimum(output, HIDDEN - 1)[:, None] * WIDTH
    pdl_wait(PDL)

    products = tl.zeros((OUTPUTS, BLOCK), tl.float32)
    for start in tl.static_range(0, SLOTS * WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        shift = tl.zeros((1, BLOCK), tl.int64)
        for slot in tl.static_range(SLOTS):
            if slot * WIDTH < start + BLOCK and start < (slot + 1) * WIDTH:
                expert = tl.maximum(tl.load(chosen + slot), 0).to(tl.int64)
                shift = tl.where(column < slot * WIDTH, shift, (expert * HIDDEN - slot) * WIDTH)
        inside = column < SLOTS * WIDTH
        offset = shift + column
        if WIDTH % 16 == 0:  # Not every Triton can tell that the shift keeps loads whole.
            offset = tl.max_contiguous(tl.multiple_of(offset, (1, 16)), (1, 16))
        tile = tl.load(starts + offset, inside, 0.0, eviction_policy="evict_first")
        products += tile.to(tl.float32) * tl.load(gated + column, inside, 0.0).to(tl.float32)
    store_result(out + output, tl.sum(products, 1) * scale, output < HIDDEN, ACCUMULATE)


@triton.jit(do_not_specialize=["tokens"])
def _list_members(
    members: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    tokens: int,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    expert = tl.program_id(0)
    pdl_wait(PDL)
    count = tl.zeros((), tl.int32)
    for start in range(0, tokens * SLOTS, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = tl.load(chosen + pair, pair < tokens * SLOTS, -1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def find_members(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """A tile's expert, which is EXPERTS or more for a spare tile, and its places in that expert's list."""
    everyone = tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + everyone, everyone < EXPERTS, 0), ROWS)
    earlier = tl.cumsum(tiles) <= tile
    return tl.sum(earlier.to(tl.int32)), (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _project_groups(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    RESULTS: tl.constexpr = OUTPUTS if ACTIVATION is None else OUTPUTS // 2
    blocks = (WIDTH + RESULTS - 1) // RESULTS
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks  # Neighbours share an expert, and so L2.
    pdl_wait(PDL)
    expert, member = find_members(counts, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    wanted = member < tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + member, wanted, 0)

    output = block * RESULTS + tl.arange(0, RESULTS)
    source = weight_rows(block * RESULTS, WIDTH, RESULTS, ACTIVATION is not None)
    column = tl.arange(0, BLOCK)
    values = x + (pair // PAIRS_PER_ROW).to(tl.int64)[:, None] * DEPTH + column[None, :]
    weight += expert.to(tl.int64) * (OUTPUTS // RESULTS * WIDTH * DEPTH)
    weights = weight + source[None, :] * DEPTH + column[:, None]
    y = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        inside = (column < DEPTH - start) | (DEPTH % BLOCK == 0)
        value = tl.load(values + start, wanted[:, None] & inside[None, :], 0.0)
        y = tl.dot(value, tl.load(weights + start, inside[:, None], 0.0), y, input_precision="ieee")
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (ROWS, RESULTS, 2)))
        y = activate(gate, ACTIVATION) * up
    tl.store(out + pair.to(tl.int64)[:, None] * WIDTH + output[None, :], y, wanted[:, None] & (output < WIDTH)[None, :])


@triton.jit
def _sum_slots(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    scale: float,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    pdl_wait(PDL)
    y = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        y += tl.load(weights + pair) * tl.load(results + pair * WIDTH + column, inside, 0.0).to(tl.float32)
    store_result(out + token * WIDTH + column, y * scale, inside, ACCUMULATE)
