"""Fused MoE over MXFP4 weights: e2m1 codes with one power-of-two scale for each 32 inputs, widened in registers.

A matrix [N, K] is repacked so that a GEMM's tile is contiguous and widens with few instructions:

    codes     int16 [N, K / 128, 32]    lane i holds input i of each of the four scale groups, at `_BIT_PLACES`
    scales    int32 [N, K / 128]        the four groups' exponents, one in each byte

Both lie in memory with the K blocks outermost. K is padded with zeros.
"""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation import act_and_mul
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
from aserve.kernels.moe.permute import expert_load, find_expert_tile, max_expert_tiles, moe_sum, sort_by_expert
from aserve.kernels.moe.reference import mix_experts

GROUP, BLOCK_K = 32, 128
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# For each scale group, where a code's bits 0 to 3 go. Bits 6, 7, 8 and 15 of a bfloat16 are the code's value times
# 2**-126, so a shift and a mask widen each of the first three groups. The fourth takes the bits that are left.
_BIT_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
# One multiplication makes up for the 2**-126 and applies the scale. So that it cannot overflow, it leaves a factor of
# 2**-32 for the epilogue.
_FACTOR_BIAS, _EPILOGUE_FACTOR = tl.constexpr(126 - 32), tl.constexpr(2.0**32)
MAX_EXPONENT = 254 - _FACTOR_BIAS.value


def pack(codes: Tensor, scales: Tensor, blocks: Tensor, exponents: Tensor) -> None:
    """From the stored `blocks` [..., N, K / 32, 16], low nibble first, and their `exponents` [..., N, K / 32]."""
    padding = -exponents.shape[-1] % 4
    nibbles = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    by_group = F.pad(nibbles, (0, 0, 0, padding)).unflatten(-2, (-1, 4))
    codes.zero_()
    for group, places in enumerate(_BIT_PLACES):
        codes |= _spread(places, codes.device)[by_group[..., group, :].int()]
    scales.copy_(F.pad(exponents, (0, padding)).flatten().view(torch.int32).view(scales.shape))


def _spread(places: tuple[int, ...], device: torch.device) -> Tensor:
    """For each code, its bits in their places."""
    words = [sum((code >> bit & 1) << place for bit, place in enumerate(places)) for code in range(16)]
    return torch.tensor(words, device=device).to(torch.int16)


def unpack(codes: Tensor, scales: Tensor, in_features: int) -> Tensor:
    """The float32 matrix."""
    by_group = [sum((codes >> place & 1) << bit for bit, place in enumerate(places)) for places in _BIT_PLACES]
    nibbles = torch.stack(by_group, -2).flatten(-3, -2)  # type: ignore[arg-type]
    exponents = torch.stack([scales >> 8 * group & 255 for group in range(4)], -1).flatten(-2)
    return widen(nibbles, exponents)[..., :in_features]


def widen(nibbles: Tensor, exponents: Tensor) -> Tensor:
    """From [..., groups, 32] and [..., groups] to float32 [..., K]."""
    return (e2m1_values(nibbles) * torch.exp2(exponents.float() - 127)[..., None]).flatten(-2)


def e2m1_values(codes: Tensor) -> Tensor:
    return torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)[codes.int()]


def nearest_e2m1(values: Tensor) -> Tensor:
    """The codes, as uint8."""
    magnitudes = torch.tensor(E2M1, device=values.device)
    nearest = torch.bucketize(values.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True)
    return nearest.to(torch.uint8).add_(values < 0, alpha=8)


@custom_op("out")
def reference_mxfp4_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    matrices: list[Tensor],
    activation: str,
    accumulate: bool,
    scale: float,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    def project(y: Tensor, expert: int, index: int) -> Tensor:
        codes, scales = matrices[2 * index : 2 * index + 2]
        return F.linear(y, unpack(codes[expert], scales[expert], y.shape[1]).to(y.dtype))

    mix_experts(out, x, topk_ids, topk_weights, project, (gate_up_bias, down_bias), activation, accumulate, scale)


@custom_op("out")
def triton_mxfp4_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    matrices: list[Tensor],
    activation: str,
    accumulate: bool,
    scale: float,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    """`matrices` are the codes and scales of gate_up, then those of down."""
    num_experts, num_pairs = len(matrices[0]), topk_ids.numel()
    load = expert_load(topk_ids, num_experts, 0)
    tiling, down_tiling = grouped_tilings(len(x) == 1, load, x.element_size(), chip(x.device))
    by_expert = sort_by_expert(topk_ids, num_experts) if len(x) > 1 else None
    intermediate = x.new_empty((num_pairs, matrices[0].shape[1] // 2))
    expert_out = x.new_empty((num_pairs, x.shape[1]))
    grouped_gemm(intermediate, x, matrices[:2], gate_up_bias, topk_ids, by_expert, tiling, activation)
    grouped_gemm(expert_out, intermediate, matrices[2:], down_bias, topk_ids, by_expert, down_tiling, None)
    moe_sum(out, expert_out, topk_weights, accumulate, scale)


@functools.cache
def grouped_tilings(single_token: bool, load: int, element_size: int, device: Chip) -> tuple[Tiling, Tiling]:
    """For gate_up and for down. `block_m` counts tokens and `block_n` weight rows."""
    if single_token and element_size == 2:  # Its tiles are too few to fill the GPU, so each keeps many loads in flight.
        return Tiling(16, 64, BLOCK_K, num_warps=4, num_stages=8), Tiling(16, 16, BLOCK_K, num_warps=1, num_stages=8)
    return (_grouped_tiling(load, element_size, device),) * 2


def _grouped_tiling(load: int, element_size: int, device: Chip) -> Tiling:
    if element_size > 2:
        return Tiling(16, 64, BLOCK_K, num_warps=4, num_stages=2)
    if load <= 8:
        return Tiling(16, 128, BLOCK_K, num_warps=4, num_stages=4)
    if load <= 32:
        return Tiling(32, 128, BLOCK_K, num_warps=4, num_stages=4)
    if load <= 256 or device.capability != 90:
        return Tiling(64, 128, BLOCK_K, num_warps=4, num_stages=3)
    return Tiling(128, 128, BLOCK_K, num_warps=4, num_stages=3)


def grouped_gemm(
    out: Tensor,
    x: Tensor,
    matrix: list[Tensor],
    bias: Tensor | None,
    topk_ids: Tensor,
    by_expert: tuple[Tensor, Tensor] | None,
    tiling: Tiling,
    activation: str | None,
) -> None:
    """`out` has a row for each pair."""
    codes, scales = matrix
    (num_pairs, N), (num_experts, num_weight_rows) = out.shape, codes.shape[:2]
    expert_pairs, expert_counts = by_expert or (None, None)
    tiles = max_expert_tiles(num_pairs, num_experts, tiling) if by_expert else num_pairs
    _mxfp4_grouped_gemm[(tiles * cdiv(num_weight_rows, tiling.block_n),)](
        out=out,
        x=x,
        codes=codes,
        scales=scales,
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
        ACTIVATION=activation,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n if activation is None else tiling.block_n // 2,
        STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        **pdl_options(x.device),
    )


_SIGNS_AND_VALUES = "and.b32 v, v, 0x81C081C0;"
_SCALED = "mov.b32 t, 0x80008000; fma.rn.bf16x2 $0, v, $2, t; }"  # sm80 has no plain product for bfloat16.
_WIDEN_PAIR = tl.constexpr(
    (
        f"{{ .reg .b32 v, t; mov.b32 v, $1; {_SIGNS_AND_VALUES} {_SCALED}",
        f"{{ .reg .b32 v, t; shl.b32 v, $1, 3; {_SIGNS_AND_VALUES} {_SCALED}",
        f"{{ .reg .b32 v, t; shl.b32 v, $1, 6; {_SIGNS_AND_VALUES} {_SCALED}",
        "{ .reg .b32 v, t; shl.b32 v, $1, 1; and.b32 v, v, 0x80008000;"
        " shr.u32 t, $1, 4; and.b32 t, t, 0x00C000C0; or.b32 v, v, t;"
        f" shr.u32 t, $1, 5; and.b32 t, t, 0x01000100; or.b32 v, v, t; {_SCALED}",
    )
)


@triton.jit
def _widen(words: tl.tensor, exponents: tl.tensor, GROUP_INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """One scale group's weights [rows, 32]. In bfloat16 they are still to be multiplied by `_EPILOGUE_FACTOR`."""
    exponent = ((exponents >> 8 * GROUP_INDEX & 255) + _FACTOR_BIAS)[:, None]
    if dtype == tl.bfloat16:  # Two at a time.
        factor = (exponent << 7).to(tl.int16)
        return tl.inline_asm_elementwise(
            _WIDEN_PAIR[GROUP_INDEX], "=r,r,r", [words, factor], dtype=tl.bfloat16, is_pure=True, pack=2
        )
    else:
        bits = words.to(tl.int32)
        if GROUP_INDEX < 3:
            bits = bits << 3 * GROUP_INDEX & 0x81C0
        else:
            bits = bits << 1 & 0x8000 | bits >> 4 & 0xC0 | bits >> 5 & 0x100
        scaled = (bits << 16).to(tl.float32, bitcast=True) * (exponent << 23).to(tl.float32, bitcast=True)
        return (scaled * _EPILOGUE_FACTOR).to(dtype)


@launchable
@triton.jit(do_not_specialize=["num_tokens"])
def _mxfp4_grouped_gemm(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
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
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes the transpose, weight @ x.T, because tensor cores take only their left operand from registers."""
    pdl_launch_dependents(PDL)
    WEIGHT_ROWS: tl.constexpr = N if ACTIVATION is None else 2 * N
    K_BLOCKS: tl.constexpr = (K + 127) // 128
    n_blocks = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = tl.program_id(0) // n_blocks, tl.program_id(0) % n_blocks
    pdl_wait(PDL)
    expert, pair, mask_m = tile_pairs(
        topk_ids, expert_pairs, expert_counts, num_tokens, pid_m, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M
    )
    if expert >= NUM_EXPERTS:
        return

    lane = tl.arange(0, 32)
    w_rows = weight_rows(pid_n * BLOCK_N, N, BLOCK_N, GATED=ACTIVATION is not None)
    codes += expert.to(tl.int64) * (K_BLOCKS * WEIGHT_ROWS * 32)
    scales += expert * (K_BLOCKS * WEIGHT_ROWS)
    offs_x = (pair // PAIRS_PER_X_ROW).to(tl.int64)[None, :] * K + lane[:, None]
    acc = tl.zeros((w_rows.shape[0], BLOCK_M), tl.float32)
    for block in tl.range(K_BLOCKS, num_stages=STAGES):
        words = tl.load(codes + (block * WEIGHT_ROWS + w_rows)[:, None] * 32 + lane[None, :])
        exponents = tl.load(scales + block * WEIGHT_ROWS + w_rows)
        for group in tl.static_range(4):
            start_k = block * 128 + group * 32
            x_tile = tl.load(x + start_k + offs_x, mask_m[None, :] & (start_k < K), 0.0)
            acc = tl.dot(_widen(words, exponents, group, x.dtype.element_ty), x_tile, acc, input_precision="ieee")
    if x.dtype.element_ty == tl.bfloat16:
        acc *= _EPILOGUE_FACTOR
    store_pairs(out, acc, bias, expert * WEIGHT_ROWS + w_rows, pair, mask_m, pid_n * BLOCK_N, N, ACTIVATION)


@triton.jit
def tile_pairs(
    topk_ids: tl.tensor,
    expert_pairs: tl.tensor,
    expert_counts: tl.tensor,
    num_tokens: tl.tensor,
    pid_m: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, its BLOCK_M pairs and their mask. A single token is not sorted: each of its pairs is a tile."""
    if expert_pairs is None:
        expert = tl.maximum(tl.load(topk_ids + pid_m), 0)  # Padding has NO_EXPERT, and may use any weights.
        return expert, pid_m + tl.zeros((BLOCK_M,), tl.int32), tl.arange(0, BLOCK_M) == 0
    else:
        expert, offs_m = find_expert_tile(expert_counts, pid_m, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M)
        mask_m = offs_m < tl.load(expert_counts + expert, expert < NUM_EXPERTS, 0)
        return expert, tl.load(expert_pairs + expert * num_tokens + offs_m, mask_m, 0), mask_m


@triton.jit
def store_pairs(
    out: tl.tensor,
    acc: tl.tensor,
    bias: tl.tensor,
    offs_bias: tl.tensor,
    pair: tl.tensor,
    mask_m: tl.tensor,
    start_n: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The epilogue for `acc` [weight rows, pairs]."""
    if bias is not None:
        acc += tl.load(bias + offs_bias).to(tl.float32)[:, None]
    y = tl.trans(acc)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = act_and_mul(gate, up, ACTIVATION)
    offs_n = start_n + tl.arange(0, y.shape[1])
    tl.store(out + pair.to(tl.int64)[:, None] * N + offs_n[None, :], y, mask_m[:, None] & (offs_n < N)[None, :])
