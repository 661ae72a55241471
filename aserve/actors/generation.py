"""One API request, in the form that the actors pass around."""

from collections.abc import Sequence
from dataclasses import dataclass

from aserve.api.output_collector import OutputCollector
from aserve.api.types import RequestContext, Sample
from aserve.messages import Request


@dataclass(frozen=True, slots=True, eq=False)
class Generation:
    """The scheduler only reads it. The detokenizer writes to the collector, and charges the context's lease."""

    samples: Sequence[Sample]
    requests: Sequence[Request]  # The engine's request for each sample.
    context: RequestContext
    collector: OutputCollector

    @property
    def keys(self) -> tuple[int, ...]:
        return tuple(request.key for request in self.requests)
