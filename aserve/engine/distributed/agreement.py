"""What ranks settle while they warm up. Steps must have the same shapes on all of them, or collectives would hang."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.choice import BackendChoice, proven_backend
from aserve.attention.reference import TorchBackend
from aserve.attention.selfcheck import SelfCheck
from aserve.attention.triton import TritonBackend
from aserve.engine.startup.memory import MemoryBudget
from aserve.scheduling.step import MAX_CHUNKS

Exchange = Callable[[Any], list[Any]]
"""From this rank's JSON value to every rank's."""


def alone(value: Any) -> list[Any]:
    return [value]


def common_backend(choice: BackendChoice, spec: AttentionSpec, limits: Limits, exchange: Exchange) -> BackendChoice:
    """If one rank falls back, all do."""
    for fallback in (TritonBackend, TorchBackend):
        first, *others = exchange([choice.backend.name, choice.decodes, choice.chunks])
        if all(other == first for other in others):
            break
        note = choice.note or f"not {choice.backend.name}, because another rank cannot use it"
        choice = BackendChoice(fallback, note)
        if fallback is not TorchBackend:
            choice = proven_backend(choice, SelfCheck(spec, limits, MAX_CHUNKS))
    return choice


def common_budget(budget: MemoryBudget, exchange: Exchange) -> MemoryBudget:
    pages, capacity, pool = min(exchange([budget.pages, budget.capacity, budget.pool]))
    return replace(budget, pages=pages, capacity=capacity, pool=pool)
