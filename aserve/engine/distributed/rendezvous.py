"""How the ranks meet at --dist-init-addr, and then exchange small JSON values through rank 0.

torch's `TCPStore` cannot do this job. It tells nobody when a client dies. Its calls ignore their time-outs while the
master is frozen, and print C++ stack traces when it is dead or absent. So the store only sets up the process groups,
once every rank is known to be there.
"""

import json
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from aserve import __version__
from aserve.engine.distributed.connection import Connection
from aserve.engine.distributed.heartbeat import GRACE_SECONDS, HeartbeatMonitor, rank_name
from aserve.errors import StartError
from aserve.settings.engine import EngineSettings
from aserve.settings.option import flag

_PER_NODE_SETTINGS = {"model", "speculative_draft_model_path", "device", "node_rank", "dist_init_addr", "dist_timeout"}
_CONNECT_SECONDS = 5.0
_RETRY_SECONDS = 0.25


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], place: str) -> str | None:
    """A sentence about the first value in which `place` differs from rank 0, if there is one."""
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            return f"The ranks differ in {name}: {ours.get(name)} on rank 0, but {theirs.get(name)} on {place}."
    return None


def _shared_settings(settings: EngineSettings) -> dict[str, Any]:
    names = (field.name for field in fields(EngineSettings) if field.name not in _PER_NODE_SETTINGS)
    values = {"aserve's version": __version__} | {flag(name): getattr(settings, name) for name in names}
    return json.loads(json.dumps(values))  # As they arrive from another node, where a tuple is a list.


class Peers(HeartbeatMonitor, ABC):
    """The TP group as one rank sees it."""

    def __init__(self, settings: EngineSettings, rank: int, on_end: Callable[[str | None], None]) -> None:
        super().__init__(settings, on_end)
        self.rank = rank
        self.host = "127.0.0.1"  # The address at which the other ranks reach this one.
        self._arrival_deadline = time.monotonic() + settings.dist_timeout

    @abstractmethod
    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank: an `all_gather_object` without pickles, and so also a barrier.

        It waits for as long as all ranks are alive, and raises `Ended` otherwise.
        """

    def caused_by_end(self, error: Exception) -> bool:
        """Whether `error` is a mere symptom: a collective may fail before the news of a rank's death arrives."""
        return self.ended.wait(0 if isinstance(error, StartError) else GRACE_SECONDS)

    def report_failure(self, error: Exception) -> None:
        """Ends the TP group because this rank has raised `error`."""
        what = "cannot start" if isinstance(error, StartError) else f"has failed: {type(error).__name__}"
        one_line = " ".join(str(error).split())
        self.end(f"{rank_name(self.settings, self.rank).capitalize()} {what}: {one_line}")


class LeaderPeers(Peers):
    def __init__(self, settings: EngineSettings, on_end: Callable[[str | None], None]) -> None:
        super().__init__(settings, 0, on_end)
        self._followers: dict[int, Connection] = {}
        self._listener: socket.socket | None = None

    def listen(self, host: str, port: int) -> None:
        """Admits the other nodes' ranks in the background, until `stop_listening`."""
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address, family=family)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise StartError(f"Node 0 cannot listen on {host}:{port} (--dist-init-addr): {cause}.") from error
        self.host = self._listener.getsockname()[0]
        threading.Thread(target=self._accept, args=(self._listener,), name="aserve-rendezvous", daemon=True).start()

    def stop_listening(self) -> None:
        if self._listener:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # Unlike `close`, this wakes the thread in `accept`.
            self._listener.close()

    def add_follower(self, rank: int, connection: Connection) -> None:
        with self._changed:
            self.watch(connection, rank_name(self.settings, rank))
            self._followers[rank] = connection
            self._changed.notify_all()

    def wait_for_followers(self) -> None:
        timeout = min(self._arrival_deadline - time.monotonic(), threading.TIMEOUT_MAX)
        self._wait_for(lambda: not self._missing_ranks(), timeout)
        if nodes := sorted({rank // self.settings.ranks_per_node for rank in self._missing_ranks()}):
            names = ("Node " if len(nodes) == 1 else "Nodes ") + ", ".join(map(str, nodes))
            self.end(f"{names} did not arrive within {self.settings.dist_timeout:g} s (--dist-timeout).")
        self.check()

    def exchange(self, value: Any) -> list[Any]:
        values = [value] + [self._receive_value(self._followers[rank]) for rank in range(1, self.settings.tp_size)]
        self.broadcast(value=values)
        return values

    def _missing_ranks(self) -> list[int]:
        return [rank for rank in range(1, self.settings.tp_size) if rank not in self._followers]

    def _accept(self, listener: socket.socket) -> None:
        while not self.ended.is_set():
            try:
                connection = Connection(listener.accept()[0])
            except OSError:  # The listener is closed, or the process is out of file descriptors for the moment.
                self.ended.wait(_RETRY_SECONDS)
            else:
                threading.Thread(target=self._handshake, args=(connection,), daemon=True).start()

    def _handshake(self, connection: Connection) -> None:
        hello = connection.receive(self.settings.dist_timeout) or {}
        rank, node, settings = hello.get("rank"), hello.get("node"), hello.get("settings")
        if not isinstance(rank, int) or not isinstance(settings, dict):  # A port scanner, or a misdirected client.
            connection.close()
            return
        refusal = first_difference(_shared_settings(self.settings), settings, f"node {node}")
        with self._changed:
            missing = self._missing_ranks()
            if not refusal and rank in missing:
                self.add_follower(rank, connection)
                return
        refusal = refusal or f"Two nodes were started with --node-rank {node}."
        connection.send(end=refusal)
        connection.close()
        if missing:  # A complete TP group carries on without the latecomer.
            self.end(refusal)


class FollowerPeers(Peers):
    _leader: Connection | None = None

    def connect(self, address: tuple[str, int]) -> None:
        """Joins rank 0 on another node, in the background, so that this process can import torch meanwhile."""
        threading.Thread(target=self._connect, args=(address,), name="aserve-rendezvous", daemon=True).start()

    def set_leader(self, connection: Connection, host: str) -> None:
        with self._changed:
            self.watch(connection, rank_name(self.settings, 0))
            self._leader, self.host = connection, host
            self._changed.notify_all()

    def exchange(self, value: Any) -> list[Any]:
        self._wait_for(lambda: self._leader)
        self.check()
        assert self._leader is not None
        self._leader.send(value=value)
        return self._receive_value(self._leader)

    def report_failure(self, error: Exception) -> None:
        self._wait_for(lambda: self._leader, GRACE_SECONDS)  # A failure may come before the connection to rank 0.
        super().report_failure(error)

    def _connect(self, address: tuple[str, int]) -> None:
        while not self.ended.is_set():
            try:
                sock = socket.create_connection(address, timeout=_CONNECT_SECONDS)
                own_address = sock.getsockname()
                if own_address == sock.getpeername():  # TCP lets a retry on a free local port connect to itself.
                    sock.close()
                    continue
            except UnicodeError:
                self.end(f"{address[0]} is not a host name (--dist-init-addr).")
            except OSError as error:
                if time.monotonic() > self._arrival_deadline:
                    self.end(
                        f"Node 0 did not arrive at {address[0]}:{address[1]} within "
                        f"{self.settings.dist_timeout:g} s (--dist-timeout): {error.strerror or error}."
                    )
                self.ended.wait(_RETRY_SECONDS)
            else:
                connection = Connection(sock)
                connection.send(rank=self.rank, node=self.settings.node_rank, settings=_shared_settings(self.settings))
                self.set_leader(connection, host=own_address[0])
                return
