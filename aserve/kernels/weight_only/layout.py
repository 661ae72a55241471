"""The one layout into which AWQ, GPTQ, compressed-tensors and NVFP4 weights are repacked, and its plain torch form.

A matrix [N, K] lies with its blocks of 128 inputs outermost, so that a GEMM's tile is contiguous:

    codes     int16 [blocks, N, 32]        nibble j of word i is the block's input 32 j + i
    scales    int32 [groups, N, 1]         a float32 scale whose lowest byte is replaced by the zero point

8-bit codes take 64 words, of which each 32 hold 64 inputs. K is padded with scales of zero. NVFP4 has four of its FP8
scales in each int32, and one more tensor. So has an act-order matrix, whose columns are sorted by group:

    row_scales     float32 [N, 1]          NVFP4's global scale, for each row, since q, k and v have their own
    input_order    int32 [runs, columns]   each column's input, or -1; one row for each equal run of the matrix's rows

Experts add a first dimension to each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.moe.mxfp4 import e2m1_values

BLOCK_K, LANES = 128, 32
BITS = {"int4": 4, "int8": 8, "nvfp4": 4}  # By code type.
NVFP4_GROUP = 16
NO_INPUT = -1


class PackedWeight(NamedTuple):
    code_type: str
    codes: Tensor
    scales: Tensor
    row_scales: Tensor | None = None
    input_order: Tensor | None = None

    @classmethod
    def of(cls, code_type: str, matrix: Sequence[Tensor]) -> "PackedWeight":
        """From the tensors in the order above."""
        codes, scales, *rest = matrix
        last = rest[0] if rest else None
        return cls(code_type, codes, scales, *((last, None) if code_type == "nvfp4" else (None, last)))

    @property
    def num_rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def num_blocks(self) -> int:
        return self.codes.shape[-3]

    @property
    def group_size(self) -> int:
        return NVFP4_GROUP if self.code_type == "nvfp4" else BLOCK_K * self.num_blocks // self.scales.shape[-3]

    @property
    def run_size(self) -> int:
        """The rows that share an order of the inputs."""
        return self.num_rows // (1 if self.input_order is None else self.input_order.shape[-2])


def pack_codes(out: Tensor, codes: Tensor, bits: int) -> None:
    """From unsigned `codes` [..., N, at most the columns of `out`]."""
    padded = F.pad(codes, (0, out.shape[-3] * BLOCK_K - codes.shape[-1])).to(torch.int16)
    by_slot = padded.unflatten(-1, (out.shape[-3], -1, 16 // bits, LANES))
    words = by_slot[..., 0, :]
    for slot in range(1, 16 // bits):
        words = words | by_slot[..., slot, :] << slot * bits
    out.copy_(words.flatten(-2).transpose(-2, -3))


def pack_integer_scales(out: Tensor, scales: Tensor, zeros: Tensor) -> None:
    """From [..., N, groups] each. A scale keeps 16 significant bits, more than checkpoints store."""
    words = (scales.float().contiguous().view(torch.int32) + 128) & ~255 | zeros.int()
    out[..., 0].copy_(F.pad(words, (0, out.shape[-3] - words.shape[-1])).mT)


def pack_nvfp4_scales(out: Tensor, scales: Tensor) -> None:
    """From float8_e4m3fn [..., N, groups]."""
    padded = F.pad(scales.view(torch.uint8), (0, 4 * out.shape[-3] - scales.shape[-1]))
    out[..., 0].copy_(padded.contiguous().view(torch.int32).mT)


def unpack(weight: PackedWeight, in_features: int) -> Tensor:
    """One matrix in float32, [N, in_features]."""
    bits, words = BITS[weight.code_type], weight.codes.transpose(0, 1).unflatten(-1, (-1, 1, LANES))
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)
    codes = (words >> shifts[:, None] & (1 << bits) - 1).reshape(weight.num_rows, -1, weight.group_size)
    scales = weight.scales.transpose(0, 1).contiguous()
    if weight.row_scales is not None:
        factors = scales.view(torch.float8_e4m3fn).float().flatten(1) * weight.row_scales
        columns = (e2m1_values(codes) * factors[..., None]).flatten(1)
    else:
        columns = codes.float().sub_(scales & 255).mul_((scales & ~255).view(torch.float32)).flatten(1)
    if weight.input_order is None:
        return columns[:, :in_features]
    places = weight.input_order.long().repeat_interleave(weight.run_size, 0) - NO_INPUT
    return columns.new_empty((len(columns), 1 + in_features)).scatter_(1, places, columns)[:, 1:]
