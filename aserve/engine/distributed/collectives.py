"""Process groups on a store of aserve's own. torch.distributed's default group is left to the host."""

import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aserve.engine.distributed.heartbeat import GRACE_SECONDS
from aserve.engine.distributed.rendezvous import Peers

_NEVER = timedelta(days=3650)  # The heartbeats and the leader's watchdog decide when to give up.
# By default torch kills the process, an embedding host included, on an NCCL or CUDA error and when its own watchdog
# stalls. Only the environment can tell it not to, and a process group reads that once, as it is made.
_SURVIVING = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
_ABORT_SECONDS = 5.0
_MAX_CONNECT_SECONDS = 2_000_000  # A socket's time-out must fit 31 bits of milliseconds.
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
            self._nccl = open_nccl(dist.PrefixStore("data", self._store), peers.rank, peers.settings.tp_size, device)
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
        options._timeout = _connect_timeout(peers)
        options._threads = 1
        return gloo(dist.PrefixStore(name, self._store), peers.rank, peers.settings.tp_size, options)


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda"


def open_nccl(store: Any, rank: int, world_size: int, device: torch.device) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _NEVER
    # In torch 2.16 the group connects at once, and takes GPU `rank % device_count` unless it is given one. Older ones
    # have no such argument, and take the GPU of the first tensor. Only its docstring shows a C++ class's signature.
    binding = {"device_id": device} if "device_id" in (nccl.__init__.__doc__ or "") else {}
    added = {name: value for name, value in _SURVIVING.items() if name not in os.environ}
    os.environ.update(added)
    try:
        return nccl(store, rank, world_size, options, **binding)
    finally:
        for name in added:  # The host's own groups keep torch's defaults.
            os.environ.pop(name, None)


def _connect_timeout(peers: Peers) -> timedelta:
    """A little longer than the leader waits, whose message names the remedies."""
    return timedelta(seconds=min(peers.settings.dist_timeout + GRACE_SECONDS, _MAX_CONNECT_SECONDS))


def _open_store(peers: Peers) -> Any:
    if peers.rank:
        host, port = peers.exchange(None)[0]
        return dist.TCPStore(host, port, timeout=_connect_timeout(peers))
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((peers.host, 0), family=socket.AF_INET6 if ":" in peers.host else socket.AF_INET)
    host, port = listener.getsockname()[:2]
    timeout = _connect_timeout(peers)
    store = dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    peers.exchange([host, port])
    return store


def _finish(work: Any) -> None:
    if work is not None:
        work.wait()
