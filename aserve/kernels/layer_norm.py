"""LayerNorm of rows, optionally of their sum with a residual, as a post-norm encoder has it after every branch."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import launchable, next_power_of_2


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None = None) -> Tensor:
    """`layer_norm(x + residual)` of [rows, hidden_size]. `x` is consumed if there is a residual."""
    return (triton_layer_norm if x.is_cuda else reference_layer_norm)(x, weight, bias, eps, residual)


def reference_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None) -> Tensor:
    return F.layer_norm(x if residual is None else x.add_(residual), weight.shape, weight, bias, eps)


def triton_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None) -> Tensor:
    out, block = x.new_empty(x.shape), next_power_of_2(x.shape[1])
    _layer_norm[(len(x),)](
        out=out,
        x=x.contiguous(),
        residual=None if residual is None else residual.contiguous(),
        weight=weight,
        bias=bias,
        eps=eps,
        HIDDEN_SIZE=x.shape[1],
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return out


@launchable
@triton.jit
def _layer_norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs = tl.arange(0, BLOCK)
    mask, offs_row = offs < HIDDEN_SIZE, tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + offs
    y = tl.load(x + offs_row, mask, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + offs_row, mask, 0.0).to(tl.float32)
    y = tl.where(mask, y - tl.sum(y) / HIDDEN_SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / HIDDEN_SIZE + eps) * tl.load(weight + offs, mask, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + offs, mask, 0.0).to(tl.float32)
    tl.store(out + offs_row, y, mask)
