"""The layers that encoders are made of. They keep nothing between steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.errors import StartError
from aserve.kernels.attention import varlen
from aserve.kernels.gemm.linear_gelu import linear_gelu
from aserve.kernels.layer_norm import layer_norm
from aserve.layers.linear import Linear
from aserve.layers.scope import Scope

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "identity": lambda x: x,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": torch.tanh,
}


class PackedBatch(NamedTuple):
    """Whole sequences laid end to end, and then any padding."""

    tokens: Tensor
    positions: Tensor
    token_types: Tensor
    cu_seqlens: Tensor  # The offset of each sequence, and the end of the last, which unused entries repeat.


def find_activation(name: str) -> Function:
    if name not in _ACTIVATIONS:
        raise StartError(f"The activation {name!r} is not supported; aserve knows {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


class LayerNorm:
    def __init__(self, scope: Scope, size: int, eps: float, bias: bool = True) -> None:
        self.weight = scope.param("weight", size, dummy_value=1.0)
        self.bias = scope.param("bias", size) if bias else None
        self.eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Of the sum of the two, which consumes `x`."""
        return layer_norm(x, self.weight, self.bias, self.eps, residual)


class EncoderAttention:
    """`residual + attention(x)`, both ways within each sequence. The residual is consumed."""

    def __init__(
        self,
        scope: Scope,
        config: Any,
        qkv_names: Sequence[str],
        output_name: str,
        *,
        bias: bool = True,
        window: int | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """`qkv_names` are those of three projections, or of one that holds all."""
        size, heads = config.hidden_size, config.num_attention_heads
        if size % heads:
            raise StartError(f"The config has a hidden_size of {size}, which {heads} heads cannot share evenly.")
        self.qkv_proj = Linear(scope, size, dict.fromkeys(qkv_names, 3 * size // len(qkv_names)), bias)
        self.o_proj = Linear(scope, size, {output_name: size}, bias)
        self.heads, self.window, self.cos_sin_cache = heads, window, cos_sin_cache
        name = f"Encoder attention, {heads} heads of {size // heads}" + (f", {window} to each side" if window else "")
        scope.kernel_checks[name] = partial(varlen.relative_error, heads, size // heads, window, scope.device)

    def __call__(self, x: Tensor, batch: PackedBatch, residual: Tensor | None = None) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(1, (3, self.heads, -1))
        if self.cos_sin_cache is not None:
            cos, sin = self.cos_sin_cache[batch.positions][:, None, None].chunk(2, dim=-1)
            first, second = qkv[:, :2].chunk(2, dim=-1)
            turned = torch.addcmul(first * cos, second, sin, value=-1)
            second.copy_(torch.addcmul(second * cos, first, sin))
            first.copy_(turned)
        return self.o_proj(varlen.varlen_attention(qkv, batch.cu_seqlens, self.window).flatten(1), residual=residual)


class EncoderMLP:
    """`residual + mlp(x)`. The residual is consumed."""

    def __init__(
        self, scope: Scope, config: Any, names: tuple[str, str], activation: str, bias: bool = True, gated: bool = False
    ) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        self.up_proj = Linear(scope, size, {names[0]: 2 * inner if gated else inner}, bias)
        self.down_proj = Linear(scope, inner, {names[1]: size}, bias)
        self.activation, self.gated = find_activation(activation), gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.gated:
            gate, up = self.up_proj(x).chunk(2, dim=-1)
            x = self.activation(gate) * up
        elif self.activation is F.gelu and self.up_proj.bias is not None:
            (weight,) = self.up_proj.matrix  # An encoder's weights are never quantized.
            x = linear_gelu(x, weight, self.up_proj.bias)
        else:
            x = self.activation(self.up_proj(x))
        return self.down_proj(x, residual=residual)
