"""A mixture of experts in plain torch, for any weight format."""

from collections.abc import Callable

import torch
from torch import Tensor

from aserve.kernels.activation import reference_gate
from aserve.kernels.moe.routing import NO_EXPERT


def mix_experts(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    project: Callable[[Tensor, int, int], Tensor],
    biases: tuple[Tensor | None, Tensor | None],
    activation: str | None,
    accumulate: bool,
    scale: float,
) -> None:
    """`project(y, expert, index)` multiplies by gate_up (0) or down (1). Without `activation`, it gates for itself."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(topk_ids.flatten().tolist()) - {NO_EXPERT}:
        token, slot = torch.where(topk_ids == expert)
        y = x[token]
        for index, bias in enumerate(biases):
            y = project(reference_gate(y, activation) if index and activation else y, expert, index)
            y = y if bias is None else y + bias[expert]
        total.index_add_(0, token, y * topk_weights[token, slot, None])
    out.copy_(torch.add(out, total, alpha=scale) if accumulate else total * scale)
