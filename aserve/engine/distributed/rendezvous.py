"""A star of sockets around rank 0. Ranks meet over it, agree on values, and learn that the cluster has ended.

Collectives cannot tell who has failed, and notice nothing while idle. So each process has a thread that watches these.
"""

import os
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from aserve import __version__
from aserve.engine.distributed.connection import Connection
from aserve.errors import StartError
from aserve.settings.engine import EngineSettings
from aserve.settings.values import flag

LOOPBACK = "127.0.0.1"
_OWN_SETTINGS = {"model", "speculative_draft_model_path", "device", "node_rank", "dist_init_addr", "dist_timeout"}
VERDICT_SECONDS = 3.0


class Ended(BaseException):
    """Unwinds work for a cluster that has ended, and whose cause has been reported."""


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], place: str) -> str | None:
    """As a sentence that compares rank 0's values with those of `place`."""
    name = next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None)
    return name and f"The ranks differ in {name}: {ours.get(name)} on rank 0, but {theirs.get(name)} on {place}."


def rank_name(settings: EngineSettings, rank: int) -> str:
    return f"rank {rank}" + (f" (node {rank // settings.ranks_per_node})" if settings.nnodes > 1 else "")


def beat_seconds(settings: EngineSettings) -> float:
    """Between signs of life, so that several fall within the watchdog's limit."""
    return min(1.0, settings.watchdog_timeout / 4)


def _common_settings(settings: EngineSettings) -> dict[str, Any]:
    names = (field.name for field in fields(EngineSettings) if field.name not in _OWN_SETTINGS)
    return {"aserve's version": __version__} | {flag(name): getattr(settings, name) for name in names}


class Peers(ABC):
    host: str  # The address at which the other ranks reach this one.

    def __init__(self, settings: EngineSettings, rank: int, on_end: Callable[[str | None], None]) -> None:
        """`on_end` is called once, on any thread, with the cause of a failure or None."""
        self.settings, self.rank = settings, rank
        self.serving = False
        self.ended = threading.Event()
        self.cause: str | None = None
        self._on_end = on_end
        self._wires: dict[int, Connection] = {}
        self._values: dict[int, deque[Any]] = {other: deque() for other in range(settings.tp_size)}
        self._changed = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._deadline = time.monotonic() + settings.dist_timeout
        self._thread = threading.Thread(target=self._watch, name="aserve-peers", daemon=True)

    @abstractmethod
    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order, once all have given theirs."""

    def check(self) -> None:
        if self.ended.is_set():
            raise Ended

    def end(self, cause: str | None) -> bool:
        """Ends the cluster, unless it has ended already."""
        with self._changed:
            if self.ended.is_set():
                return False
            self.cause = cause
            self.ended.set()
            self._changed.notify_all()
        self._send_all(end=cause)
        self._on_end(cause)
        return True

    def explains(self, error: Exception) -> bool:
        """Whether the error only follows from the cluster's end, which a collective may notice first."""
        return self.ended.wait(0 if isinstance(error, StartError) else VERDICT_SECONDS)

    def blame(self, rank: int, deed: str) -> None:
        self.end(f"{rank_name(self.settings, rank).capitalize()} {deed}")

    def _await(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.ended.is_set() or condition())
        self.check()

    def _take(self, rank: int) -> Any:
        self._await(lambda: self._values[rank])
        return self._values[rank].popleft()

    def _send_all(self, **message: object) -> None:
        for wire in list(self._wires.values()):
            wire.send(**message)

    def _add(self, rank: int, wire: Connection) -> None:
        self._selector.register(wire, selectors.EVENT_READ, lambda: self._read(rank))
        with self._changed:
            self._wires[rank] = wire
            self._changed.notify_all()

    def _read(self, rank: int) -> None:
        messages = self._wires[rank].receive()
        if messages is None:
            self.blame(rank, "has died, or its connection is lost.")
        for message in messages or ():
            self._handle(rank, message)

    def _handle(self, rank: int, message: dict[str, Any]) -> None:
        if "end" in message:
            self.end(message["end"])
        elif "value" in message:
            with self._changed:
                self._values[rank].append(message["value"])
                self._changed.notify_all()

    def _watch(self) -> None:
        interval, beaten = beat_seconds(self.settings), 0.0
        try:
            while not self.ended.is_set():
                self._tick()
                if time.monotonic() - beaten >= interval / 2:
                    beaten = time.monotonic()
                    self._send_all()
                for key, _ in self._selector.select(interval):
                    key.data()
                self._check_silence()
        except Exception as error:
            self.blame(self.rank, f"cannot watch the other ranks: {error!r}.")
        finally:
            self._send_all(end=self.cause)  # The thread that ended the cluster may not have come so far yet.
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()

    @abstractmethod
    def _tick(self) -> None: ...

    def _check_silence(self) -> None:
        limit, name = self.settings.watchdog_timeout, "--watchdog-timeout"
        if not self.serving and limit < self.settings.dist_timeout:  # Loading can keep this thread from its turn.
            limit, name = self.settings.dist_timeout, "--dist-timeout"
        for rank, wire in self._wires.items():
            if time.monotonic() - wire.heard > limit:
                self.blame(rank, f"has not answered for {limit:g} s ({name}).")


class LeaderPeers(Peers):
    """Rank 0's end."""

    def open(self, inspect: Callable[[], None]) -> tuple[str, int]:
        """Returns the address to join at. `inspect` is called about once a second."""
        host, port = self.settings.rendezvous or (LOOPBACK, 0)
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address, family=family)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise StartError(f"Node 0 cannot listen on {host}:{port} (--dist-init-addr): {cause}.") from error
        self._listener.setblocking(False)
        self.host, port = self._listener.getsockname()[:2]
        self._inspect = inspect
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._thread.start()
        return self.host, port

    def exchange(self, value: Any) -> list[Any]:
        values = [value, *(self._take(rank) for rank in range(1, self.settings.tp_size))]
        self._send_all(value=values)
        return values

    def has(self, rank: int) -> bool:
        return rank in self._wires

    def wait_closed(self) -> None:
        """After `end`: frees the port."""
        if self._thread.is_alive():
            self._thread.join(VERDICT_SECONDS)

    def _missing(self) -> list[int]:
        return [rank for rank in range(1, self.settings.tp_size) if rank not in self._wires]

    def _tick(self) -> None:
        self._inspect()
        if (missing := self._missing()) and time.monotonic() > self._deadline:
            nodes = sorted({rank // self.settings.ranks_per_node for rank in missing})
            names = f"Node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes))}"
            self.end(f"{names} did not arrive within {self.settings.dist_timeout:g} s (--dist-timeout).")

    def _accept(self) -> None:
        try:
            wire = Connection(self._listener.accept()[0])
        except OSError:
            return
        self._selector.register(wire, selectors.EVENT_READ, lambda: self._greet(wire))

    def _greet(self, wire: Connection) -> None:
        messages = wire.receive()
        if messages == []:
            return
        self._selector.unregister(wire)
        hello, *later = messages or [{}]
        rank, settings = hello.get("rank"), hello.get("settings")
        if not isinstance(rank, int) or not isinstance(settings, dict):  # A port scanner, or a misdirected client.
            wire.close()
            return
        missing = self._missing()
        refusal = first_difference(_common_settings(self.settings), settings, f"node {hello.get('node')}")
        if not refusal and rank not in missing:
            refusal = f"Two nodes were started with --node-rank {hello.get('node')}."
        if refusal:
            wire.send(end=refusal)
            wire.close()
            if missing:  # A cluster that is complete carries on without the newcomer.
                self.end(refusal)
            return
        self._add(rank, wire)
        for message in later:
            self._handle(rank, message)


class FollowerPeers(Peers):
    """A follower's end."""

    def open(self, address: tuple[str, int]) -> None:
        """Connects in the background."""
        self.address = address
        self._thread.start()

    def exchange(self, value: Any) -> list[Any]:
        self._await(lambda: self._wires)
        self._send_all(value=value)
        return self._take(0)

    def wait_connected(self) -> None:
        """Briefly, so that rank 0 hears of an early failure if it is there."""
        with self._changed:
            self._changed.wait_for(lambda: self.ended.is_set() or self._wires, VERDICT_SECONDS)

    def _tick(self) -> None:
        if self._wires:
            return
        try:
            wire = Connection(socket.create_connection(self.address, timeout=5))
        except OSError as error:
            if time.monotonic() > self._deadline:
                self.end(
                    f"Node 0 did not arrive at {self.address[0]}:{self.address[1]} within "
                    f"{self.settings.dist_timeout:g} s (--dist-timeout): {error.strerror or error}."
                )
            return
        if wire.socket.getsockname() == wire.socket.getpeername():  # TCP lets a retry connect to itself.
            wire.close()
            return
        self.host = wire.socket.getsockname()[0]
        wire.send(rank=self.rank, node=self.settings.node_rank, settings=_common_settings(self.settings))
        self._add(0, wire)
