"""RMSNorm in place, of each group of `size` columns by itself. The last group may be shorter.

Where ranks share each group, they sum their `mean_squares` and pass the average on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import (
    cdiv,
    custom_op,
    launchable,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_options,
    pdl_wait,
)


def mean_squares(x: Tensor, size: int) -> Tensor:
    """[tokens, groups] in float32."""
    if not x.is_cuda:
        return reference_mean_squares(x, size)
    out = x.new_empty((x.shape[0], cdiv(x.shape[1], size)), dtype=torch.float32)
    triton_mean_squares(out, x, size)
    return out


def group_norm(x: Tensor, weight: Tensor, size: int, eps: float, summed: Tensor | None = None, ranks: int = 1) -> None:
    """It covers the first `len(weight)` columns. `summed` is the sum of the `mean_squares` of this many `ranks`."""
    (triton_group_norm if x.is_cuda else reference_group_norm)(x, weight, size, eps, summed, ranks)


def reference_mean_squares(x: Tensor, size: int) -> Tensor:
    return torch.stack([group.float().square().mean(1) for group in x.split(size, dim=1)], dim=1)


def reference_group_norm(x: Tensor, weight: Tensor, size: int, eps: float, summed: Tensor | None, ranks: int) -> None:
    columns = x[:, : len(weight)]
    means = reference_mean_squares(columns, size) if summed is None else summed / ranks
    columns.copy_(columns * torch.rsqrt(means + eps).repeat_interleave(size, dim=1)[:, : len(weight)] * weight)


@custom_op("out")
def triton_mean_squares(out: Tensor, x: Tensor, size: int) -> None:
    _launch(x, None, out, x.shape[1], size, 0.0, 1)


@custom_op("x")
def triton_group_norm(x: Tensor, weight: Tensor, size: int, eps: float, summed: Tensor | None, ranks: int) -> None:
    _launch(x, weight, summed, len(weight), size, eps, ranks)


def _launch(
    x: Tensor, weight: Tensor | None, means: Tensor | None, columns: int, size: int, eps: float, ranks: int
) -> None:
    block = next_power_of_2(size)
    _group_norm[(x.shape[0], cdiv(columns, size))](
        x=x,
        weight=weight,
        means=means,
        eps=eps,
        X_STRIDE=x.stride(0),
        COLUMNS=columns,
        SIZE=size,
        RANKS=ranks,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        **pdl_options(x.device),
    )


@launchable
@triton.jit
def _group_norm(
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    eps: float,
    X_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without a `weight`, it only fills `means`."""
    pdl_launch_dependents(PDL)
    token, group, offs = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    column = group * SIZE + offs
    mask = (offs < SIZE) & (column < COLUMNS)
    pdl_wait(PDL)
    y = tl.load(x + token * X_STRIDE + column, mask, 0.0).to(tl.float32)
    if weight is not None and means is not None:
        mean = tl.load(means + token * tl.num_programs(1) + group) / RANKS
    else:
        mean = tl.sum(y * y) / tl.minimum(SIZE, COLUMNS - group * SIZE)
    if weight is None:
        tl.store(means + token * tl.num_programs(1) + group, mean)
    else:
        tl.store(x + token * X_STRIDE + column, y * tl.rsqrt(mean + eps) * tl.load(weight + column, mask, 0.0), mask)
