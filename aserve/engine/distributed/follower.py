"""The worker of every rank but 0: it runs the steps that rank 0 broadcasts."""

import logging
from collections.abc import Callable
from contextlib import suppress

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.distributed.heartbeat import Ended
from aserve.engine.distributed.rendezvous import FollowerPeers
from aserve.engine.distributed.steps import follow_steps
from aserve.engine.distributed.worker import Worker, share_cores
from aserve.engine.plan import Plan
from aserve.engine.startup.device import on_device
from aserve.engine.startup.resolve import resolve_plan
from aserve.engine.startup.start import start_runner
from aserve.errors import StartError
from aserve.models.registry import open_served_checkpoint

logger = logging.getLogger(__name__)


def follow(peers: FollowerPeers, on_warm: Callable[[], None]) -> None:
    """Returns when the TP group has ended."""
    settings = peers.settings
    try:
        with suppress(Ended), torch.no_grad():
            checkpoint = open_served_checkpoint(settings)
            plan = resolve_plan(settings, checkpoint, peers.rank)
            share_cores(plan, settings.ranks_per_node)
            with on_device(plan.limits.device):
                _run(Worker(peers), plan, checkpoint, on_warm)
    except Exception as error:
        if not peers.caused_by_end(error):
            if not isinstance(error, StartError):
                logger.exception("The engine failed.")
            peers.report_failure(error)


def _run(worker: Worker, plan: Plan, checkpoint: Checkpoint, on_warm: Callable[[], None]) -> None:
    peers = worker.peers
    plan = worker.join(plan, checkpoint)
    runner, _ = start_runner(peers.settings, checkpoint, plan, peers.check, peers.exchange, worker.loaded_barrier)
    on_warm()
    worker.ready_barrier()
    assert worker.process_groups is not None
    follow_steps(runner, worker.process_groups.control)
