import pytest
import torch

from aserve.kernels.activation import reference_gate
from aserve.kernels.lora import column_blocks, reference_add_lora, triton_add_lora
from tests.kernels.checks import DTYPES, assert_close, poisoned, randn
from tests.tiny import DEVICE

SLOTS = 5


def check(add_lora, dtype, M, K, sizes, rank, activation):
    x, y = randn(M, K, dtype=dtype), randn(M, sum(sizes), dtype=dtype)
    lora_a = randn(len(sizes), SLOTS * rank, K, dtype=dtype, scale=K**-0.5)
    lora_b = randn(sum(sizes), SLOTS * rank, dtype=dtype, scale=rank**-0.5)
    slots = (torch.arange(M + 3, device=DEVICE) * 7 + 3) % (SLOTS + 1) - 1
    slots[40:110], slots[128:200] = 2, -1  # Tiles with one adapter, and with none.
    x[slots[:M] < 0] = torch.nan  # As padding may be.
    scale, expected = 1.0 if activation else 0.7, y.double()
    for slot in range(SLOTS):
        ranks, own = slice(slot * rank, (slot + 1) * rank), slots[:M] == slot
        deltas = [b[:, ranks].double() @ a[ranks].double() for a, b in zip(lora_a, lora_b.split(sizes), strict=True)]
        expected[own] += scale * x[own].double() @ torch.cat(deltas).T
    out, gate_up = (poisoned(M, sum(sizes) // 2, dtype=dtype), y) if activation else (y, None)
    blocks = torch.tensor(column_blocks(sizes), dtype=torch.int32, device=DEVICE)
    add_lora(out, gate_up, x, lora_a, lora_b, blocks, slots.int(), sizes, rank, activation, scale)
    assert_close(out, reference_gate(expected, activation) if activation else expected, dtype)


@pytest.mark.parametrize("add_lora", [triton_add_lora, reference_add_lora])
@pytest.mark.parametrize(
    ("M", "K", "sizes", "rank", "activation"),
    [
        (1, 72, [80, 24, 24], 16, None),
        (35, 300, [70, 3], 48, None),
        (210, 40, [48], 16, None),
        (9, 72, [72, 72], 32, "silu"),
        (150, 40, [80], 16, "gelu_tanh"),
    ],
)
def test_each_token_gets_its_own_adapter(add_lora, M, K, sizes, rank, activation):
    check(add_lora, torch.float32, M, K, sizes, rank, activation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("M", [32, 700])
def test_true_shapes(dtype, M):
    check(triton_add_lora, dtype, M, 4096, [4096, 1024, 1024], 16, None)
    check(triton_add_lora, dtype, M, 4096, [14336, 14336], 16, "silu")
    check(triton_add_lora, dtype, M, 14336, [4096], 64, None)
