"""What a weight format must do. Nothing outside its own class knows how a format's tensors are laid out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from aserve.layers.parallel import ROWS, Shard
from aserve.layers.weights import KernelChecks, Source, Tensors

Matrix = tuple[Tensor, ...]
"""A weight [out_features, in_features], or a stack of experts' weights, as the tensors of its format.

Rows are the last dimension but one. The first tensor has a row for each output. Any other, such as scales, has a row
for each equal run of outputs.
"""

Allocate = Callable[..., Tensor]
"""`Scope.empty`."""


def select_experts(matrix: Matrix, experts: int | slice) -> Matrix:
    return tuple(tensor[experts] for tensor in matrix)


def split_outputs(matrix: Matrix, output_sizes: Sequence[int]) -> list[Matrix]:
    """Views of the projections that are stacked in one matrix."""
    total = sum(output_sizes)
    pieces = [tensor.split([size * tensor.shape[ROWS] // total for size in output_sizes], ROWS) for tensor in matrix]
    return list(zip(*pieces, strict=True))


class Fusion(NamedTuple):
    """The work around a product: `residual + scale * gate(rms_norm(x) @ weight.T + bias)`, less what is not given."""

    norm_weight: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None
    activation: str | None = None  # The outputs are then a gate half and an up half, and the result is their product.
    residual: Tensor | None = None  # It is consumed: the result may overwrite it.
    scale: float = 1.0


class Routed(NamedTuple):
    """The router's choices for each token. The first `num_shared` slots are the shared experts'."""

    topk_ids: Tensor  # [tokens, slots]
    topk_weights: Tensor  # [tokens, slots], in float32.
    num_shared: int


class ExpertWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None = None  # [experts, outputs]
    down_bias: Tensor | None = None


def expert_output(x: Tensor, fusion: Fusion) -> Tensor:
    """Where the experts' kernels write: onto the residual, if there is one."""
    return torch.empty_like(x) if fusion.residual is None else fusion.residual


class WeightFormat(ABC):
    """Instances are immutable and picklable, because torch.compile stores what a layer refers to."""

    name: str
    input_block: ClassVar[int] = 1  # Ranks may share a matrix unevenly, in multiples of this many inputs.

    @property
    def runs_as(self) -> "WeightFormat":
        """Another format, if weights that are stored in this one must be converted."""
        return self

    @abstractmethod
    def allocate(self, empty: Allocate, output_sizes: Sequence[int], inputs: int | Shard, *experts: int) -> Matrix:
        """One matrix for projections of these sizes, stacked so that `split_outputs` can part them again."""

    def can_split_inputs(self, in_features: int) -> bool:
        """Whether a stored matrix can be cut into pieces of this many inputs."""
        return True

    def check_shard(self, name: str, shard: Shard) -> None:  # noqa: B027
        """Raises IndivisibleError for a shard that this format cannot hold."""

    @abstractmethod
    def sources(self, tensors: Tensors, weight: Source) -> tuple[Source, ...] | None:
        """The tensors in which a checkpoint stores `weight` in this format, or None if it stores it otherwise."""

    @abstractmethod
    def copy(self, matrix: Matrix, shard: Shard, stored: Sequence[Tensor]) -> None:
        """Fills `matrix` from the tensors that `sources` named."""

    @abstractmethod
    def dequantize(self, shard: Shard, stored: Sequence[Tensor]) -> Tensor:
        """The float weight, from the tensors that `sources` named."""

    @abstractmethod
    def quantize(self, matrix: Matrix, weight: Tensor) -> None:
        """Fills `matrix` from a float weight."""

    def linear(self, matrix: Matrix, x: Tensor, fusion: Fusion) -> Tensor:
        """A format that is only ever given to experts need not have it."""
        raise NotImplementedError

    def linear_after_gate(
        self, matrix: Matrix, gate_up: Callable[[str | None], Tensor], activation: str, fusion: Fusion
    ) -> Tensor:
        """An MLP's down projection. `gate_up` runs the projection before it, with or without the activation."""
        return self.linear(matrix, gate_up(activation), fusion)

    @abstractmethod
    def experts(self, weights: ExpertWeights, x: Tensor, routed: Routed, activation: str, fusion: Fusion) -> Tensor:
        """The weighted sum of each token's experts. Of `fusion`, only the residual and the scale apply."""

    def add_kernel_check(self, checks: KernelChecks, weights: ExpertWeights, activation: str) -> None:  # noqa: B027
        """For a format whose kernels the start should compare with plain torch."""

    def add_linear_check(self, checks: KernelChecks, matrix: Matrix, in_features: int) -> None:  # noqa: B027
        """The same for a linear layer."""
