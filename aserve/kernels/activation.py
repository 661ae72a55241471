"""Gated activations: `activation(gate) * up`. "swigluoai" is gpt-oss's form, which also clamps and shifts.

"relu2" has no gate. It is `relu(up) * up`, so the one projection stands for both.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.launch import cdiv, custom_op, launchable, pdl_launch_dependents, pdl_options, pdl_wait

SWIGLU_ALPHA, SWIGLU_LIMIT = tl.constexpr(1.702), tl.constexpr(7.0)
_BLOCK = 1024


def is_gated(activation: str | None) -> bool:
    return activation not in (None, "relu2")


def apply_gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if not gate.is_cuda:
        return reference_act_and_mul(gate, up, activation)
    out = up.new_empty(up.shape)
    triton_act_and_mul(out, gate, up, activation)
    return out


def reference_act_and_mul(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(gate) * up
    if activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    if activation == "sigmoid":
        return gate.sigmoid() * up
    if activation == "relu2":
        return gate.relu() * up
    gate, up = gate.clamp(max=SWIGLU_LIMIT.value), up.clamp(-SWIGLU_LIMIT.value, SWIGLU_LIMIT.value)
    return gate * torch.sigmoid(SWIGLU_ALPHA.value * gate) * (up + 1)


def reference_gate(x: Tensor, activation: str) -> Tensor:
    """For rows that are `gate`, then `up`."""
    gate, up = x.chunk(2, dim=-1) if is_gated(activation) else (x, x)
    return reference_act_and_mul(gate, up, activation)


def triton_gate(out: Tensor, x: Tensor, activation: str) -> None:
    gate, up = x.chunk(2, dim=-1)
    triton_act_and_mul(out, gate, up, activation)


@custom_op("out")
def triton_act_and_mul(out: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    M, N = out.shape
    _act_and_mul[(M * cdiv(N, _BLOCK),)](
        out=out,
        gates=gate,
        ups=up,
        gate_stride=gate.stride(0),
        up_stride=up.stride(0),
        N=N,
        BLOCK=_BLOCK,
        ACTIVATION=activation,
        **pdl_options(out.device),
    )


@triton.jit
def act_and_mul(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh y) / 2 is sigmoid(2y).
        return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "sigmoid":
        return tl.sigmoid(gate) * up
    elif ACTIVATION == "relu2":
        return tl.maximum(gate, 0.0) * up
    else:
        gate = tl.minimum(gate, SWIGLU_LIMIT)
        return gate * tl.sigmoid(gate * SWIGLU_ALPHA) * (tl.clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1.0)


@launchable
@triton.jit
def _act_and_mul(
    out: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    gate_stride: int,
    up_stride: int,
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
    gate = tl.load(gates + row * gate_stride + offs, mask, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + offs, mask, 0.0).to(tl.float32)
    tl.store(out + row * N + offs, act_and_mul(gate, up, ACTIVATION), mask)
