"""The entry point of a follower process. Its parent writes its configuration to standard input."""

import ctypes
import gc
import json
import logging
import os
import signal
import socket
import sys

from aserve.engine.distributed.connection import Connection
from aserve.engine.distributed.rendezvous import FollowerPeers
from aserve.settings.engine import EngineSettings

_PR_SET_PDEATHSIG = 1


def main(rank: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Terminals and supervisors signal every process of a job, but rank 0 needs this one to finish its requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    config = json.loads(sys.stdin.read() or "{}")
    if os.getppid() != config.get("parent_pid"):  # The parent died before `prctl` took effect.
        sys.exit(1)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s Rank {rank}: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("aserve").setLevel(config["log_level"])
    settings = EngineSettings(**config["settings"])

    # A compiler that inherited the socket would keep it open, and so hide this process's death from the parent.
    os.set_inheritable(config["parent_fd"], False)
    parent = Connection(socket.socket(fileno=config["parent_fd"]))
    peers = FollowerPeers(settings, rank, _exit)
    if settings.node_rank == 0:
        peers.set_leader(parent, config["leader_host"])
    else:
        assert settings.rendezvous is not None
        peers.watch(parent, f"node {settings.node_rank}")
        peers.connect(settings.rendezvous)

    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]  # transformers would import it for nothing.
    from aserve.engine.distributed.follower import follow  # Slow, so the heartbeats start first.

    follow(peers, on_warm=gc.freeze)
    signal.pause()  # The thread that ended the TP group is about to call `_exit`.


def _exit(cause: str | None) -> None:
    os._exit(0 if cause is None else 1)  # The main thread may be inside a collective that never returns.


main(int(sys.argv[1]))
