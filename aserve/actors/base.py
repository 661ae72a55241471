"""An actor handles its messages one at a time, in order, on the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Message = TypeVar("Message")


class Actor(Generic[Message]):
    """Runs as a loop callback while it has mail, which costs less than waking a task, and nothing when idle."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Message] = deque()
        self._scheduled = False
        self._on_failure = on_failure

    def post(self, message: Message) -> None:
        self._inbox.append(message)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._work)

    def post_from_thread(self, message: Message) -> None:
        self._inbox.append(message)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._work)

    def receive(self, message: Message) -> None:
        raise NotImplementedError

    def _work(self) -> None:
        self._scheduled = False
        for _ in range(len(self._inbox)):  # Later mail waits its turn, so no sender can hog the loop.
            try:
                self.receive(self._inbox.popleft())
            except Exception as error:
                self._on_failure(error)
