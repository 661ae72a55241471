"""Where drafts come from. Everything here runs on the device, in shapes that a CUDA graph can hold."""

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
from aserve.models.drafts.base import DraftModel


class DraftInputs(NamedTuple):
    """The requests to draft for, once a step's drafts have been accepted or rejected. Padding has row 0."""

    rows: Tensor
    tokens: Tensor  # Each one's newest token, which the target has sampled but not run.
    positions: Tensor  # Of that token.
    hidden_indices: Tensor  # The token of the step from whose logits it was sampled.
    kv_ends: Tensor  # Positions from here on may have no page.
    records: Tensor  # [requests, RECORD], for the sampler.

    def with_kv(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rows and positions, turned into padding where a request is so near its end that there may be no page."""
        inside = positions < self.kv_ends
        return self.rows * inside, positions * inside


class Drafter(ABC):
    is_autoregressive = False
    """If so, `draft_first` gives one draft and each `draft_next` one more. Otherwise `draft_first` gives them all."""
    may_skip_decodes = False

    def allocate(self, pages: int) -> None:  # noqa: B027
        """For what it keeps beside the KV pool."""

    @abstractmethod
    def extend(self, batch: Batch, hidden: Tensor, shifted_tokens: Tensor) -> None:
        """Takes in a step of the target: its hidden states, and for each of its tokens the token after it."""

    @abstractmethod
    def draft_first(self, inputs: DraftInputs, next_tokens: Tensor) -> None:
        """Writes drafts into each request's row of `next_tokens` [rows, 1 + drafts], from column 1 on."""

    def draft_next(self, inputs: DraftInputs, next_tokens: Tensor) -> None:
        raise NotImplementedError


class NgramDrafter(Drafter):
    """Tokens are kept by page, like the first cache group's KV, so a prefix hit brings its tokens along.

    If all of a model's layers slide, only the tokens in the window are searched.
    """

    def __init__(self, page_table: Tensor, page_size: int) -> None:
        self._page_table = page_table
        self._page_size = page_size

    def allocate(self, pages: int) -> None:
        self._history = self._page_table.new_zeros((pages + 1, self._page_size))

    def extend(self, batch: Batch, hidden: Tensor, shifted_tokens: Tensor) -> None:
        self._remember(batch.rows, batch.positions, batch.tokens)

    def draft_first(self, inputs: DraftInputs, next_tokens: Tensor) -> None:
        rows, positions = inputs.with_kv(inputs.positions)
        self._remember(rows, positions, inputs.tokens)
        drafts = next_tokens.new_empty((len(rows), next_tokens.shape[1] - 1))
        ngram_lookup(drafts, self._history, self._page_table, rows, positions)
        next_tokens[inputs.rows, 1:] = drafts

    def _remember(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self._history[self._page_table[rows, positions // self._page_size], positions % self._page_size] = tokens


class ModelDrafter(Drafter):
    """Drafts are sampled with the noise that the target will use, so they agree with it wherever the logits allow."""

    is_autoregressive = True

    def __init__(
        self, plan: Plan, target: Decoder, draft: DraftModel, decode_batch: Callable[[Tensor, Tensor, Tensor], Batch]
    ) -> None:
        self._draft = draft
        # `state_caches` lists both models' recurrent layers. A recurrent draft must see every token. And state shares
        # the pool's pages with KV, so a KV slot that the draft skipped could hold an old state's bytes, read as NaN.
        self.may_skip_decodes = not target.state_caches
        self._decode_batch = decode_batch
        tokens, requests, device = plan.max_step_tokens, plan.limits.max_requests, plan.limits.device
        size = target.hidden_size
        self._aux_hidden = torch.zeros((tokens, len(draft.aux_layers) * size), dtype=plan.dtype, device=device)
        for index, layer in enumerate(draft.aux_layers):
            target.aux_hidden_states.setdefault(layer, []).append(self._aux_hidden.narrow(1, index * size, size))
        self._extend_hidden = self._aux_hidden.new_zeros((tokens, draft.hidden_size))  # The draft's, by step token.
        self._last_hidden = self._aux_hidden.new_zeros((requests, draft.hidden_size))  # What gave the last draft.
        self._last_drafts = torch.zeros((requests, 2), dtype=torch.int32, device=device)

    def extend(self, batch: Batch, hidden: Tensor, shifted_tokens: Tensor) -> None:
        draft, count = self._draft, len(hidden)
        hidden = draft.combine_hidden_states(self._aux_hidden[:count] if draft.aux_layers else hidden)
        self._extend_hidden[:count] = draft(replace(batch, tokens=shifted_tokens) if draft.is_head else batch, hidden)

    def draft_first(self, inputs: DraftInputs, next_tokens: Tensor) -> None:
        # The sampler files each token under its record's ROW, which here is an index into the flattened `next_tokens`.
        torch.mul(inputs.rows, next_tokens.shape[1], out=inputs.records[:, sampling.ROW])
        inputs.records[:, sampling.POSITION] = inputs.positions
        hidden = self._extend_hidden.index_select(0, inputs.hidden_indices)
        # A head ran on shifted tokens in `extend`, the newest included. A standalone model has yet to run that one.
        if not self._draft.is_head:
            hidden = self._forward(inputs, inputs.tokens.clone(), hidden)
        self._sample(inputs, hidden, next_tokens)

    def draft_next(self, inputs: DraftInputs, next_tokens: Tensor) -> None:
        requests = len(inputs.rows)
        hidden = self._forward(inputs, self._last_drafts[:requests, 0].clone(), self._last_hidden[:requests])
        self._sample(inputs, hidden, next_tokens)

    def _forward(self, inputs: DraftInputs, tokens: Tensor, hidden: Tensor) -> Tensor:
        """A head runs each token at the position before its own."""
        rows, positions = inputs.with_kv(inputs.records[:, sampling.POSITION] - int(self._draft.is_head))
        return self._draft(self._decode_batch(tokens, rows, positions), hidden)

    def _sample(self, inputs: DraftInputs, hidden: Tensor, next_tokens: Tensor) -> None:
        self._last_hidden[: len(hidden)] = hidden
        # ROW and POSITION both advance on the device, so one graph serves every depth.
        inputs.records[:, : sampling.SETTINGS].add_(1)
        sampling.sample(self._last_drafts, next_tokens.view(-1), self._draft.compute_logits(hidden), inputs.records)
