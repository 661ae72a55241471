"""The processes of a node's followers, as their parent sees them."""

import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields

from aserve.engine.distributed.connection import Connection
from aserve.engine.distributed.pulse import watch_pulse
from aserve.engine.distributed.rendezvous import rank_name
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


class FollowerProcess:
    """Linux kills it when the thread that made it ends, so make it on one that lasts."""

    def __init__(self, settings: EngineSettings, rank: int, address: tuple[str, int]) -> None:
        self.rank = rank
        self._settings = settings
        pulse, their_pulse = socket.socketpair()
        orders = {
            "pulse": their_pulse.fileno(),
            "parent": os.getpid(),
            "address": address,
            "log_level": max(logging.getLogger("aserve").getEffectiveLevel(), logging.WARNING),
            "settings": {field.name: getattr(settings, field.name) for field in fields(EngineSettings)},
        }
        ours, theirs = socket.socketpair()
        with theirs, their_pulse:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "aserve.engine.distributed", str(rank)],
                stdin=theirs.fileno(),
                pass_fds=[their_pulse.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self.reports = Connection(ours)  # `ready` once it is warm, and `end` with a cause or None before it exits.
        self.reports.send(**orders)
        if settings.node_rank:
            watch_pulse(pulse, settings, self._end_frozen)
        else:  # Rank 0 hears from every rank anyway.
            pulse.close()

    def kill(self) -> None:
        """It holds nothing that needs saving, and may be frozen."""
        self.process.kill()

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.reports.close()

    def _end_frozen(self) -> None:
        logger.error("%s is frozen, and is being killed.", rank_name(self._settings, self.rank).capitalize())
        self.kill()
