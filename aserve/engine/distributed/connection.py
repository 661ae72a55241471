"""JSON objects over a socket, one on each line."""

import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any

_LONGEST_LINE = 16 << 20
_SEND_SECONDS = 10.0
_UNREACHABLE_SECONDS = 30  # A machine that acknowledges nothing for so long is gone.


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.heard = time.monotonic()
        self._pending = b""
        self._sending = threading.Lock()
        connection.settimeout(_SEND_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE_SECONDS)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: object) -> None:
        """A broken connection is left for `receive` to report."""
        with self._sending, suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """The messages that have arrived, or None if the other end is gone or is not aserve."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._pending = (self._pending + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return None
        self.heard = time.monotonic()
        sound = data and len(self._pending) < _LONGEST_LINE and all(isinstance(one, dict) for one in messages)
        return messages if sound else None

    def close(self) -> None:
        with self._sending:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self.socket.close()
