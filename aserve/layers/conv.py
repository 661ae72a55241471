"""The weight of the short convolution before a recurrent layer."""

import torch
from torch import Tensor

from aserve.layers.parallel import Shard
from aserve.layers.scope import Scope
from aserve.layers.weights import Param, Source


def declare_conv(scope: Scope, channels: Shard, conv_size: int) -> Tensor:
    """Stored as [channels, 1, conv_size], and held transposed."""
    weight = scope.empty(conv_size, channels.size, dtype=torch.float32)
    source = Source(f"{scope.prefix}conv1d.weight", (channels.whole, 1, conv_size), weight.dtype, channels.along(0))
    params = [Param((source,), lambda stored: weight.copy_(stored[:, 0].T))]
    scope.declare(lambda tensors: params)
    return weight
