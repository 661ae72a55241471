"""A linear layer and a GELU in one pass, which spares an encoder a trip through its largest activation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.gemm.linear import HAS_ONEDNN


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.is_cuda and x.dtype == torch.bfloat16:
        # cuBLAS's epilogue uses the tanh form. That is within 5e-4, which only bfloat16's own rounding outweighs.
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    if HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "none")
    return F.gelu(F.linear(x, weight, bias))
