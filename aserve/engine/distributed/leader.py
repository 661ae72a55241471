"""Rank 0's worker: it starts its node's follower processes, and ends the TP group when its engine ends."""

import logging
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.distributed.heartbeat import Ended, heartbeat_seconds
from aserve.engine.distributed.process import FollowerProcess
from aserve.engine.distributed.rendezvous import LeaderPeers
from aserve.engine.distributed.steps import BroadcastingExecutor
from aserve.engine.distributed.worker import Worker, share_cores
from aserve.engine.plan import Plan
from aserve.engine.runner import ModelRunner
from aserve.errors import EngineError, StartError
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


class Leader(Worker):
    """A context manager, entered and left on the engine's thread."""

    peers: LeaderPeers

    def __init__(
        self, settings: EngineSettings, stalled_seconds: Callable[[], float], fail: Callable[[Exception], None]
    ) -> None:
        """`fail` is called, on any thread, with each failure that the engine's thread does not raise itself."""
        super().__init__(LeaderPeers(settings, self._on_end))
        self._settings = settings
        self._stalled_seconds = stalled_seconds
        self._fail = fail
        self._serving = False
        self._engine_raised = False
        self._processes: list[FollowerProcess] = []

    def __enter__(self) -> Self:
        if self._settings.node_rank:
            raise StartError("Only node 0 takes requests; on the other nodes, run the `aserve serve` command.")
        self._torch_threads = torch.get_num_threads()
        if address := self._settings.rendezvous:
            self.peers.listen(*address)
        threading.Thread(target=self._run_watchdog, name="aserve-watchdog", daemon=True).start()
        return self

    def join(self, plan: Plan, checkpoint: Checkpoint) -> Plan:
        settings, device = self._settings, plan.limits.device
        if device.type == "cuda" and device.index + settings.ranks_per_node > torch.cuda.device_count():
            raise StartError(
                f"--tp {settings.tp_size} on {settings.nnodes} node(s) needs {settings.ranks_per_node} GPUs from "
                f"{device} on, but PyTorch finds {torch.cuda.device_count()} in all."
            )
        for rank in range(1, settings.ranks_per_node):
            process = FollowerProcess(settings, rank, leader_host=self.peers.host)
            self._processes.append(process)
            self.peers.add_follower(rank, process.connection)
        if settings.nnodes > 1:
            logger.info("Waiting for the other nodes at %s.", settings.dist_init_addr)
        self.peers.wait_for_followers()
        share_cores(plan, settings.ranks_per_node)
        return super().join(plan, checkpoint)

    def lead(self, runner: ModelRunner) -> BroadcastingExecutor:
        self.ready_barrier()
        self._serving = True
        assert self.process_groups is not None
        return BroadcastingExecutor(runner, self.process_groups.control)

    def stop(self) -> None:
        """Ends the TP group from any thread, which also frees an engine that waits for other ranks."""
        self._end_if_stalled()  # After a step that hung, the other nodes must exit with an error.
        self.peers.end(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """Swallows an error that only follows from the TP group's end, whose cause went to `fail`."""
        reported = isinstance(error, Ended) or (isinstance(error, Exception) and self.peers.caused_by_end(error))
        if isinstance(error, Exception) and not reported:
            self._engine_raised = True
            self.peers.report_failure(error)
        self.peers.end(None)
        self.peers.wait_closed()
        self.peers.stop_listening()
        self._kill_and_abort()  # Again, for what `join` has created since the TP group ended.
        for process in self._processes:
            process.wait()
        self.process_groups = None
        if torch.get_num_threads() != self._torch_threads:
            torch.set_num_threads(self._torch_threads)
        return reported

    def _run_watchdog(self) -> None:
        """A rank whose GPU hangs still sends heartbeats, so the steps are timed too."""
        while not self.peers.ended.wait(heartbeat_seconds(self._settings)):
            self._end_if_stalled()

    def _end_if_stalled(self) -> None:
        limit = self._settings.watchdog_timeout
        if self._stalled_seconds() > limit:
            self.peers.end(f"The ranks are frozen: one step has taken more than {limit:g} s (--watchdog-timeout).")

    def _on_end(self, cause: str | None) -> None:
        # Requests must fail before the abort, which lets the step in flight finish with garbage.
        if cause is not None and not self._engine_raised:
            self._fail(EngineError(cause) if self._serving else StartError(cause))
        self.peers.stop_listening()
        self._kill_and_abort()

    def _kill_and_abort(self) -> None:
        for process in self._processes:
            process.kill()
        if process_groups := self.process_groups:
            process_groups.abort()
