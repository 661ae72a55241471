"""Gated DeltaNet in plain torch: the CPU path, and what the kernels are compared with."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.activation import reference_act_and_mul
from aserve.kernels.gated_delta.state import L2_EPS, GatedDeltaShape, GatedDeltaWeights
from aserve.kernels.norm import reference_rms_norm
from aserve.kernels.recurrent.reference import walk_step
from aserve.kernels.recurrent.state import (
    PagedState,
    StepIndices,
)

_BLOCK = 64


def reference_gated_delta(
    out: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: GatedDeltaShape,
    eps: float,
    gate_activation: str,
    commits: bool,
) -> None:
    qkv, z = qkvz.split([shape.conv_channels, qkvz.shape[1] - shape.conv_channels], dim=1)
    inputs, mixed = torch.cat([qkv, ba], dim=1).float(), torch.zeros_like(z, dtype=torch.float32)
    walk_step(mixed, inputs, partial(_delta_rule, weights=weights, shape=shape), paged, step, shape, commits)
    normed = reference_rms_norm(mixed.unflatten(1, (shape.num_v_heads, -1)), weights.norm, eps).flatten(1)
    out.copy_(reference_act_and_mul(z.float(), normed, gate_activation))


def _delta_rule(
    window: Tensor, state: Tensor, weights: GatedDeltaWeights, shape: GatedDeltaShape
) -> tuple[Tensor, Tensor]:
    count, heads = len(window) - shape.conv_size + 1, shape.num_v_heads
    raw, b, a = window.split([shape.conv_channels, heads, heads], dim=1)
    conv = F.silu(torch.stack([raw[tap : tap + count] * weight for tap, weight in enumerate(weights.conv)]).sum(0))
    key_dim = shape.num_k_heads * shape.head_k_dim
    q, k, v = conv.split([key_dim, key_dim, heads * shape.head_v_dim], dim=1)

    def normalized(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, shape.head_k_dim))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS.value)
        return x.repeat_interleave(heads // shape.num_k_heads, dim=1).transpose(0, 1)

    # From here on, tensors are [heads, tokens, ...].
    q, k, v = (
        normalized(q) * shape.head_k_dim**-0.5,
        normalized(k),
        v.unflatten(1, (heads, shape.head_v_dim)).transpose(0, 1),
    )
    beta = b[len(b) - count :].sigmoid().T[..., None]
    g = (-weights.A_log.exp() * F.softplus(a[len(a) - count :] + weights.dt_bias)).T[..., None]
    out, state = torch.empty_like(v), state.view(heads, shape.head_k_dim, shape.head_v_dim)
    for first in range(0, count, _BLOCK):
        block = slice(first, first + _BLOCK)
        G, keys = g[:, block].cumsum(1), k[:, block]
        decay = (G - G.mT).tril().exp().tril()
        interactions = (beta[:, block] * keys @ keys.mT * decay).tril(-1)
        errors = beta[:, block] * (v[:, block] - G.exp() * keys @ state)
        u = torch.linalg.solve_triangular(interactions, errors, upper=False, unitriangular=True)
        out[:, block] = G.exp() * q[:, block] @ state + (q[:, block] @ keys.mT * decay) @ u
        state = G[:, -1:].exp() * state + keys.mT @ ((G[:, -1:] - G).exp() * u)
    return out.transpose(0, 1).flatten(1), state.flatten()
