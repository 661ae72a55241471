"""How many tokens to draft: the number that promises the most accepted tokens for the step's cost."""

import sys

_MEMORY = 0.97  # Per verifying step.
_PROBE_INTERVAL = 32  # Steps without drafts before trying again, since the text may have become easier.


class DraftLengthPolicy:
    def __init__(
        self,
        steps: int,
        max_requests: int,
        draft_cost: float,
        token_cost: float,
        adaptive: bool,
        reach: int | None = None,
    ) -> None:
        """Costs are those of one drafting pass and of one more token to verify, as shares of a plain step."""
        self.steps = steps
        self.reach = reach or sys.maxsize  # No draft lies at this position or beyond.
        self._max_requests = max_requests
        self._draft_cost = draft_cost
        self._token_cost = token_cost
        self._adaptive = adaptive
        self._accepted, self._judged = 8.0, 10.0  # It starts out hopeful.
        self._idle_steps = 0

    def allows(self, requests: int) -> bool:
        return requests <= self._max_requests

    def drafts_for(self, requests: int) -> int:
        if not self.allows(requests):
            return 0
        if not self._adaptive:
            return self.steps
        chance = self._accepted / self._judged

        def speed(drafts: int) -> float:
            tokens = sum(chance**depth for depth in range(drafts + 1))
            return tokens / (1 + drafts * self._draft_cost + requests * (drafts + 1) * self._token_cost)

        best = max(range(self.steps + 1), key=speed)
        self._idle_steps = 0 if best else self._idle_steps + 1
        return best or int(self._idle_steps % _PROBE_INTERVAL == 0)

    def record(self, accepted: int, rejected: int) -> None:
        """One step's verdicts. Drafts behind a rejected one have none."""
        if accepted or rejected:
            memory = _MEMORY if not self._idle_steps else 0.7  # Probes are rare, so each must weigh more.
            self._accepted = memory * self._accepted + accepted
            self._judged = memory * self._judged + accepted + rejected
