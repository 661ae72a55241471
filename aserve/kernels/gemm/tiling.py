"""How a GEMM `[M, K] @ [N, K].T` is divided among programs. M counts tokens, N out_features and K in_features."""

from typing import NamedTuple

from aserve.kernels.launch import Chip, cdiv


class Tiling(NamedTuple):
    block_m: int  # 1 selects the GEMV kernels.
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int = 1  # Weight tiles in flight. For a GEMV: the tiles loaded before `pdl_wait`.
    split_k: int = 1  # Programs that share each output's sum, so that a small N still fills the GPU.

    def num_programs(self, M: int, N: int) -> int:
        return cdiv(M, self.block_m) * cdiv(N, self.block_n)

    def with_split_k(self, M: int, N: int, k_bytes: int, device: Chip) -> "Tiling":
        """Splits K until every SM has a program, but leaves each program at least 512 bytes of a weight row."""
        split_k = min(device.num_sms // self.num_programs(M, N), k_bytes // 512)
        return self._replace(split_k=max(split_k, 1))


# Here `block_k` is in bytes. The stages are many because a program that has an SM to itself must hide its own latency.
_HOPPER_TILINGS = (
    Tiling(64, 64, 256, num_warps=4, num_stages=6),
    Tiling(128, 64, 128, num_warps=4, num_stages=8),
    Tiling(128, 128, 128, num_warps=8, num_stages=6),
)
_LONG_K = 8192  # Beyond this, split-K is cheaper than a BLOCK_M of 64, with which two programs read each weight.


def one_wave(M: int, N: int, K: int, element_size: int, device: Chip) -> Tiling | None:
    """For M > 64 on Hopper: the smallest tiling whose programs all run at once, if there is one."""
    for tiling in _HOPPER_TILINGS[1:] if K > _LONG_K else _HOPPER_TILINGS:
        if tiling.num_programs(M, N) <= device.num_sms:
            in_elements = tiling._replace(block_k=tiling.block_k // element_size)
            return in_elements.with_split_k(M, N, K * element_size, device)
    return None
