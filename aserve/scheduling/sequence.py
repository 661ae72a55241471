import time
from array import array
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from aserve.messages import Request, TokenLogprobs


class Sequence:
    """A live request. Only the engine thread sees it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        # The prompt, and the output that has reached the host. The samples of a prompt share it until they differ.
        self.tokens = request.prompt if isinstance(request.prompt, array) else array("i", request.prompt)
        self.prompt_length = len(self.tokens)
        # A request that only scores its prompt samples once like any other; the token is dropped.
        self.max_length = self.prompt_length + max(request.sampling.max_new_tokens, 1)
        self.in_flight = 0  # The most tokens that launched steps can add.
        self.drafts: list[int] = []  # The guesses that the device holds for the tokens after `tokens`.
        self.finished = False
        self.seed = request.sampling.seed  # Drawn at admission if the request has none.

        self.row = 0  # Of the device's tables; 0 while it waits.
        self.pages: list[int] = []
        self.announced_pages = 0  # How many of them the device's page table has.
        self.shared_pages = 0  # How many of the first pages are in the prefix tree.
        self.may_share = False
        self.decoding = False  # Its chunks are all planned, so the device holds its next token.
        self.computed = 0  # Positions whose KV is written once every launched step has run, at most.

        prompt_start = request.logprob_params.prompt_start if request.logprob_params else None
        self.next_to_score = self.max_length if prompt_start is None else prompt_start
        self.prompt_logprobs: list[TokenLogprobs] = []

        self.arrived_at = time.monotonic()
        self.queue_seconds = 0.0
        self.cached_tokens = 0
        self.retractions = 0

    def append(self, token: int) -> None:
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens[:]
        self.tokens.append(token)

    @cached_property
    def logit_bias(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The request's tokens and biases, in the form that every step needs."""
        biases = dict(self.request.sampling.logit_bias)
        return np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float64)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length
