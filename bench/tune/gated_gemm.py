"""Times a candidate that the server does not use: an MLP's gate, up and activation in one kernel, on Hopper.

python -m bench.tune.gated_gemm [--models llama-3.1-8b,phi-3.5-mini]
"""

import argparse
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.testing import do_bench
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.activation import act_and_mul
from aserve.kernels.gemm.linear import cublas_linear
from aserve.kernels.launch import chip, pdl_launch_dependents, pdl_options, pdl_wait
from bench.shapes import SHAPES

BLOCK_M, BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)  # BLOCK_N counts outputs.
GROUP_M = tl.constexpr(16)


def gated_linear(out: Tensor, x: Tensor, weight: Tensor, activation: str) -> None:
    """All rows must begin at multiples of 16 bytes."""
    (M, K), N, num_sms = x.shape, out.shape[1], chip(x.device).num_sms
    _gated_gemm[(num_sms,)](
        out=TensorDescriptor.from_tensor(out, [BLOCK_M.value, BLOCK_N.value]),
        x=TensorDescriptor.from_tensor(x, [BLOCK_M.value, BLOCK_K.value]),
        weight=TensorDescriptor.from_tensor(weight.view(2, N, K), [2, BLOCK_N.value, BLOCK_K.value]),
        M=M,
        N=N,
        K=K,
        ACTIVATION=activation,
        NUM_SMS=num_sms,
        num_warps=8,
        num_stages=4,
        **pdl_options(x.device),
    )


@triton.jit
def _tile_origin(tile, m_blocks, N_BLOCKS: tl.constexpr):
    """Tiles go down GROUP_M blocks of rows before they go across, so that those rows stay in L2."""
    first_m = tile // (GROUP_M * N_BLOCKS) * GROUP_M
    in_group, group_m = tile - first_m * N_BLOCKS, tl.minimum(m_blocks - first_m, GROUP_M)
    return (first_m + in_group % group_m) * BLOCK_M, in_group // group_m * BLOCK_N


@triton.jit(do_not_specialize=["M"])
def _gated_gemm(
    out,
    x,
    weight,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_SMS: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_launch_dependents(PDL)
    N_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    m_blocks = tl.cdiv(M, BLOCK_M)
    pdl_wait(PDL)
    stored_tile = tl.program_id(0) - NUM_SMS  # A counter of its own lets the next tile's loads overlap the epilogue.
    for tile in tl.range(tl.program_id(0), m_blocks * N_BLOCKS, NUM_SMS, flatten=True):
        start_m, start_n = _tile_origin(tile, m_blocks, N_BLOCKS)
        acc = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for block in range((K + BLOCK_K - 1) // BLOCK_K):
            w_tile = weight.load([0, start_n, block * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(x.load([start_m, block * BLOCK_K]), w_tile.T, acc)
        stored_tile += NUM_SMS
        start_m, start_n = _tile_origin(stored_tile, m_blocks, N_BLOCKS)
        gate, up = tl.split(acc.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1))
        out.store([start_m, start_n], act_and_mul(gate, up, ACTIVATION).to(out.dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", default="llama-3.1-8b,qwen3-0.6b,gemma-2-2b,phi-3.5-mini")
    randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    for model in parser.parse_args().models.split(","):
        N, K = SHAPES[model]["intermediate_size"], SHAPES[model]["hidden_size"]
        weight = randn(2 * N, K) * K**-0.5
        for M in (1088, 4000, 8192):
            x, ours, theirs = randn(M, K), randn(M, N), randn(M, N)
            fused = do_bench(partial(gated_linear, ours, x, weight, "silu"), rep=300)  # Until the power limit bites.
            apart = do_bench(partial(cublas_linear, theirs, x, weight, None, "silu", False, 1.0), rep=300)
            error = (ours - theirs).float().norm() / theirs.float().norm()
            print(f"{model} {M}: {1e3 * fused:.0f} µs against cuBLAS's {1e3 * apart:.0f}; error {error:.1e}")


if __name__ == "__main__":
    main()
