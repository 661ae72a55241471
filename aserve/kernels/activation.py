"""Gated activations (silu_and_mul, gelu_tanh_and_mul): `activation(gate) * up`, where a row is `gate`, then `up`."""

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
    M, N = out.shape
    _act_and_mul[(M * cdiv(N, _BLOCK),)](out, x, N=N, BLOCK=_BLOCK, ACTIVATION=activation, **pdl_options(x.device))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh y) / 2 is sigmoid(2y).


@triton.jit
def _act_and_mul(
    out: tl.tensor,
    x: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    n_blocks = (N + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // n_blocks).to(tl.int64)
    offs = tl.program_id(0) % n_blocks * BLOCK + tl.arange(0, BLOCK)
    mask = offs < N
    pdl_wait(PDL)
    gate = tl.load(x + row * 2 * N + offs, mask, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * N + N + offs, mask, 0.0).to(tl.float32)
    tl.store(out + row * N + offs, activate(gate, ACTIVATION) * up, mask)
