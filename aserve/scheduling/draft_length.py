"""How many tokens to draft: the number that promises the most accepted tokens for the step's cost."""

import sys

_DECAY = 0.97  # Of the acceptance statistics, at each step that verifies drafts.
_PROBE_DECAY = 0.7  # Probes are rare, so each must weigh more.
_PROBE_INTERVAL = 32  # Steps without drafts before trying again, since the text may have become easier.


class DraftLengthPolicy:
    def __init__(
        self,
        max_drafts: int,
        max_requests: int,
        draft_cost: float,
        token_cost: float,
        adaptive: bool,
        context_length: int | None = None,
    ) -> None:
        """Costs are those of one drafting pass and of one more token to verify, as shares of a plain step."""
        self.max_drafts = max_drafts
        self.context_length = context_length or sys.maxsize  # The draft model's, which may be below the target's.
        self._max_requests = max_requests
        self._draft_cost = draft_cost
        self._token_cost = token_cost
        self._adaptive = adaptive
        self._accepted, self._verified = 8.0, 10.0  # A prior of 80% accepted, so that drafting is tried first.
        self._steps_without_drafts = 0

    def allows(self, requests: int) -> bool:
        return requests <= self._max_requests

    def drafts_for(self, requests: int) -> int:
        if not self.allows(requests):
            return 0
        if not self._adaptive:
            return self.max_drafts
        acceptance_rate = self._accepted / self._verified

        def speed(drafts: int) -> float:
            tokens = sum(acceptance_rate**depth for depth in range(drafts + 1))
            return tokens / (1 + drafts * self._draft_cost + requests * (drafts + 1) * self._token_cost)

        best = max(range(self.max_drafts + 1), key=speed)
        self._steps_without_drafts = 0 if best else self._steps_without_drafts + 1
        return best or int(self._steps_without_drafts % _PROBE_INTERVAL == 0)

    def record(self, accepted: int, rejected: int) -> None:
        """One step's drafts. Those behind a rejected one count as neither."""
        if accepted or rejected:
            decay = _PROBE_DECAY if self._steps_without_drafts else _DECAY
            self._accepted = decay * self._accepted + accepted
            self._verified = decay * self._verified + accepted + rejected
