"""How the NCCL group is made, with stand-ins for the classes of an older and a newer torch."""

import os
from types import SimpleNamespace

import pytest
import torch

from aserve.engine.distributed.collectives import open_nccl

GPU = torch.device("cuda", 3)


class LazyGroup:
    Options = SimpleNamespace
    device = None

    def __init__(self, store, rank, size, options):
        """__init__(self, store, rank, size, options) -> None"""
        self.environment = {name: value for name, value in os.environ.items() if name.startswith("TORCH_NCCL_")}


class EagerGroup(LazyGroup):
    def __init__(self, store, rank, size, options, device_id=None):
        """__init__(self, store, rank, size, options, device_id: torch.device | None = None) -> None"""
        super().__init__(store, rank, size, options)
        self.device = device_id or torch.device("cuda", rank)


@pytest.mark.parametrize(("group_class", "bound"), [(LazyGroup, None), (EagerGroup, GPU)])
def test_the_group_takes_the_ranks_own_gpu_and_never_kills_the_process(monkeypatch, group_class, bound):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", group_class, raising=False)
    monkeypatch.setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "1")
    before = dict(os.environ)
    group = open_nccl(None, rank=1, world_size=2, device=GPU)
    assert group.device == bound
    assert group.environment == {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "1",  # The user's own.
    }
    assert dict(os.environ) == before
