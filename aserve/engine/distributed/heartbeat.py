"""How the processes of a TP group notice that one of them is dead or frozen, and all end with the same cause.

Collectives cannot tell which rank has failed, and notice nothing while idle. So every follower is connected to rank 0
and to its parent process, and both ends of each connection send heartbeats. The messages are:

    {}                a heartbeat
    {"ready": true}   the sender has warmed up, so --watchdog-timeout applies to it from now on
    {"value": ...}    part of an `exchange`
    {"end": cause}    the TP group has ended, with a null cause if it was stopped; the receiver passes this on
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from aserve.engine.distributed.connection import Connection
from aserve.settings.engine import EngineSettings

# How long a process that sees only a symptom of a failure waits to be told its cause.
GRACE_SECONDS = 3.0


class Ended(BaseException):
    """Unwinds the work of a TP group that has ended. The cause has been reported already."""


def rank_name(settings: EngineSettings, rank: int) -> str:
    node = f" (node {rank // settings.ranks_per_node})" if settings.nnodes > 1 else ""
    return f"rank {rank}{node}"


def heartbeat_seconds(settings: EngineSettings) -> float:
    """The interval between heartbeats, several of which must fit into --watchdog-timeout."""
    return min(1.0, settings.watchdog_timeout / 4)


class HeartbeatMonitor:
    """One process's connections to the others, each read by a thread of its own."""

    def __init__(
        self,
        settings: EngineSettings,
        on_end: Callable[[str | None], object],
        on_ready: Callable[[], object] = lambda: None,
        extra_seconds: float = 0.0,
    ) -> None:
        """The callbacks run on any thread: `on_end` once, with the cause of a failure or None, and `on_ready` for each
        peer that has warmed up. `extra_seconds` is added to the time for which a peer may be silent.
        """
        self.settings = settings
        self.ended = threading.Event()
        self.cause: str | None = None
        self._on_end = on_end
        self._on_ready = on_ready
        self._extra_seconds = extra_seconds
        self._connections: list[Connection] = []
        self._values: defaultdict[Connection, deque[Any]] = defaultdict(deque)
        self._changed = threading.Condition()
        self._closed = threading.Event()

    def watch(self, connection: Connection, name: str) -> None:
        """Takes over the connection. `name` is what messages call the process at its other end."""
        with self._changed:
            if not self.ended.is_set():
                self._connections.append(connection)
                connection.start_heartbeat(heartbeat_seconds(self.settings))
                threading.Thread(target=self._read, args=(connection, name), name="aserve-monitor", daemon=True).start()
                return
        connection.send(end=self.cause)
        connection.close()

    def broadcast(self, **message: object) -> None:
        for connection in self._connections:
            connection.send(**message)

    def check(self) -> None:
        if self.ended.is_set():
            raise Ended

    def end(self, cause: str | None) -> None:
        """Ends the TP group in every process. Only the first call counts."""
        with self._changed:
            if self.ended.is_set():
                return
            self.cause = cause
            self.ended.set()
            self._changed.notify_all()
        try:
            # Newest first, so that a follower tells rank 0 before its parent, which kills it on hearing the news.
            for connection in reversed(self._connections):
                connection.send(end=cause)
                connection.close()
            self._on_end(cause)
        finally:
            self._closed.set()

    def wait_closed(self) -> None:
        """Waits for an `end` that is running on another thread, so that the process does not exit in its middle."""
        self._closed.wait(GRACE_SECONDS)

    def _wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.ended.is_set() or condition(), timeout)

    def _receive_value(self, connection: Connection) -> Any:
        self._wait_for(lambda: self._values[connection])
        self.check()
        return self._values[connection].popleft()

    def _read(self, connection: Connection, name: str) -> None:
        watchdog_limit = self.settings.watchdog_timeout, "--watchdog-timeout"
        # Imports and loading can hold a peer's GIL for long, so the longer limit applies until the peer is ready.
        seconds, flag = max(watchdog_limit, (self.settings.dist_timeout, "--dist-timeout"))
        while not self.ended.is_set():
            silent_since = time.monotonic()
            message = connection.receive(seconds + self._extra_seconds)
            # The silence decides, not how it ended: a process that runs late finds a frozen peer already killed.
            if message is None and time.monotonic() - silent_since >= seconds:
                self.end(f"{name.capitalize()} is frozen: it has not answered for {seconds:g} s ({flag}).")
            elif message is None:
                self.end(f"{name.capitalize()} has died, or its connection is lost.")
            elif "end" in message:
                self.end(message["end"])
            elif "ready" in message:
                seconds, flag = watchdog_limit
                self._on_ready()
            elif "value" in message:
                with self._changed:
                    self._values[connection].append(message["value"])
                    self._changed.notify_all()
