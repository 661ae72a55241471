"""Lets long work in a thread end early once nobody waits for it. Python cannot interrupt a thread from outside."""

import asyncio
import threading
from contextvars import ContextVar
from typing import Any

cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
"""Set by whoever starts the work, in that work's own context."""


def raise_if_cancelled() -> None:
    if (event := cancelled.get()) and event.is_set():
        raise asyncio.CancelledError  # No Exception, so nothing takes it for a fault of the request.


class CancellableMessage(dict[str, Any]):
    """A chat template's loops, which may be quadratic, have no other place at which to stop them."""

    def __getitem__(self, key: str) -> Any:
        raise_if_cancelled()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        raise_if_cancelled()
        return super().get(key, default)
