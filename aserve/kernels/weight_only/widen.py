"""From packed codes to 16-bit weights: in a GEMM's registers, or into memory for cuBLAS."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import cdiv, launchable, pdl_launch_dependents, pdl_options, pdl_wait
from aserve.kernels.weight_only.layout import PackedWeight

_WIDEN_ROWS = 64


def kernel_arguments(weight: PackedWeight) -> dict[str, Any]:
    """What every kernel takes to describe its weight."""
    return {
        "codes": weight.codes,
        "scales": weight.scales,
        "row_scales": weight.row_scales,
        "input_order": weight.input_order,
        "CODE_TYPE": weight.code_type,
        "GROUP_SIZE": weight.group_size,
        "WEIGHT_ROWS": weight.num_rows,
        "K_BLOCKS": weight.num_blocks,
        "RUN_SIZE": weight.run_size,
    }


def widen(out: Tensor, weight: PackedWeight) -> None:
    """Fills `out` [N, K]."""
    _widen[(cdiv(weight.num_rows, _WIDEN_ROWS), weight.num_blocks)](
        out=out, K=out.shape[1], BLOCK_N=_WIDEN_ROWS, **kernel_arguments(weight), **pdl_options(out.device)
    )


@triton.constexpr_function
def _pair_ptx(code_type: str, slot: int, is_bfloat16: bool) -> str:
    """Widens nibble `slot` of both words in $1: `(value + $2) * $3`, or for NVFP4 `value * $2 * $3`.

    An integer is put into the mantissa of 128 (bfloat16) or 1024 (float16). An e2m1 code is put where a float has its
    sign and its last exponent bits. sm80 has no plain sum or product of bfloat16 pairs, so all are fused multiply-adds.
    """
    fma, one, base = (
        ("fma.rn.bf16x2", 0x3F803F80, 0x43004300) if is_bfloat16 else ("fma.rn.f16x2", 0x3C003C00, 0x64006400)
    )
    if code_type == "int4":
        value = f"lop3.b32 v, v, 0x000F000F, {base}, 0xEA; mov.b32 t, {one}; {fma} v, v, t, $2;"
    else:
        magnitude = f"and.b32 t, v, 0x00070007; shl.b32 t, t, {6 if is_bfloat16 else 9};"
        value = f"{magnitude} shl.b32 v, v, 12; lop3.b32 v, v, 0x80008000, t, 0xEA; {fma} v, v, $2, z;"
    return f"{{ .reg .b32 v, t, z; mov.b32 z, 0x80008000; shr.u32 v, $1, {4 * slot}; {value} {fma} $0, v, $3, z; }}"


@triton.jit
def _by_lane(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """[rows, 32], for 32 inputs that are two groups of 16."""
    return tl.where(tl.arange(0, 32)[None, :] < 16, first[:, None], second[:, None])


@triton.jit
def load_weights(
    weight: tl.tuple,
    w_rows: tl.tensor,
    block: tl.tensor,
    PART: tl.constexpr,
    dtype: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
) -> tl.tensor:
    """Inputs 32 PART to 32 PART + 31 of a block, [rows, 32], without NVFP4's row scales.

    The parts of a block repeat each other's loads, and the compiler merges those.
    """
    codes, scales = weight
    BITS: tl.constexpr = 8 if CODE_TYPE == "int8" else 4
    SLOTS: tl.constexpr = 16 // BITS
    offs_word = PART // SLOTS * 32 + tl.arange(0, 32)[None, :]
    words = tl.load(codes + (block * WEIGHT_ROWS + w_rows)[:, None] * (128 // SLOTS) + offs_word)
    code = words.to(tl.int32) >> PART % SLOTS * BITS & (1 << BITS) - 1
    if CODE_TYPE == "nvfp4":
        pair = tl.load(scales + (2 * block + PART // 2) * WEIGHT_ROWS + w_rows) >> PART % 2 * 16
        # An FP8 scale's bits, moved to their places in a float32, lack 2**120.
        first = ((pair & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        second = ((pair & 0x7F00) << 12).to(tl.float32, bitcast=True) * 2.0**120
        if dtype == tl.float32:
            value = ((code & 7) << 22 | (code & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
            return value * _by_lane(first, second)
        else:
            lacking = tl.full((1, 1), 2.0**126 if dtype == tl.bfloat16 else 2.0**14, dtype)
            return _widen_pairs(words, lacking, _by_lane(first.to(dtype), second.to(dtype)), CODE_TYPE, PART)
    else:
        scale_ptrs = scales + (block * (128 // GROUP_SIZE) + PART * 32 // GROUP_SIZE) * WEIGHT_ROWS + w_rows
        if GROUP_SIZE == 16:
            packed = _by_lane(tl.load(scale_ptrs), tl.load(scale_ptrs + WEIGHT_ROWS))
        else:
            packed = tl.load(scale_ptrs)[:, None]
        scale = (packed & -256).to(tl.float32, bitcast=True)
        if dtype == tl.float32 or CODE_TYPE == "int8":  # As mantissas of 2**23, integers need no slow conversion.
            zero = (packed & 255 | 0x4B000000).to(tl.float32, bitcast=True)
            return (((code | 0x4B000000).to(tl.float32, bitcast=True) - zero) * scale).to(dtype)
        else:
            minus_zero = (packed & 255 | (0xC300 if dtype == tl.bfloat16 else 0xE400)).to(tl.int16)
            return _widen_pairs(words, minus_zero, scale.to(dtype), CODE_TYPE, PART)


@triton.jit
def _widen_pairs(
    words: tl.tensor, offset: tl.tensor, scale: tl.tensor, CODE_TYPE: tl.constexpr, SLOT: tl.constexpr
) -> tl.tensor:
    PTX: tl.constexpr = _pair_ptx(CODE_TYPE, SLOT, scale.dtype == tl.bfloat16)
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [words, offset, scale], scale.dtype, is_pure=True, pack=2)


@triton.jit
def weight_only_dot(
    weight: tl.tuple,
    w_rows: tl.tensor,
    input_order: tl.tensor,
    x_rows: tl.tensor,
    mask_m: tl.tensor,
    blocks: tl.tuple,
    K: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """weight @ x.T over a range of `blocks`, because tensor cores take only their left operand from registers.

    `x_rows` point to the tokens' activations, and `input_order` to the one row of it that `w_rows` share.
    """
    acc = tl.zeros((w_rows.shape[0], x_rows.shape[0]), tl.float32)
    for block in tl.range(blocks[0], blocks[1], num_stages=STAGES):
        for part in tl.static_range(4):
            offs_k = block * 128 + part * 32 + tl.arange(0, 32)
            mask_k = (offs_k < K) | (K % 128 == 0)
            if input_order is not None:
                offs_k = tl.load(input_order + offs_k)
                mask_k = offs_k >= 0
            x_tile = tl.load(x_rows[None, :] + offs_k[:, None], mask_k[:, None] & mask_m[None, :], 0.0)
            w_tile = load_weights(weight, w_rows, block, part, x_tile.dtype, CODE_TYPE, GROUP_SIZE, WEIGHT_ROWS)
            acc = tl.dot(w_tile, x_tile, acc, input_precision="ieee")
    return acc


@launchable
@triton.jit
def _widen(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    input_order: tl.tensor,
    K: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    K_BLOCKS: tl.constexpr,
    RUN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    w_rows = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), WEIGHT_ROWS - 1)
    block = tl.program_id(1)
    tiles: tl.tuple = ()
    for part in tl.static_range(4):
        tile = load_weights(
            (codes, scales), w_rows, block, part, out.dtype.element_ty, CODE_TYPE, GROUP_SIZE, WEIGHT_ROWS
        )
        tiles += (tile if row_scales is None else tile * tl.load(row_scales + w_rows)[:, None],)
    pdl_wait(PDL)
    for part in tl.static_range(4):
        offs_k = block * 128 + part * 32 + tl.arange(0, 32)[None, :]
        mask_k = offs_k < K
        if input_order is not None:
            offs_k = tl.load(input_order + (w_rows // RUN_SIZE)[:, None] * (128 * K_BLOCKS) + offs_k)
            mask_k = offs_k >= 0
        tl.store(out + w_rows.to(tl.int64)[:, None] * K + offs_k, tiles[part], mask_k)
