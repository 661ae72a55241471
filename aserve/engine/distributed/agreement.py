"""What ranks settle while they warm up. Steps must have the same shapes on all of them, or collectives would hang."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.choice import Choice, proven_backend
from aserve.attention.reference import TorchBackend
from aserve.attention.triton import TritonBackend
from aserve.engine.startup.memory import Budget
from aserve.scheduling.step import MAX_CHUNKS

Exchange = Callable[[Any], list[Any]]
"""From this rank's JSON value to every rank's."""


def alone(value: Any) -> list[Any]:
    return [value]


def common_backend(choice: Choice, spec: AttentionSpec, limits: Limits, exchange: Exchange) -> Choice:
    """If one rank falls back, all do."""
    for fallback in (TritonBackend, TorchBackend):
        first, *others = exchange([choice.backend.name, choice.decodes, choice.chunks])
        if all(other == first for other in others):
            break
        note = choice.note or f"not {choice.backend.name}, because another rank cannot use it"
        choice = proven_backend(Choice(fallback, note), spec, limits, MAX_CHUNKS)
    return choice


def common_budget(budget: Budget, exchange: Exchange) -> Budget:
    pages, pool = min(exchange([budget.pages, budget.pool]))
    return replace(budget, pages=pages, pool=pool)
