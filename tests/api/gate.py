import asyncio
import threading


class Gate:
    """Makes the calls of a method wait, on whichever thread they run, until it is opened."""

    def __init__(self, monkeypatch, owner, name, when=lambda *arguments: True):
        self._reached, self._opened = threading.Event(), threading.Event()
        method = getattr(owner, name)

        def wait(*arguments):
            if when(*arguments):
                self._reached.set()
                self._opened.wait(120)
            return method(*arguments)

        monkeypatch.setattr(owner, name, wait)

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, 60)

    def open(self):
        self._opened.set()
