"""With whom a request takes turns: the path that it has in the engine's queue."""

from collections.abc import Hashable, Sequence

from aserve.api.types import SchedulingParams
from aserve.errors import RequestError
from aserve.messages import Share
from aserve.settings import Settings

_SHORT_PROMPT_TOKENS = 256
_SHORT_OUTPUT_TOKENS = 16


def shares_of(settings: Settings, client: Hashable, params: SchedulingParams, size_class: int) -> tuple[Share, ...]:
    """The client, its user, and the size of the request.

    Unless the server trusts priorities, they order only a client's own requests, or any client could pass the others.
    """
    is_trusted = settings.enable_priority_scheduling or settings.scheduling_policy == "priority"
    if params.priority and not is_trusted and settings.abort_on_priority_when_disabled:
        raise RequestError("priority is refused, because --enable-priority-scheduling is not set.")
    if settings.scheduling_policy == "fcfs":
        if params.priority:
            raise RequestError("priority is refused, because --scheduling-policy is fcfs.")
        return ()
    priority = settings.default_priority_value if params.priority is None else params.priority
    if not (settings.schedule_low_priority_values_first or settings.scheduling_policy == "priority"):
        priority = -priority
    return Share(priority if is_trusted else 0, client), Share(priority, params.user), Share(0, size_class)


def size_class_of(samples: int, prompt: Sequence[int], max_new_tokens: int) -> int:
    """Requests of like size keep their order, so that one prompt's samples run together and share its KV."""
    is_short = samples == 1 and len(prompt) <= _SHORT_PROMPT_TOKENS and max_new_tokens <= _SHORT_OUTPUT_TOKENS
    return 0 if is_short else samples.bit_length()
