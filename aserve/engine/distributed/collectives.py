"""Process groups on a store of aserve's own. torch.distributed's default group is left to the host."""

import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aserve.engine.distributed.rendezvous import Peers

_CONNECTING = timedelta(seconds=120)  # The ranks connect right after a barrier, so none is far behind.
_NEVER = timedelta(days=3650)  # The heartbeats and the leader's watchdog decide when to give up.
_ABORT_SECONDS = 5.0
_WARM_UP_SIZES = (1, 1 << 14, 1 << 22)  # NCCL sets up each of its algorithms at first use, and picks them by size.


class Collectives:
    """A `Communicator` over one of torch's back ends."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        c10d = dist.distributed_c10d
        self._all_reduce_options = c10d.AllreduceOptions()
        self._all_gather_options = c10d.AllgatherOptions()
        self._broadcast_options = c10d.BroadcastOptions()
        for options in (self._all_reduce_options, self._all_gather_options, self._broadcast_options):
            options.asyncOp = False  # So NCCL works on the caller's stream.
            options.timeout = _NEVER

    def __getstate__(self) -> None:
        """torch.compile pickles whatever a layer refers to, and never uses the copy."""

    def all_reduce(self, x: Tensor) -> None:
        _finish(self._backend.allreduce([x], self._all_reduce_options))

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        _finish(self._backend._allgather_base(out, x, self._all_gather_options))

    def broadcast(self, x: Tensor) -> None:
        _finish(self.start_broadcast(x))

    def start_broadcast(self, x: Tensor) -> Any:
        return self._backend.broadcast([x], self._broadcast_options)


class ProcessGroups:
    def __init__(self, peers: Peers, device: torch.device) -> None:
        """Collective: `control` carries the steps over gloo, and `data` the model's tensors."""
        self._nccl: Any = None
        self._store = _open_store(peers)
        self.control = Collectives(self._gloo(peers, "control"))
        if uses_nccl(device):
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = _NEVER  # torch's NCCL watchdog would abort the process, even an embedding host.
            store = dist.PrefixStore("data", self._store)
            self._nccl = dist.ProcessGroupNCCL(store, peers.rank, peers.settings.tp_size, options)
        self.data = Collectives(self._nccl or self._gloo(peers, "data"))

    def warm_up(self, device: torch.device, world_size: int) -> None:
        """Makes NCCL allocate its buffers now, before the free memory is measured."""
        for size in _WARM_UP_SIZES if self._nccl else ():
            x = torch.zeros(size, device=device)
            self.data.all_reduce(x)
            self.data.broadcast(x)
            self.data.all_gather(x.new_empty(world_size * size), x)
            torch.cuda.current_stream().synchronize()

    def abort(self) -> None:
        """Frees a CUDA stream that waits for a dead rank.

        NCCL's abort returns only once the CUDA graphs that use the communicator are gone, so it gets its own thread.
        """
        backend, self._nccl = self._nccl, None
        if backend is not None:
            thread = threading.Thread(target=backend.abort, name="aserve-nccl-abort", daemon=True)
            thread.start()
            thread.join(_ABORT_SECONDS)

    def _gloo(self, peers: Peers, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] if peers.settings.nnodes > 1 else ""
        options = gloo._Options()
        # By itself gloo takes the address of the machine's name, which the other nodes often cannot reach.
        options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(peers.host)]
        options._timeout = _CONNECTING
        options._threads = 1
        return gloo(dist.PrefixStore(name, self._store), peers.rank, peers.settings.tp_size, options)


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda"


def _open_store(peers: Peers) -> Any:
    if peers.rank:
        host, port = peers.exchange(None)[0]
        return dist.TCPStore(host, port, timeout=_CONNECTING)
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((peers.host, 0), family=socket.AF_INET6 if ":" in peers.host else socket.AF_INET)
    host, port = listener.getsockname()[:2]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=_CONNECTING, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    peers.exchange([host, port])
    return store


def _finish(work: Any) -> None:
    if work is not None:
        work.wait()
