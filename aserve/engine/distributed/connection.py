"""JSON objects over a socket, one on each line. An empty object is a heartbeat."""

import json
import socket
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

_MAX_LINE_BYTES = 16 << 20
_MAX_TIMEOUT_SECONDS = 2_000_000  # A socket's time-out must fit 31 bits of milliseconds.
_FLUSH_SECONDS = 1.0
_UNREACHABLE_SECONDS = 30  # A machine that acknowledges no packet for this long counts as lost.


class Connection:
    """Writes on a thread of its own, so that a frozen peer never blocks the caller or the other peers' heartbeats."""

    def __init__(self, sock: socket.socket) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE_SECONDS)
        self._socket = sock
        self._reader = sock.makefile("rb")
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._heartbeat_seconds: float | None = None
        self._writer = threading.Thread(target=self._write, name="aserve-heartbeat", daemon=True)
        self._writer.start()

    def send(self, **message: object) -> None:
        self._outbox.put(json.dumps(message).encode() + b"\n")

    def start_heartbeat(self, interval: float) -> None:
        self._heartbeat_seconds = interval
        self.send()

    def receive(self, timeout: float) -> dict[str, Any] | None:
        """The next message, or None if the peer is gone, stays silent for `timeout` seconds or is not aserve."""
        try:
            self._socket.settimeout(min(timeout, _MAX_TIMEOUT_SECONDS))
            message = json.loads(self._reader.readline(_MAX_LINE_BYTES))
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        """Waits briefly for the queued messages to leave. Wakes a thread that is in `receive`."""
        self._outbox.put(None)
        self._writer.join(_FLUSH_SECONDS)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()

    def _write(self) -> None:
        with suppress(OSError):  # `receive` reports a broken connection.
            while True:
                try:
                    line = self._outbox.get(timeout=self._heartbeat_seconds)
                except Empty:
                    line = b"{}\n"
                if line is None:
                    return
                self._socket.sendall(line)
