"""Gated activations: the first half of each row, activated, times the second half."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import cdiv, custom_op, pdl_launch_dependents, pdl_options, pdl_wait

_BLOCK = 1024


def reference_gate(x: Tensor, activation: str) -> Tensor:
    """`activation` is "silu" or "gelu_tanh"."""
    gate, up = x.chunk(2, dim=-1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


@custom_op("out")
def triton_gate(out: Tensor, x: Tensor, activation: str) -> None:
    rows, width = out.shape
    _gate[(rows * cdiv(width, _BLOCK),)](out, x, width, _BLOCK, activation, **pdl_options(x.device))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh y) / 2 is sigmoid(2y).


@triton.jit
def _gate(
    out: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    pdl_wait(PDL)
    gate = tl.load(x + row * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, activate(gate, ACTIVATION) * up, inside)
