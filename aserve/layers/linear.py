from collections.abc import Collection, Mapping

from torch import Tensor

from aserve.layers.lora import LinearLoRA
from aserve.layers.norm import RMSNorm
from aserve.layers.parallel import Shard
from aserve.layers.quant.base import Fusion, split_outputs
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Tensors


class Linear:
    """The checkpoint's projections named in `outputs`, stacked into one product.

    Sharded outputs make it column-parallel. Sharded inputs make it row-parallel: its result is then a partial sum, for
    the caller to all-reduce.
    """

    def __init__(
        self,
        scope: Scope,
        in_features: int | Shard,
        outputs: Mapping[str, int | Shard],
        bias: bool | Collection[str] = False,
    ) -> None:
        """`bias` may name the projections that have one."""
        loader, inputs = scope.matrix_loader, Shard.of(in_features)
        is_row_parallel = isinstance(in_features, Shard)
        shards = {name: Shard.of(size) for name, size in outputs.items()}
        sources = [
            loader.source(f"{name}.weight", (shard.whole, inputs.whole), inputs.columns if is_row_parallel else shard)
            for name, shard in shards.items()
        ]
        self.format = format = loader.common_format(f"{name}.weight" for name in outputs)
        format.check_shard(sources[0].name, inputs.columns)
        output_sizes = [size for shard in shards.values() for size in shard.sizes]
        self.matrix = matrix = format.allocate(scope.empty, output_sizes, inputs)
        format.add_linear_check(scope.kernel_checks, matrix, inputs.size)

        def params(tensors: Tensors) -> list[Param]:
            parts = split_outputs(matrix, [shard.size for shard in shards.values()])
            return [loader.param(tensors, source, format, part) for source, part in zip(sources, parts, strict=True)]

        scope.declare(params)
        self.inputs, self.outputs = inputs, {scope.prefix + name: shard for name, shard in shards.items()}
        self.lora: LinearLoRA | None = None
        scope.weights.linears.append(self)
        self.bias = _declare_bias(scope, shards, outputs if isinstance(bias, bool) else bias) if bias else None
        if is_row_parallel:
            self.bias = scope.tp_group.on_first_rank(self.bias)

    def __call__(
        self,
        x: Tensor,
        norm: RMSNorm | None = None,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """`residual + scale * gate(norm(x) @ weight.T + bias)`. The residual is consumed."""
        if self.lora is not None:  # An adapter reads the normalised input, and comes before the activation.
            x = x if norm is None else norm(x)
            y = self.format.linear(self.matrix, x, Fusion(bias=self.bias, residual=residual, scale=scale))
            return self.lora(y, x, activation, scale)
        norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        return self.format.linear(self.matrix, x, Fusion(norm_weight, eps, self.bias, activation, residual, scale))


def _declare_bias(scope: Scope, shards: Mapping[str, Shard], biased: Collection[str]) -> Tensor:
    sizes = [shard.size for shard in shards.values()]
    bias = scope.empty(sum(sizes))
    for (name, shard), part in zip(shards.items(), bias.split(sizes), strict=True):
        if name in biased:
            scope.param(f"{name}.bias", shard, into=part)
        else:
            scope.on_finalize(part.zero_)
    return bias
