"""Where drafts come from. Everything here runs on the device, in shapes that a graph can hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.engine.plan import Plan
from aserve.kernels import sampling
from aserve.kernels.ngram import ngram_lookup
from aserve.models.decoder import Decoder
from aserve.models.drafts.models import DraftModel


class Tips(NamedTuple):
    """The requests to draft for, after a step's tokens were accepted. Padding has row 0."""

    rows: Tensor
    tokens: Tensor  # The newest, which the target has not seen yet.
    positions: Tensor
    offsets: Tensor  # The token of the step whose logits gave it.
    reaches: Tensor  # Positions from here on have no page.
    records: Tensor  # For the sampler.


class Drafter(ABC):
    stepwise = False
    """If so, `begin` gives the first draft only, and each call of `extend` one more."""

    def allocate(self, pages: int) -> None:  # noqa: B027
        """For what it keeps beside the KV pool."""

    @abstractmethod
    def observe(self, batch: Batch, hidden: Tensor, following: Tensor) -> None:
        """Catches up with a step of the target. `following` holds the token after each of its tokens."""

    @abstractmethod
    def begin(self, tips: Tips, upcoming: Tensor) -> None:
        """Writes drafts into each request's row of `upcoming`, from column 1 on."""

    def extend(self, tips: Tips, upcoming: Tensor) -> None:
        raise NotImplementedError


class NgramDrafter(Drafter):
    """Tokens are kept by page, like their KV, so a prefix from the cache brings its tokens along."""

    def __init__(self, page_table: Tensor, page_size: int) -> None:
        self._page_table = page_table
        self._page_size = page_size

    def allocate(self, pages: int) -> None:
        self._history = self._page_table.new_zeros((pages + 1, self._page_size))

    def observe(self, batch: Batch, hidden: Tensor, following: Tensor) -> None:
        self._remember(batch.rows, batch.positions, batch.tokens)

    def begin(self, tips: Tips, upcoming: Tensor) -> None:
        rows, positions = _within_reach(tips, tips.positions)
        self._remember(rows, positions, tips.tokens)
        drafts = upcoming.new_empty((len(rows), upcoming.shape[1] - 1))
        ngram_lookup(drafts, self._history, self._page_table, rows, positions)
        upcoming[tips.rows, 1:] = drafts

    def _remember(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self._history[self._page_table[rows, positions // self._page_size], positions % self._page_size] = tokens


class ModelDrafter(Drafter):
    """Drafts are sampled with the noise that the target will use, so they agree with it wherever the logits allow."""

    stepwise = True

    def __init__(
        self, plan: Plan, target: Decoder, draft: DraftModel, decode_batch: Callable[[Tensor, Tensor, Tensor], Batch]
    ) -> None:
        self._draft = draft
        self._decode_batch = decode_batch
        tokens, requests, device = plan.max_step_tokens, plan.limits.max_requests, plan.limits.device
        self._features = torch.zeros((tokens, len(draft.taps) * target.width), dtype=plan.dtype, device=device)
        for index, layer in enumerate(draft.taps):
            target.taps.setdefault(layer, []).append(self._features.narrow(1, index * target.width, target.width))
        self._observed = self._features.new_zeros((tokens, draft.width))
        self._states = self._features.new_zeros((requests, draft.width))
        self._drawn = torch.zeros((requests, 2), dtype=torch.int32, device=device)

    def observe(self, batch: Batch, hidden: Tensor, following: Tensor) -> None:
        draft, count = self._draft, len(hidden)
        state = draft.read_target(self._features[:count] if draft.taps else hidden)
        self._observed[:count] = draft(replace(batch, tokens=following) if draft.is_head else batch, state)

    def begin(self, tips: Tips, upcoming: Tensor) -> None:
        # The sampler files each token under its record's row, which here is a place in the flattened `upcoming`.
        torch.mul(tips.rows, upcoming.shape[1], out=tips.records[:, sampling.ROW])
        tips.records[:, sampling.POSITION] = tips.positions
        state = self._observed.index_select(0, tips.offsets)
        if not self._draft.is_head:  # A head has met the newest token already, beside the state before it.
            state = self._advance(tips, tips.tokens.clone(), state)
        self._draw(tips, state, upcoming)

    def extend(self, tips: Tips, upcoming: Tensor) -> None:
        requests = len(tips.rows)
        self._draw(tips, self._advance(tips, self._drawn[:requests, 0].clone(), self._states[:requests]), upcoming)

    def _advance(self, tips: Tips, tokens: Tensor, state: Tensor) -> Tensor:
        rows, positions = _within_reach(tips, tips.records[:, sampling.POSITION] - int(self._draft.is_head))
        return self._draft(self._decode_batch(tokens, rows, positions), state)

    def _draw(self, tips: Tips, state: Tensor, upcoming: Tensor) -> None:
        self._states[: len(state)] = state
        tips.records[:, : sampling.SETTINGS].add_(1)  # Row and position move on together, so one graph serves all.
        sampling.sample(self._drawn, upcoming.view(-1), self._draft.logits(state), tips.records)


def _within_reach(tips: Tips, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and positions, as padding where a request is so near its end that the position has no page."""
    inside = positions < tips.reaches
    return tips.rows * inside, positions * inside
