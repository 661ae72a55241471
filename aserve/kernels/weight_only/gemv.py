"""A linear layer over integer codes for one row of 16-bit activations, with the fusions of `gemm/linear.py`.

Plain arithmetic on each code would take longer than reading it, so tensor cores do the products. A code that is only
masked reads as a subnormal float, which they multiply exactly. Their right operand has eight columns, and each column
takes the activations of another block of inputs, so that no thread prepares the same activations as another. Of the
product with one block's codes, only that block's column is kept. Zero points and scales apply to those sums.

It is written in Gluon because the codes must go from memory straight into the operand's layout.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from aserve.kernels.activation import act_and_mul
from aserve.kernels.launch import (
    cdiv,
    interpreting,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
    prefetch,
)
from aserve.kernels.weight_only.layout import BITS, PackedWeight

MMA_M = gl.constexpr(16)  # Weight rows in a program.
MMA_N = gl.constexpr(8)  # Blocks of 128 inputs that a warp takes at a time.
_MAX_WARPS = 8
_MAX_REGISTERS = 128  # So that two programs of eight warps fit an SM. Wider codes or smaller groups need more.


def is_gemv_supported(x: Tensor, weight: PackedWeight) -> bool:
    """Other inputs take the GEMM, and so does Triton's interpreter, which cannot run Gluon."""
    is_plain_integer = weight.code_type != "nvfp4" and weight.input_order is None and weight.group_size >= 32
    return len(x) == 1 and x.element_size() == 2 and is_plain_integer and not interpreting()


def gemv(
    out: Tensor,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    _weight_only_gemv[(cdiv(weight.num_rows, MMA_M.value),)](
        out=out,
        x=x,
        codes=weight.codes,
        scales=weight.scales,
        bias=bias,
        norm_weight=norm_weight,
        eps=eps,
        scale=scale,
        N=out.shape[1],
        K=x.shape[1],
        K_BLOCKS=weight.num_blocks,
        BITS=BITS[weight.code_type],
        GROUP_SIZE=weight.group_size,
        ACTIVATION=activation,
        ACCUMULATE=accumulate,
        num_warps=min(next_power_of_2(cdiv(weight.num_blocks, MMA_N.value)), _MAX_WARPS),
        maxnreg=_MAX_REGISTERS if weight.code_type == "int4" and weight.group_size == 128 else None,
        **pdl_options(x.device),
    )


@triton.constexpr_function
def _bit_offset(slot: int, bits: int, is_bfloat16: bool) -> int:
    """The lowest bit of a code once it is masked.

    In bfloat16 a byte's high nibble is not shifted down, which saves an instruction; its activations are divided by 16.
    """
    return slot * bits % 8 if is_bfloat16 else 0


@triton.constexpr_function
def _mask_ptx(slot: int, bits: int, bit_offset: int) -> str:
    """Masks the code in `slot` of both words in $1."""
    mask = ((1 << bits) - 1) * 0x10001 << bit_offset
    return f"{{ .reg .b32 v; shr.u32 v, $1, {slot * bits - bit_offset}; and.b32 $0, v, {mask}; }}"


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The three indices of a tensor [warps, ROWS, COLUMNS]."""
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return warp[:, None][:, :, None], row[None, :][:, :, None], column[None, :][:, None, :]


@gluon.jit
def _weight_rows(index: gl.tensor, N: gl.constexpr, GATED: gl.constexpr) -> gl.tensor:
    """If gated, the program's gate rows and then as many up rows. Outputs past N repeat the last row."""
    BLOCK_N: gl.constexpr = MMA_M // 2 if GATED else MMA_M
    return gl.minimum(gl.program_id(0) * BLOCK_N + index % BLOCK_N, N - 1) + index // BLOCK_N * N


@gluon.jit
def _load_activations(pointer: gl.tensor, first_block: gl.constexpr, K: gl.constexpr, MMA: gl.constexpr) -> gl.tuple:
    """[warps, 32, MMA_N] in float32, for each 32 inputs of a block."""
    warp, lane, block = _indices(32, MMA_N, gl.DotOperandLayout(1, MMA, k_width=8))
    parts: gl.tuple = ()
    for part in gl.static_range(4):
        offs_k = (first_block + warp * MMA_N + block) * 128 + part * 32 + lane
        parts += (gl.load(pointer + offs_k, offs_k < K, 0.0).to(gl.float32),)
    return parts


@gluon.jit
def _load_weights(
    weight: gl.tuple,
    first_block: gl.constexpr,
    N: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    BITS: gl.constexpr,
    GROUP_SIZE: gl.constexpr,
    GATED: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tuple:
    """The codes of each of a warp's blocks, [warps, MMA_M, 32], and each group's scales, [warps, MMA_M, MMA_N]."""
    codes, scales = weight
    ROWS: gl.constexpr = 2 * N if GATED else N
    WORDS: gl.constexpr = 8 * BITS  # The 16-bit words of one row in one block.
    GROUPS: gl.constexpr = 128 // GROUP_SIZE  # The quantization groups of a block.
    IS_WHOLE: gl.constexpr = first_block + gl.num_warps() * MMA_N <= K_BLOCKS
    warp, row, lane = _indices(MMA_M, 32, gl.DotOperandLayout(0, MMA, k_width=8))
    start = first_block + warp * MMA_N
    code_ptrs = codes + (start * ROWS + _weight_rows(row, N, GATED)) * WORDS + lane
    words: gl.tuple = ()
    for index in gl.static_range(MMA_N):
        for first_word in gl.static_range(0, WORDS, 32):
            offset = index * ROWS * WORDS + first_word
            words += (
                gl.load(code_ptrs + offset, (start < K_BLOCKS - index) | IS_WHOLE, 0, eviction_policy="evict_first"),
            )
    warp, row, block = _indices(MMA_M, MMA_N, MMA)
    block += first_block + warp * MMA_N
    scale_ptrs = scales + block * GROUPS * ROWS + _weight_rows(row, N, GATED)
    scales_zeros: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        scales_zeros += (gl.load(scale_ptrs + group * ROWS, (block < K_BLOCKS) | IS_WHOLE, 0),)
    return words, scales_zeros


@gluon.jit
def _masked(words: gl.tensor, like: gl.tensor, PART: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    SLOT: gl.constexpr = PART % (16 // BITS)
    PTX: gl.constexpr = _mask_ptx(SLOT, BITS, _bit_offset(SLOT, BITS, like.dtype == gl.bfloat16))
    return gl.inline_asm_elementwise(PTX, "=r,r", [words], like.dtype, is_pure=True, pack=2)


@gluon.jit
def _multiply(
    acc: gl.tensor, words: gl.tuple, scales_zeros: gl.tuple, x_parts: gl.tuple, BITS: gl.constexpr
) -> gl.tensor:
    """Adds each block's products to that block's column of `acc` [warps, MMA_M, MMA_N]."""
    PARTS_PER_GROUP: gl.constexpr = 4 // len(scales_zeros)
    MMA: gl.constexpr = acc.type.layout
    _, _, column = _indices(MMA_M, MMA_N, MMA)
    ones = gl.full_like(words[0], 0x1111 if BITS == 4 else 0x0101)
    for group in gl.static_range(len(scales_zeros)):
        x_sums, sums = gl.zeros_like(acc), gl.zeros_like(acc)
        for part in gl.static_range(group * PARTS_PER_GROUP, (group + 1) * PARTS_PER_GROUP):
            x_sums = mma_v2(_masked(ones, x_parts[part], part, BITS), x_parts[part], x_sums)
        for block in gl.static_range(MMA_N):
            products = gl.zeros_like(acc)
            for part in gl.static_range(group * PARTS_PER_GROUP, (group + 1) * PARTS_PER_GROUP):
                own = words[(block * 4 + part) * BITS // 16]
                products = mma_v2(_masked(own, x_parts[part], part, BITS), x_parts[part], products)
            sums = gl.where(column == block, products, sums)
        zero = (scales_zeros[group] & 255).to(gl.float32)  # The low byte of a float32 scale holds its zero point.
        scale = (scales_zeros[group] & -256).to(gl.float32, bitcast=True)
        acc += (sums - zero * x_sums) * scale
    return acc


@launchable
@gluon.jit
def _weight_only_gemv(
    out: gl.tensor,
    x: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    norm_weight: gl.tensor,
    eps: float,
    scale: float,
    N: gl.constexpr,
    K: gl.constexpr,
    K_BLOCKS: gl.constexpr,
    BITS: gl.constexpr,
    GROUP_SIZE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    ACCUMULATE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The warps split K. Weights do not depend on the kernel before, so their first blocks load early."""
    pdl_launch_dependents(PDL)
    GATED: gl.constexpr = ACTIVATION is not None
    STEP: gl.constexpr = gl.num_warps() * MMA_N
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, MMA_M, MMA_N])
    IS_BFLOAT16: gl.constexpr = x.dtype.element_ty == gl.bfloat16
    words, scales_zeros = _load_weights((codes, scales), 0, N, K_BLOCKS, BITS, GROUP_SIZE, GATED, MMA)
    if PDL and norm_weight is not None:  # noqa: SIM102
        if gl.program_id(0) == 0:  # One program fetches the norm weight for all. A cache line holds 32 floats.
            line = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            prefetch(norm_weight + gl.minimum(line * 32, K - 1))
    pdl_wait(PDL)

    # The least subnormal is 2**-133 in bfloat16, too little for float32 sums unless the activations grow.
    GROWTH: gl.constexpr = 90 if IS_BFLOAT16 else 0
    rstd = 1.0
    if norm_weight is not None:
        squares = gl.zeros((gl.num_warps(), 32, MMA_N), gl.float32, gl.DotOperandLayout(1, MMA, k_width=8))
        for first in gl.static_range(0, K_BLOCKS, STEP):
            raw = _load_activations(x, first, K, MMA)
            for part in gl.static_range(4):
                squares += raw[part] * raw[part]
        rstd = gl.rsqrt(gl.sum(gl.sum(gl.sum(squares, 1), 1), 0) / K + eps)
    acc = gl.zeros((gl.num_warps(), MMA_M, MMA_N), gl.float32, MMA)
    for first in gl.static_range(0, K_BLOCKS, STEP):
        if first > 0:
            words, scales_zeros = _load_weights((codes, scales), first, N, K_BLOCKS, BITS, GROUP_SIZE, GATED, MMA)
        raw = _load_activations(x, first, K, MMA)
        x_parts: gl.tuple = ()
        for part in gl.static_range(4):
            x_part = raw[part] * (rstd * 2.0 ** (GROWTH - _bit_offset(part, BITS, IS_BFLOAT16)))
            if norm_weight is not None:
                x_part *= _load_activations(norm_weight, first, K, MMA)[part]
            x_parts += (x_part.to(x.dtype.element_ty),)
        acc = _multiply(acc, words, scales_zeros, x_parts, BITS)

    y = gl.sum(gl.sum(acc, 2), 0) * 2.0 ** ((133 if IS_BFLOAT16 else 24) - GROWTH)
    if bias is not None:
        y += gl.load(bias + _weight_rows(gl.arange(0, MMA_M, y.type.layout), N, GATED)).to(gl.float32)
    if GATED:
        gate, up = gl.split(y.reshape(2, MMA_M // 2).permute(1, 0))
        y = act_and_mul(gate, up, ACTIVATION)
    offs_n = gl.program_id(0) * y.shape[0] + gl.arange(0, y.shape[0], y.type.layout)
    y *= scale
    if ACCUMULATE:
        y += gl.load(out + offs_n, offs_n < N, 0.0).to(gl.float32)
    gl.store(out + offs_n, y, offs_n < N)
