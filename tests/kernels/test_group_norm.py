import pytest
import torch

from aserve.kernels.group_norm import reference_group_norm, triton_group_norm, triton_mean_squares
from tests.tiny import DEVICE

EPS = 1e-5


def expected(x, weight, size):
    groups = zip(x.float().split(size, dim=1), weight.split(size), strict=True)
    return torch.cat([torch.rms_norm(group, own.shape, own, EPS) for group, own in groups], dim=1).to(x.dtype)


@pytest.mark.parametrize("norm", [triton_group_norm, reference_group_norm])
@pytest.mark.parametrize(
    ("columns", "size", "dtype"),
    [
        (72, 24, torch.float32),
        (60, 48, torch.float32),
        pytest.param(4096, 512, torch.bfloat16, marks=pytest.mark.gpu),  # Nemotron 3 Nano
        pytest.param(7168, 6144, torch.bfloat16, marks=pytest.mark.gpu),  # MiniMax-M2
    ],
)
def test_each_group_is_normalised_and_later_columns_stay(norm, columns, size, dtype):
    x, weight = torch.randn(3, columns + 16, device=DEVICE).to(dtype), torch.randn(columns, device=DEVICE)
    result = torch.cat([expected(x[:, :columns], weight, size), x[:, columns:]], dim=1)
    norm(x, weight, size, EPS, None, 1)
    torch.testing.assert_close(x, result)


def test_two_ranks_that_share_each_group():
    x, weight = torch.randn(3, 60, device=DEVICE), torch.randn(60, device=DEVICE)
    halves = [[*range(24), *range(48, 54)], [*range(24, 48), *range(54, 60)]]
    parts, means = [x[:, half].contiguous() for half in halves], torch.empty(2, 3, 2, device=DEVICE)
    for part, own in zip(parts, means, strict=True):
        triton_mean_squares(own, part, 24)
    for part, half in zip(parts, halves, strict=True):
        triton_group_norm(part, weight[half], 24, EPS, means.sum(0), 2)
        torch.testing.assert_close(part, expected(x, weight, 48)[:, half])
