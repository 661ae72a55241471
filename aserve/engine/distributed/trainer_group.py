"""A process group that a trainer leads as rank 0, and over which it broadcasts weights."""

import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aserve.engine.distributed.collectives import open_nccl
from aserve.messages import JoinGroup


class TrainerGroup:
    """It connects on a thread of its own, so steps go on while the trainer is awaited."""

    def __init__(self, join: JoinGroup, tp_rank: int, device: torch.device) -> None:
        self.join = join
        self.backend: Future[Any] = Future()
        self.device = device if join.backend == "nccl" else torch.device("cpu")
        self._rank, self._timeout = join.rank_offset + tp_rank, timedelta(seconds=join.timeout)
        threading.Thread(target=self._connect, name="aserve-trainer-group", daemon=True).start()

    def receive(self, tensor: Tensor) -> None:
        options = dist.distributed_c10d.BroadcastOptions()
        options.timeout = self._timeout
        self.backend.result().broadcast([tensor], options).wait(self._timeout)

    def _connect(self) -> None:
        join = self.join
        try:
            store: Any = dist.TCPStore(join.master_address, join.master_port, join.world_size, timeout=self._timeout)
            # Trainers make their side with torch's `_new_process_group_helper`, which nests its keys like this.
            for prefix in (join.group_name, f"{join.group_name}/", f"{self.device.type}/"):
                store = dist.PrefixStore(prefix, store)
            if join.backend == "nccl":
                self.backend.set_result(open_nccl(store, self._rank, join.world_size, self.device))
            else:
                self.backend.set_result(dist.ProcessGroupGloo(store, self._rank, join.world_size, self._timeout))
        except Exception as error:
            self.backend.set_exception(error)
