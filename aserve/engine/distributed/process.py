"""A follower process, as its parent sees it."""

import json
import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields

from aserve.engine.distributed.connection import Connection
from aserve.settings.engine import EngineSettings

_EXIT_SECONDS = 10.0


class FollowerProcess:
    """Linux kills the process when the thread that started it ends, so start it on a thread that lasts."""

    def __init__(self, settings: EngineSettings, rank: int, leader_host: str | None = None) -> None:
        """`leader_host` is rank 0's address, and is given if the parent itself is rank 0."""
        ours, theirs = socket.socketpair()
        config = {
            "parent_pid": os.getpid(),
            "parent_fd": theirs.fileno(),
            "leader_host": leader_host,
            "log_level": max(logging.getLogger("aserve").getEffectiveLevel(), logging.WARNING),
            "settings": {field.name: getattr(settings, field.name) for field in fields(EngineSettings)},
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "aserve.engine.distributed", str(rank)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as stdin:  # An early death shows on the connection.
            stdin.write(json.dumps(config).encode())
        self.connection = Connection(ours)

    def kill(self) -> None:
        """Sends SIGKILL, since a follower holds nothing that needs saving and may be frozen."""
        self._process.kill()

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
