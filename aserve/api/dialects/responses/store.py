"""Keeps responses in memory, each for the caller who made it."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from aserve.api.errors import NotFound


class StoredResponse(NamedTuple):
    """Both parts are JSON, so that their size is known and nothing can change them."""

    response: bytes
    input_items: bytes  # With those of the whole chain before it, which may be evicted or deleted first.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input_items)


class ResponseStore:
    """The least recently used response goes first. Requests are parsed in worker threads, hence the lock."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[tuple[bytes, str], StoredResponse] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, owner: bytes, response_id: str, stored: StoredResponse) -> bool:
        """Say whether it was kept, which it is unless it exceeds the limit by itself."""
        if stored.size > self._max_bytes:
            return False
        with self._lock:
            self._entries[owner, response_id] = stored
            self._bytes += stored.size
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1].size
        return True

    def get(self, owner: bytes, response_id: str) -> StoredResponse:
        with self._lock:
            self._require(owner, response_id)
            self._entries.move_to_end((owner, response_id))
            return self._entries[owner, response_id]

    def delete(self, owner: bytes, response_id: str) -> None:
        with self._lock:
            self._require(owner, response_id)
            self._bytes -= self._entries.pop((owner, response_id)).size

    def _require(self, owner: bytes, response_id: str) -> None:
        if (owner, response_id) not in self._entries:
            raise NotFound(
                f"The response {response_id[:80]!r} is not stored under this key. It may have been deleted, or evicted "
                "(--response-store-size)."
            )
