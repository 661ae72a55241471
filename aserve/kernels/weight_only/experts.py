"""Fused MoE over packed weights. `matrices` are the tensors of gate_up, then as many of down."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import is_gated, triton_act_and_mul
from aserve.kernels.gemm.linear import weight_rows
from aserve.kernels.gemm.tiling import Tiling
from aserve.kernels.launch import (
    Chip,
    cdiv,
    chip,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)
from aserve.kernels.moe.mxfp4 import grouped_tilings, store_pairs, tile_pairs
from aserve.kernels.moe.permute import expert_load, max_expert_tiles, moe_sum, sort_by_expert
from aserve.kernels.moe.reference import mix_experts
from aserve.kernels.weight_only.layout import BLOCK_K, PackedWeight, unpack
from aserve.kernels.weight_only.linear import within_runs
from aserve.kernels.weight_only.widen import kernel_arguments, weight_only_dot


@custom_op("out")
def reference_weight_only_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    matrices: list[Tensor],
    code_type: str,
    num_shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    def project(y: Tensor, expert: int, index: int) -> Tensor:
        weight = PackedWeight.of(code_type, [tensor[expert] for tensor in _halves(matrices)[index]])
        return F.linear(y, unpack(weight, y.shape[1]).to(y.dtype))

    mix_experts(out, x, topk_ids, topk_weights, project, (gate_up_bias, down_bias), activation, accumulate, scale)


@custom_op("out")
def triton_weight_only_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    matrices: list[Tensor],
    code_type: str,
    num_shared: int,
    activation: str,
    accumulate: bool,
    scale: float,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    gate_up, down = (PackedWeight.of(code_type, half) for half in _halves(matrices))
    num_experts, num_pairs = len(gate_up.codes), topk_ids.numel()
    load = expert_load(topk_ids, num_experts, num_shared)
    tiling, down_tiling = expert_tilings(len(x) == 1, load, x.element_size(), chip(x.device))
    by_expert = sort_by_expert(topk_ids, num_experts) if len(x) > 1 else None
    if is_gated(activation) and gate_up.input_order is None:
        intermediate = x.new_empty((num_pairs, gate_up.num_rows // 2))
        grouped_gemm(intermediate, x, gate_up, gate_up_bias, topk_ids, by_expert, tiling, activation)
    else:  # With act-order, the gate's rows and the up rows read different inputs.
        projected = x.new_empty((num_pairs, gate_up.num_rows))
        grouped_gemm(projected, x, gate_up, gate_up_bias, topk_ids, by_expert, tiling, None)
        gate, up = projected.chunk(2, 1) if is_gated(activation) else (projected, projected)
        triton_act_and_mul(intermediate := x.new_empty(up.shape), gate, up, activation)
    expert_out = x.new_empty((num_pairs, x.shape[1]))
    grouped_gemm(expert_out, intermediate, down, down_bias, topk_ids, by_expert, down_tiling, None)
    moe_sum(out, expert_out, topk_weights, accumulate, scale)


def expert_tilings(single_token: bool, load: int, element_size: int, device: Chip) -> tuple[Tiling, Tiling]:
    """For gate_up and for down, at an `expert_load`: MXFP4's tilings, except where others were faster on Hopper."""
    tiling, down_tiling = grouped_tilings(single_token, load, element_size, device)
    if not single_token and element_size == 2 and device.capability == 90:
        if load <= 8:
            tiling = down_tiling = Tiling(16, 64, BLOCK_K, num_warps=2, num_stages=4)
        elif 128 <= load <= 256:
            tiling = Tiling(128, 128, BLOCK_K, num_warps=8, num_stages=3)
    return tiling, down_tiling


def _halves(matrices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]


def grouped_gemm(
    out: Tensor,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    topk_ids: Tensor,
    by_expert: tuple[Tensor, Tensor] | None,
    tiling: Tiling,
    activation: str | None,
) -> None:
    """`out` has a row for each pair."""
    (num_pairs, N), num_experts, tiling = out.shape, len(weight.codes), within_runs(tiling, weight)
    expert_pairs, expert_counts = by_expert or (None, None)
    tiles = max_expert_tiles(num_pairs, num_experts, tiling) if by_expert else num_pairs
    _weight_only_grouped_gemm[(tiles * cdiv(weight.num_rows, tiling.block_n),)](
        out=out,
        x=x,
        bias=bias,
        topk_ids=topk_ids,
        expert_pairs=expert_pairs,
        expert_counts=expert_counts,
        num_tokens=len(topk_ids),
        PAIRS_PER_X_ROW=num_pairs // len(x),
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        N=N,
        K=x.shape[1],
        CODES_STRIDE=weight.codes.stride(0),
        SCALES_STRIDE=weight.scales.stride(0),
        ACTIVATION=activation,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n if activation is None else tiling.block_n // 2,
        STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        **kernel_arguments(weight),
        **pdl_options(x.device),
    )


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _weight_only_grouped_gemm(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    topk_ids: tl.tensor,
    expert_pairs: tl.tensor,
    expert_counts: tl.tensor,
    num_tokens: int,
    PAIRS_PER_X_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    K_BLOCKS: tl.constexpr,
    RUN_SIZE: tl.constexpr,
    CODES_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    n_blocks = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, start_n = tl.program_id(0) // n_blocks, tl.program_id(0) % n_blocks * BLOCK_N
    pdl_wait(PDL)
    expert, pair, mask_m = tile_pairs(
        topk_ids, expert_pairs, expert_counts, num_tokens, pid_m, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M
    )
    if expert >= NUM_EXPERTS:
        return
    w_rows = weight_rows(start_n, N, BLOCK_N, GATED=ACTIVATION is not None)
    weight = (codes + expert.to(tl.int64) * CODES_STRIDE, scales + expert.to(tl.int64) * SCALES_STRIDE)
    if input_order is not None:
        input_order += (expert * WEIGHT_ROWS + start_n) // RUN_SIZE * (128 * K_BLOCKS)
    x_rows = x + (pair // PAIRS_PER_X_ROW).to(tl.int64) * K
    acc = weight_only_dot(
        weight, w_rows, input_order, x_rows, mask_m, (0, K_BLOCKS), K, CODE_TYPE, GROUP_SIZE, WEIGHT_ROWS, STAGES
    )
    if row_scales is not None:
        acc *= tl.load(row_scales + expert * WEIGHT_ROWS + w_rows)[:, None]
    store_pairs(out, acc, bias, expert * WEIGHT_ROWS + w_rows, pair, mask_m, start_n, N, ACTIVATION)
