"""From the tokens' hidden states to one vector for each request, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.layers.encoder import Function, find_activation
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Source


class Chunks(NamedTuple):
    """The runs of tokens in a step, one for each request. Those that end their prompts come first."""

    bounds: Tensor  # [chunks + 1]: offsets among the step's tokens.
    rows: Tensor
    starts: Tensor  # The position of each one's first token.
    positions: Tensor  # [tokens]
    num_finished: int


class Dense:
    """A head's projection. It sees one row for each request, so it needs none of `Linear`'s kernels."""

    def __init__(
        self, scope: Scope, in_features: int, out_features: int, activation: str = "identity", bias: bool = True
    ) -> None:
        self.weight = weight = scope.empty(out_features, in_features)
        params = [Param((Source(f"{scope.prefix}weight", tuple(weight.shape), weight.dtype),), weight.copy_)]
        scope.declare(lambda tensors: params)
        self.bias = scope.param("bias", out_features) if bias else None
        self.activation = find_activation(activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self.activation(F.linear(x, self.weight, self.bias))


class Pooler:
    """Reduces each prompt in every mode, joins the results, and puts them through the head's stages."""

    def __init__(self, modes: Sequence[str], stages: Sequence[Function], size: int) -> None:
        self.modes, self.stages, self.size = modes, stages, size

    def __call__(self, hidden: Tensor, chunks: Chunks, partials: Tensor) -> Tensor:
        """[finished chunks, size]. `partials` [modes, rows, hidden_size] carries a prompt from chunk to chunk."""
        pooled = [_pool(mode, hidden, chunks, partial) for mode, partial in zip(self.modes, partials, strict=True)]
        vectors = torch.cat(pooled, dim=1)[: chunks.num_finished]
        for stage in self.stages:
            vectors = stage(vectors)
        return vectors[:, : self.size].contiguous()


def _pool(mode: str, hidden: Tensor, chunks: Chunks, partial: Tensor) -> Tensor:
    """[chunks, hidden_size]: of each prompt up to the end of its chunk."""
    bounds = chunks.bounds
    if mode == "lasttoken":
        return hidden[bounds[1:] - 1].float()

    def reduce(values: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(values, reduction, offsets=bounds, unsafe=True)  # Its checks would synchronize.

    earlier = partial[chunks.rows]
    if mode == "cls":
        own, joined = hidden[bounds[:-1]].float(), earlier
    elif mode == "max":
        own = reduce(hidden.float(), "max")
        joined = torch.maximum(earlier, own)
    else:
        own = reduce(
            hidden.float() * (chunks.positions[:, None] + 1) if mode == "weightedmean" else hidden.float(), "sum"
        )
        joined = earlier + own
    pooled = partial[chunks.rows] = torch.where(chunks.starts[:, None] > 0, joined, own)

    lengths = (chunks.starts + bounds.diff())[:, None].float()
    match mode:
        case "mean":
            return pooled / lengths
        case "mean_sqrt_len_tokens":
            return pooled / lengths.sqrt()
        case "weightedmean":
            return pooled / (lengths * (lengths + 1) / 2)
    return pooled
