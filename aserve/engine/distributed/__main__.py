"""A follower's process. Its parent starts it, and sends its orders over standard input."""

import ctypes
import gc
import json
import logging
import os
import signal
import socket
import sys

from aserve.engine.distributed.connection import Connection
from aserve.engine.distributed.pulse import Pulse
from aserve.engine.distributed.rendezvous import FollowerPeers
from aserve.settings.engine import EngineSettings

_PR_SET_PDEATHSIG = 1


def main(rank: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    for number in (signal.SIGINT, signal.SIGTERM):  # They reach whole process groups, and rank 0 may be draining.
        signal.signal(number, signal.SIG_IGN)
    orders = json.loads(sys.stdin.readline() or "{}")
    if os.getppid() != orders.get("parent"):  # It died before the kernel was told.
        sys.exit(1)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s Rank {rank}: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("aserve").setLevel(orders["log_level"])
    settings = EngineSettings(**orders["settings"])
    parent = Connection(socket.socket(fileno=sys.stdin.fileno()))
    pulse = Pulse(socket.socket(fileno=orders["pulse"]), settings)

    def leave(cause: str | None) -> None:
        parent.send(end=cause)
        os._exit(0 if cause is None else 1)  # The main thread may be inside a collective that never returns.

    def ready() -> None:
        gc.freeze()
        pulse.report_warm()
        parent.send(ready=True)

    peers = FollowerPeers(settings, rank, leave)
    peers.open(tuple(orders["address"]))
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]  # transformers would import it for nothing.
    from aserve.engine.distributed.follower import follow

    follow(peers, ready)
    signal.pause()  # The thread that ended the cluster is on its way to `leave`.


main(int(sys.argv[1]))
