"""An actor handles its messages one at a time, in order, on the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Message = TypeVar("Message")


class Mailbox(Generic[Message]):
    """Keeps messages until they have a receiver, so that a sender may start before the actor exists.

    Delivery is a callback of the loop, which costs less than waking a task, and nothing while there are no messages.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._messages: deque[Message] = deque()
        self._is_scheduled = False
        self._receive: Callable[[Message], None] | None = None
        self._arrived = asyncio.Event()

    def post(self, message: Message) -> None:
        self._messages.append(message)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._deliver)

    def post_from_thread(self, message: Message) -> None:
        self._messages.append(message)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._deliver)

    async def take(self) -> Message:
        """Wait for one message, while there is no receiver yet."""
        while not self._messages:
            self._arrived.clear()
            await self._arrived.wait()
        return self._messages.popleft()

    def deliver_to(self, receive: Callable[[Message], None]) -> None:
        """From the loop's next turn on, pass `receive` every message, beginning with those that wait."""
        self._receive = receive
        self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        self._is_scheduled = False
        if self._receive is None:
            self._arrived.set()
            return
        for _ in range(len(self._messages)):  # Later messages wait for the next turn, so no sender can hog the loop.
            self._receive(self._messages.popleft())


class Actor(Generic[Message]):
    """Others may read an actor's public state, but they change it only by posting a message."""

    def __init__(self, mailbox: Mailbox[Message], on_failure: Callable[[Exception], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._mailbox = mailbox
        self._on_failure = on_failure
        mailbox.deliver_to(self._receive_or_report)

    def post(self, message: Message) -> None:
        self._mailbox.post(message)

    def receive(self, message: Message) -> None:
        raise NotImplementedError

    def _receive_or_report(self, message: Message) -> None:
        try:
            self.receive(message)
        except Exception as error:
            self._on_failure(error)
