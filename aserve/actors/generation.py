"""One API request, in the form that the actors pass around."""

from collections.abc import Sequence
from dataclasses import dataclass

from aserve.api.output_collector import OutputCollector
from aserve.api.types import Sample
from aserve.messages import Request


@dataclass(frozen=True, slots=True, eq=False)
class Generation:
    """The scheduler only reads it. The detokenizer writes to the collector, and the handler sees nothing else."""

    samples: Sequence[Sample]
    requests: Sequence[Request]  # The engine's request for each sample.
    arrival_time: float  # On the monotonic clock.
    collector: OutputCollector

    @property
    def keys(self) -> tuple[int, ...]:
        return tuple(request.key for request in self.requests)
