"""Mamba-2 in plain torch: the CPU path, and what the kernels are compared with."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.mamba.state import MambaShape, MambaWeights
from aserve.kernels.recurrent.reference import walk_step
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)

_BLOCK = 64


def reference_mamba(
    out: Tensor,
    zxbcdt: Tensor,
    weights: MambaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: MambaShape,
    commits: bool,
) -> None:
    z, inputs = zxbcdt.float().split([shape.inner_size, shape.ring_channels], dim=1)
    mixed = torch.zeros_like(z)
    walk_step(mixed, inputs, partial(_selective_scan, weights=weights, shape=shape), paged, step, shape, commits)
    out.copy_(mixed * F.silu(z))


def _selective_scan(window: Tensor, state: Tensor, weights: MambaWeights, shape: MambaShape) -> tuple[Tensor, Tensor]:
    count, heads, groups = len(window) - shape.conv_size + 1, shape.num_heads, shape.num_groups
    raw, dt = window.split([shape.conv_channels, heads], dim=1)
    conv = F.silu(sum((raw[tap : tap + count] * weight for tap, weight in enumerate(weights.conv)), weights.conv_bias))

    # From here on, tensors are [heads, tokens, ...].
    x = conv[:, : shape.inner_size].unflatten(1, (heads, shape.head_dim)).transpose(0, 1)
    B, C = (
        part.unflatten(1, (groups, shape.state_dim)).repeat_interleave(heads // groups, dim=1).transpose(0, 1)
        for part in conv[:, shape.inner_size :].chunk(2, dim=1)
    )
    dt = F.softplus(dt[len(dt) - count :] + weights.dt_bias).clamp(*weights.dt_limits.tolist()).T[..., None]
    log_decay, scaled = -weights.A_log.exp()[:, None, None] * dt, x * dt
    out, state = weights.D[:, None, None] * x, state.view(heads, shape.head_dim, shape.state_dim)
    for first in range(0, count, _BLOCK):
        block = slice(first, first + _BLOCK)
        G = log_decay[:, block].cumsum(1)
        scores = C[:, block] @ B[:, block].mT * (G - G.mT).tril().exp().tril()
        out[:, block] += G.exp() * C[:, block] @ state.mT + scores @ scaled[:, block]
        state = G[:, -1:].exp() * state + ((G[:, -1:] - G).exp() * scaled[:, block]).mT @ B[:, block]
    return out.transpose(0, 1).flatten(1), state.flatten()
