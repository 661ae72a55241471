"""Rank 0's part: it starts its node's other ranks, and ends the cluster when its engine ends."""

import logging
from collections.abc import Callable
from types import TracebackType
from typing import Self

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.distributed.process import FollowerProcess
from aserve.engine.distributed.rendezvous import Ended, LeaderPeers
from aserve.engine.distributed.steps import Announcer
from aserve.engine.distributed.worker import Worker, describe_failure, share_cores
from aserve.engine.plan import Plan
from aserve.engine.runner import ModelRunner
from aserve.errors import EngineError, StartError
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


class Leader(Worker):
    """Entered and left on the engine's thread."""

    peers: LeaderPeers

    def __init__(
        self, settings: EngineSettings, stalled_seconds: Callable[[], float], fail: Callable[[Exception], None]
    ) -> None:
        """`fail` hears of failures that the engine's thread does not raise itself, and may be unable to notice."""
        super().__init__(LeaderPeers(settings, 0, self._on_end))
        self._settings = settings
        self._stalled_seconds = stalled_seconds
        self._fail = fail
        self._raising = False
        self._children: list[FollowerProcess] = []

    def __enter__(self) -> Self:
        if self._settings.node_rank:
            raise StartError("Only node 0 takes requests; on the other nodes, run the `aserve serve` command.")
        self._threads = torch.get_num_threads()
        self._address = self.peers.open(self._inspect)
        return self

    def join(self, plan: Plan, checkpoint: Checkpoint) -> Plan:
        settings, device = self._settings, plan.limits.device
        if device.type == "cuda" and device.index + settings.ranks_per_node > torch.cuda.device_count():
            raise StartError(
                f"--tp {settings.tp_size} on {settings.nnodes} node(s) needs {settings.ranks_per_node} GPUs from "
                f"{device} on, but PyTorch finds {torch.cuda.device_count()} in all."
            )
        for rank in range(1, settings.ranks_per_node):
            self._children.append(FollowerProcess(settings, rank, self._address))
        if settings.nnodes > 1:
            logger.info("Waiting for the other nodes at %s.", settings.dist_init_addr)
        share_cores(plan, settings.ranks_per_node)
        return super().join(plan, checkpoint)

    def lead(self, runner: ModelRunner) -> Announcer:
        self.barrier()
        assert self.process_groups is not None
        return Announcer(runner, self.process_groups.control)

    def stop(self) -> None:
        """From any thread. It also frees an engine that waits for other ranks."""
        self._inspect()
        self.peers.end(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        reported = isinstance(error, Ended) or (isinstance(error, Exception) and self.peers.explains(error))
        if isinstance(error, Exception) and not reported:
            self._raising = True
            self.peers.blame(0, describe_failure(error))
        self.peers.end(None)
        self._let_go()
        for child in self._children:
            child.reap()
        self.peers.wait_closed()
        self.process_groups = None
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        return reported

    def _inspect(self) -> None:
        for child in self._children:
            if not self.peers.has(child.rank) and (status := child.process.poll()) is not None:
                self.peers.blame(child.rank, f"has died with status {status}.")
        if self._stalled_seconds() > (limit := self._settings.watchdog_timeout):
            self.peers.end(f"The ranks are frozen: one step has taken more than {limit:g} s (--watchdog-timeout).")

    def _on_end(self, cause: str | None) -> None:
        if cause is not None and not self._raising:  # First, since aborted collectives let a step end with garbage.
            self._fail(EngineError(cause) if self.peers.serving else StartError(cause))
        self._let_go()

    def _let_go(self) -> None:
        for child in self._children:
            child.kill()
        if process_groups := self.process_groups:
            process_groups.abort()
