"""A layer's experts, and the ways in which checkpoints store them."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.activation import is_gated
from aserve.layers.mlp import GatedMLP, SquaredReluMLP, kernel_activation
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import ExpertWeights, Fusion, Routed, WeightFormat, select_experts, split_outputs
from aserve.layers.quant.loader import MatrixLoader
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Source, Tensors

_STACKED = ("experts.gate_up_proj", "experts.down_proj")  # How transformers holds all experts, and may save them.


class Experts:
    """Shared experts are cut to the routed ones' size where they can be, and become experts that every token takes."""

    _stacked = _STACKED
    shared_mlp: GatedMLP | SquaredReluMLP | None  # Those that cannot be cut.

    def __init__(
        self,
        scope: Scope,
        *,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        activation: str,
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        shared_size: int = 0,
        shared_name: str = "shared_experts",
    ) -> None:
        """`names` are those of one expert's projections, and `shared_size` is the shared MLP's channels."""
        if shared_size < 0:
            raise StartError(
                f"The config's n_shared_experts is {shared_size // intermediate_size}, but it cannot be negative."
            )
        self.activation = self._kernel_activation(activation)
        self._activation_name = activation
        self.tp_group = scope.tp_group
        self.hidden_size, self.num_routed = hidden_size, num_experts
        self._names, self._shared_name = names, shared_name
        loader = scope.matrix_loader
        self.format = format = self._find_format(scope)
        self._shard = shard = self._shard_channels(intermediate_size)
        format.check_shard(scope.prefix + self._weight_names("experts.0")[-1], shard.columns)

        self.num_shared, rest = divmod(shared_size, intermediate_size)
        self.shared_mlp = None
        can_split = not rest and (self.num_shared == 1 or format.can_split_inputs(shard.size))
        if shared_size and not (can_split and loader.common_format(self._weight_names(shared_name)) == format):
            self.num_shared, self.shared_mlp = 0, self._make_mlp(scope / shared_name, shared_size)

        total = num_experts + self.num_shared
        self.weights = ExpertWeights(
            gate_up=format.allocate(scope.empty, [shard.size] * (len(names) - 1), hidden_size, total),
            down=format.allocate(scope.empty, [hidden_size], shard, total),
        )
        self._allocate_biases(scope)
        format.add_kernel_check(scope.kernel_checks, self.weights, self.activation)
        scope.declare(partial(self._params, loader))

    def __call__(self, x: Tensor, routed: Routed, fusion: Fusion) -> Tensor:
        return self.format.experts(self.weights, x, routed, self.activation, fusion)

    def _kernel_activation(self, name: str) -> str:
        return kernel_activation(name)

    def _allocate_biases(self, scope: Scope) -> None:
        """Most experts have none."""

    def _make_mlp(self, scope: Scope, intermediate_size: int) -> GatedMLP | SquaredReluMLP:
        return GatedMLP(scope, self.hidden_size, intermediate_size, self._activation_name)

    def _find_format(self, scope: Scope) -> WeightFormat:
        if scope.has(self._stacked[0]):
            return scope.matrix_loader.common_format(self._stacked)
        experts = range(self.num_routed if scope.stored_names else 1)  # Without tensors, the first stands for all.
        return scope.matrix_loader.common_format(chain(*(self._weight_names(f"experts.{index}") for index in experts)))

    def _shard_channels(self, intermediate_size: int) -> Shard:
        return self.tp_group.shard(intermediate_size, "channels of an expert")

    def _weight_names(self, module: str) -> list[str]:
        return [f"{module}.{name}.weight" for name in self._names]

    def _params(self, loader: MatrixLoader, tensors: Tensors) -> Iterator[Param]:
        num_routed, hidden_size, shard = self.num_routed, self.hidden_size, self._shard
        if tensors and not any(loader.prefix + name in tensors for name in self._stacked):
            for index in range(num_routed):
                yield from self._one_expert(loader, tensors, f"experts.{index}", shard, index)
        else:
            outputs = shard + shard if is_gated(self.activation) else shard
            gate_up = loader.source(self._stacked[0], (num_routed, outputs.whole, hidden_size), outputs)
            down = loader.source(self._stacked[1], (num_routed, hidden_size, shard.whole), shard.columns)
            if _are_transposed(tensors, gate_up, down):
                gate_up, down = gate_up._replace(transposed=True), down._replace(transposed=True)
            yield loader.param(tensors, gate_up, self.format, select_experts(self.weights.gate_up, slice(num_routed)))
            yield loader.param(tensors, down, self.format, select_experts(self.weights.down, slice(num_routed)))
        if self.num_shared:
            shared = self.tp_group.shard(self.num_shared * shard.whole, "channels of the shared experts")
            for index, part in enumerate(shared.chunk(self.num_shared), num_routed):
                yield from self._one_expert(loader, tensors, self._shared_name, part, index)

    def _one_expert(
        self, loader: MatrixLoader, tensors: Tensors, module: str, shard: Shard, index: int
    ) -> Iterator[Param]:
        """Loads the channels `shard` of a stored MLP as expert `index`."""
        *up_names, down_name = self._weight_names(module)
        halves = split_outputs(select_experts(self.weights.gate_up, index), [shard.size] * len(up_names))
        for name, half in zip(up_names, halves, strict=True):
            yield loader.param(tensors, loader.source(name, (shard.whole, self.hidden_size), shard), self.format, half)
        down = loader.source(down_name, (self.hidden_size, shard.whole), shard.columns)
        yield loader.param(tensors, down, self.format, select_experts(self.weights.down, index))


def _are_transposed(tensors: Tensors, *stacks: Source) -> bool:
    """As Qwen3-VL was published. One stack may be square, so it takes both to tell."""
    if any(stack.name not in tensors or tensors[stack.name].element_size() == 1 for stack in stacks):
        return False
    shapes = [(tensors[stack.name].shape, stack.shape) for stack in stacks]
    are_swapped = all(stored == (experts, inputs, outputs) for stored, (experts, outputs, inputs) in shapes)
    return are_swapped and any(stored != needed for stored, needed in shapes)


class SquaredReluExperts(Experts):
    """They have no gate, so `weights.gate_up` holds only the up projections."""

    _stacked = ("experts.up_proj", "experts.down_proj")

    def __init__(self, scope: Scope, **sizes: Any) -> None:
        super().__init__(scope, **sizes, activation="relu2", names=("up_proj", "down_proj"))

    def _kernel_activation(self, name: str) -> str:
        return name

    def _make_mlp(self, scope: Scope, intermediate_size: int) -> SquaredReluMLP:
        return SquaredReluMLP(scope, self.hidden_size, intermediate_size)


class InterleavedExperts(Experts):
    """Stacks with biases, whose gate and up outputs alternate. In float they are stored as [experts, in, out]."""

    def __init__(self, scope: Scope, *, hidden_size: int, intermediate_size: int, num_experts: int) -> None:
        sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_experts": num_experts}
        super().__init__(scope, **sizes, activation="swigluoai")  # type: ignore[arg-type]

    def _allocate_biases(self, scope: Scope) -> None:
        experts = self.num_routed
        self._biases = scope.empty(experts, 2 * self._shard.size), scope.empty(experts, self.hidden_size)
        gate_up_bias, down_bias = self._biases
        self.weights = self.weights._replace(
            gate_up_bias=gate_up_bias, down_bias=self.tp_group.on_first_rank(down_bias)
        )

    def _find_format(self, scope: Scope) -> WeightFormat:
        return scope.matrix_loader.common_format(_STACKED)

    def _shard_channels(self, intermediate_size: int) -> Shard:
        """gpt-oss has 90 blocks of 32 channels, which four or eight ranks can only share unevenly."""
        if self.format.input_block == 1:
            return super()._shard_channels(intermediate_size)
        return self.tp_group.shard_blocks(intermediate_size, self.format.input_block, "channels of an expert")

    def _params(self, loader: MatrixLoader, tensors: Tensors) -> Iterator[Param]:
        experts, hidden_size, channels = self.num_routed, self.hidden_size, self._shard.whole
        (span,) = self._shard.spans
        outputs = Shard(2 * channels, tuple(range(2 * span.start + half, 2 * span.stop, 2) for half in range(2)))
        gate_up = loader.source(_STACKED[0], (experts, 2 * channels, hidden_size), outputs)
        down = loader.source(_STACKED[1], (experts, hidden_size, channels), self._shard.columns)
        yield loader.param(tensors, gate_up._replace(transposed=True), self.format, self.weights.gate_up)
        yield loader.param(tensors, down._replace(transposed=True), self.format, self.weights.down)
        for weight, shard, bias in zip((gate_up, down), (outputs.columns, None), self._biases, strict=True):
            yield Param((Source(f"{weight.name}_bias", weight.shape[:2], loader.dtype, shard),), bias.copy_)
