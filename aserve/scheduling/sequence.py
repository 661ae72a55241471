import time
from array import array

from aserve.messages import Request, TokenLogprobs
from aserve.scheduling.step import Penalties


class Sequence:
    """A live request. Only the engine thread of rank 0 sees it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        # The prompt, and the output that has reached the host. The samples of a prompt share it until they differ.
        self.tokens = request.prompt if isinstance(request.prompt, array) else array("i", request.prompt)
        self.prompt_length = len(self.tokens)
        # A request that wants only its prompt's logprobs samples once like any other; the token is dropped.
        self.max_length = self.prompt_length + max(request.sampling.max_new_tokens, 1)
        self.in_flight = 0  # The most tokens that launched steps can add.
        self.drafts: list[int] = []  # The guesses that the device holds for the tokens after `tokens`.
        self.finished = False
        self.seed = request.sampling.seed  # Drawn at admission if the request has none.

        self.row = 0  # Of the device's tables; 0 while it waits.
        self.decoding = False  # Its chunks are all scheduled, so the device holds its next token.
        self.num_computed = 0  # Positions whose KV is written once every launched step has run, at most.
        self.num_allocated = 0  # Positions for which every cache group has allocated.
        self.page_keys: list[bytes] = []  # Of its first full pages, as far as they have been needed.
        self.may_publish = False  # Whether its pages may enter the prefix cache.
        self.reuse_points: tuple[int, ...] = ()  # Lengths at which later requests are likely to leave its tokens.

        prompt_start = request.logprob_params.prompt_start if request.logprob_params else None
        self.next_prompt_logprob = self.max_length if prompt_start is None else prompt_start  # A position.
        self.prompt_logprobs: list[TokenLogprobs] = []

        self.arrived_at = time.monotonic()
        self.queue_seconds = 0.0
        self.uncached_tokens: int | None = None  # Of its prompt, when it was last looked up while it waited.
        self.last_chunk = 0  # A number that orders the prompts under way by their last turn.
        self.cached_tokens = 0
        self.retractions = 0

    def append(self, token: int) -> None:
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens[:]
        self.tokens.append(token)

    @property
    def num_committed(self) -> int:
        """Positions whose KV is final, and before which no later step has a query.

        The newest output token is not among them: its slot may still hold the KV of a rejected draft.
        """
        return min(self.num_computed, max(len(self.tokens) - 1, self.prompt_length))

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def penalties(self) -> Penalties | None:
        sampling = self.request.sampling
        # A grammar may have no way on but to stop, so its masks keep the minimum length themselves.
        min_new_tokens = 0 if self.request.grammar else sampling.min_new_tokens
        if not (sampling.has_penalties or sampling.logit_bias or min_new_tokens):
            return None
        return Penalties(
            repetition=sampling.repetition_penalty,
            presence=sampling.presence_penalty,
            frequency=sampling.frequency_penalty,
            logit_bias=sampling.logit_bias,
            min_length=self.prompt_length + min_new_tokens,
            stop_token_ids=sampling.stop_token_ids if min_new_tokens else frozenset(),
            output=self.tokens[self.prompt_length :].tolist(),
        )
