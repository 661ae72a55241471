"""MXFP4 experts, as gpt-oss is published. They stay in 4 bits, and activations stay in the model's dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.launch import cdiv
from aserve.kernels.moe import mxfp4
from aserve.kernels.moe.mxfp4 import BLOCK_K, E2M1, GROUP
from aserve.layers.parallel import ROWS, Shard
from aserve.layers.quant.base import Allocate, ExpertWeights, Fusion, Matrix, Routed, WeightFormat, expert_output
from aserve.layers.weights import KernelChecks, Source, Tensors

_EXPERTS_AT_ONCE = 4  # Repacking takes a few bytes for each weight.


@dataclass(frozen=True)
class MXFP4Format(WeightFormat):
    """A matrix is its codes and its scales, as `kernels/moe/mxfp4.py` lays them out."""

    name: str = "mxfp4"
    input_block = GROUP

    def allocate(self, empty: Allocate, output_sizes: Sequence[int], inputs: int | Shard, *experts: int) -> Matrix:
        in_features = Shard.of(inputs).size
        if in_features % GROUP:
            raise StartError(
                f"MXFP4 has a scale for each {GROUP} inputs, but the config gives an expert {in_features}."
            )
        shape = (*experts, cdiv(in_features, BLOCK_K), sum(output_sizes))
        return empty(*shape, GROUP, dtype=torch.int16).transpose(-2, -3), empty(*shape, dtype=torch.int32).mT

    def sources(self, tensors: Tensors, weight: Source) -> tuple[Source, ...] | None:
        if f"{weight.name}_blocks" not in tensors:
            return None
        shard, shape = weight.shard, (*weight.shape[:-1], weight.shape[-1] // GROUP)
        assert shard is not None
        if shard.dim != ROWS:
            shard = shard.in_blocks(GROUP)
        scales = Source(f"{weight.name}_scales", shape, torch.uint8, shard)
        if (
            (stored := tensors.get(scales.name)) is not None
            and stored.dtype == torch.uint8
            and stored.max() > mxfp4.MAX_EXPONENT
        ):
            raise StartError(f"The scale {scales.name} holds NaN or a factor beyond 2**{mxfp4.MAX_EXPONENT - 127}.")
        return Source(f"{weight.name}_blocks", (*shape, GROUP // 2), torch.uint8, shard.along(shard.dim - 1)), scales

    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        for codes, scales, blocks, exponents in zip(
            *(t.split(_EXPERTS_AT_ONCE) for t in (*matrix, *stored)), strict=True
        ):
            mxfp4.pack(codes, scales, blocks.to(codes.device), exponents.to(codes.device))

    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        blocks, exponents = stored
        return mxfp4.widen(torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2), exponents)

    def quantize(self, matrix: Matrix, weight: Tensor) -> None:
        """Rounds to the nearest code, with the smallest scale that clips nothing."""
        for codes, scales, part in zip(*(t.split(_EXPERTS_AT_ONCE) for t in (*matrix, weight)), strict=True):
            groups = part.contiguous().unflatten(-1, (-1, GROUP))
            powers = (groups.abs().amax(-1).float() / E2M1[-1]).log2().ceil().clamp(-127, mxfp4.MAX_EXPONENT - 127)
            nibbles = mxfp4.nearest_e2m1(groups / powers.exp2()[..., None])
            mxfp4.pack(codes, scales, nibbles[..., ::2] | nibbles[..., 1::2] << 4, (powers + 127).to(torch.uint8))

    def experts(self, weights: ExpertWeights, x: Tensor, routed: Routed, activation: str, fusion: Fusion) -> Tensor:
        out = expert_output(x, fusion)
        run = mxfp4.triton_mxfp4_experts if x.is_cuda else mxfp4.reference_mxfp4_experts
        run(
            out,
            x,
            routed.topk_ids,
            routed.topk_weights,
            [*weights.gate_up, *weights.down],
            activation,
            accumulate=fusion.residual is not None,
            scale=fusion.scale,
            gate_up_bias=weights.gate_up_bias,
            down_bias=weights.down_bias,
        )
        return out

    def add_kernel_check(self, checks: KernelChecks, weights: ExpertWeights, activation: str) -> None:
        checks.setdefault("MXFP4 experts", partial(_kernel_error, weights, activation))


def _kernel_error(weights: ExpertWeights, activation: str, dtype: torch.dtype) -> float:
    """On two of the model's own experts, for one token and for many."""
    matrices, biases = [*weights.gate_up, *weights.down], (weights.gate_up_bias, weights.down_bias)
    device, errors = matrices[0].device, []
    for tokens in (1, 200):
        x = torch.randn(
            (tokens, matrices[2].shape[1]), generator=torch.Generator(device).manual_seed(0), device=device
        ).to(dtype)
        topk_ids = torch.arange(min(2, len(matrices[0])), dtype=torch.int32, device=device).repeat(tokens, 1)
        ours, theirs = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        rest = (topk_ids, torch.ones_like(topk_ids, dtype=torch.float32), matrices, activation, False, 1.0, *biases)
        mxfp4.triton_mxfp4_experts(ours, x, *rest)
        mxfp4.reference_mxfp4_experts(theirs, x.float(), *rest)
        errors.append((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    return torch.stack(errors).max().item()


MXFP4 = MXFP4Format()
