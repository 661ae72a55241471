"""Lets long work in a thread end early once nobody waits for it. Python cannot interrupt a thread from outside."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
"""Set by whoever starts the work, in that work's own context."""


def raise_if_cancelled() -> None:
    if (event := cancelled.get()) and event.is_set():
        raise asyncio.CancelledError  # No Exception, so nothing takes it for a fault of the request.


@contextlib.contextmanager
def cancellable_templates() -> Iterator[None]:
    """Stops a Jinja template, whose loops may be quadratic, at its next call. Tracing slows this thread down."""
    event, previous = cancelled.get(), sys.gettrace()

    def on_call(frame: FrameType, *_: object) -> None:
        if event and event.is_set() and frame.f_back and frame.f_back.f_code.co_filename == "<template>":
            raise asyncio.CancelledError

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
