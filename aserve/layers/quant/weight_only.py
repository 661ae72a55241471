"""What the formats share whose weights are repacked into `kernels/weight_only/`'s layout, and widened in the kernel."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.activation import is_gated
from aserve.kernels.weight_only.experts import reference_weight_only_experts, triton_weight_only_experts
from aserve.kernels.weight_only.linear import reference_weight_only_linear, triton_weight_only_linear
from aserve.kernels.weight_only.selfcheck import experts_error, linear_error
from aserve.layers.quant.base import ExpertWeights, Fusion, Matrix, Routed, WeightFormat, expert_output
from aserve.layers.weights import KernelChecks, Source, Tensors

_QUANTIZED_AT_ONCE = 1 << 26  # Elements; quantizing takes a few float32 copies of them.


class WeightOnlyFormat(WeightFormat):
    @property
    @abstractmethod
    def code_type(self) -> str:
        """As the kernels name it."""

    @abstractmethod
    def stored_as(self, out_features: int, in_features: int) -> tuple[list[Source], list[Source]]:
        """A module's tensors, named without the module: those that are read, and those that it may hold as well."""

    def check_values(self, module: str, tensors: Tensors, out_features: int, in_features: int) -> None:
        """Raises StartError for stored values that the kernels would misread."""

    def sources(self, tensors: Tensors, weight: Source) -> tuple[Source, ...] | None:
        """They are not sharded, because a shard may cut through words and groups."""
        module, (*_, out_features, in_features) = weight.name.removesuffix("weight"), weight.shape
        needed, optional = (
            [source._replace(name=module + source.name) for source in sources]
            for sources in self.stored_as(out_features, in_features)
        )
        if not any(source.name in tensors and source.name != weight.name for source in needed):
            return None
        if in_features % 16:
            raise StartError(f"{weight.name} has {in_features} inputs, but {self.name} needs a multiple of 16.")
        self.check_values(module, tensors, out_features, in_features)
        return (*needed, *(source for source in optional if source.name in tensors))

    def linear(self, matrix: Matrix, x: Tensor, fusion: Fusion) -> Tensor:
        out_features = matrix[0].shape[-2] // (2 if fusion.activation else 1)
        out = x.new_empty((x.shape[0], out_features)) if fusion.residual is None else fusion.residual
        run = triton_weight_only_linear if x.is_cuda else reference_weight_only_linear
        run(
            out,
            x,
            list(matrix),
            self.code_type,
            fusion.bias,
            fusion.norm_weight,
            fusion.eps,
            fusion.activation,
            accumulate=fusion.residual is not None,
            scale=fusion.scale,
        )
        return out

    def experts(self, weights: ExpertWeights, x: Tensor, routed: Routed, activation: str, fusion: Fusion) -> Tensor:
        out = expert_output(x, fusion)
        run = triton_weight_only_experts if x.is_cuda else reference_weight_only_experts
        run(
            out,
            x,
            routed.topk_ids,
            routed.topk_weights,
            [*weights.gate_up, *weights.down],
            self.code_type,
            routed.num_shared,
            activation,
            accumulate=fusion.residual is not None,
            scale=fusion.scale,
            gate_up_bias=weights.gate_up_bias,
            down_bias=weights.down_bias,
        )
        return out

    def add_kernel_check(self, checks: KernelChecks, weights: ExpertWeights, activation: str) -> None:
        channels = weights.gate_up[0].shape[-2] // (2 if is_gated(activation) else 1)
        check = partial(experts_error, list(weights.down), self.code_type, channels)
        checks.setdefault(f"{self.code_type} experts", check)

    def add_linear_check(self, checks: KernelChecks, matrix: Matrix, in_features: int) -> None:
        checks.setdefault(f"{self.code_type} weights", partial(linear_error, list(matrix), self.code_type, in_features))


def in_pieces(matrix: Matrix, weight: Tensor) -> Iterator[tuple[Sequence[Tensor], Tensor]]:
    """A stack of experts a few at a time, each with its floats in float32."""
    if weight.dim() == 2:
        yield matrix, weight.float()
        return
    step = max(_QUANTIZED_AT_ONCE // weight[0].numel(), 1)
    for *tensors, floats in zip(*(tensor.split(step) for tensor in (*matrix, weight)), strict=True):
        yield tensors, floats.float()


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, lowest bits first, as uint8."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)
