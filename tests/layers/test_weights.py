import pytest
import torch

from aserve.layers.weights import copy_matrix

SOURCES = {
    "as stored": lambda matrix: matrix,
    "wider": lambda matrix: matrix.float(),
    "transposed": lambda matrix: matrix.mT.contiguous().mT,
    "a shard of columns": lambda matrix: torch.cat([matrix, -matrix], -1)[..., : matrix.shape[-1]],
}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(0, 8), (5, 7), (9001, 4096), (3, 4100, 4096)])
@pytest.mark.parametrize("source", SOURCES)
def test_a_matrix_reaches_its_place_on_the_gpu_and_its_source_may_change_at_once(shape, source):
    expected = torch.randint(-100, 100, shape, device="cpu").bfloat16()
    stored = SOURCES[source](expected.clone())
    fused = torch.zeros((*shape[:-2], shape[-2] + 2, shape[-1]), dtype=torch.bfloat16, device="cuda")
    copy_matrix(fused[..., 1:-1, :], stored)
    stored.zero_()
    assert torch.equal(fused.cpu(), torch.nn.functional.pad(expected, (0, 0, 1, 1)))
