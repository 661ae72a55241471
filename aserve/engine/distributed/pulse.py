"""How a node other than the first notices that a rank's whole process is frozen.

Rank 0 notices too, but can tell only the frozen rank itself, which may be the only one on its node.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from aserve.engine.distributed.rendezvous import VERDICT_SECONDS, beat_seconds
from aserve.settings.engine import EngineSettings

_ALIVE, _WARM = b".", b"!"


class Pulse:
    """The rank's end. Where nobody listens, it falls silent."""

    def __init__(self, connection: socket.socket, settings: EngineSettings) -> None:
        self._connection = connection
        self._interval = beat_seconds(settings)
        threading.Thread(target=self._beat, name="aserve-pulse", daemon=True).start()

    def report_warm(self) -> None:
        with suppress(OSError):
            self._connection.sendall(_WARM)

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                self._connection.sendall(_ALIVE)
                time.sleep(self._interval)


def watch_pulse(connection: socket.socket, settings: EngineSettings, on_silence: Callable[[], None]) -> None:
    """Waits a little longer than rank 0 does, whose verdict says more."""

    def listen() -> None:
        with connection:
            try:
                connection.settimeout(max(settings.dist_timeout, settings.watchdog_timeout) + VERDICT_SECONDS)
                while beats := connection.recv(1024):
                    if _WARM in beats:
                        connection.settimeout(settings.watchdog_timeout + VERDICT_SECONDS)
            except TimeoutError:
                on_silence()

    threading.Thread(target=listen, name="aserve-pulse", daemon=True).start()
