"""A runner whose steps verify drafts and end by making the next ones. Accepted lengths stay on the device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from aserve.attention.base import Batch, Layout
from aserve.engine.distributed.agreement import Exchange, alone
from aserve.engine.graphs import CudaGraphs, decode_sizes
from aserve.engine.in_flight import InFlightStep
from aserve.engine.input_buffers import PaddedShape, logits_indices, upload
from aserve.engine.plan import Plan
from aserve.engine.runner import Capture, ModelRunner
from aserve.engine.speculation.drafters import Drafter, DraftInputs, ModelDrafter, NgramDrafter
from aserve.kernels import sampling, verify
from aserve.kernels.launch import cdiv
from aserve.models.decoder import Decoder
from aserve.models.drafts.base import DraftModel
from aserve.models.vision.tower import VisionTower
from aserve.scheduling.step import MAX_CHUNKS, Step


class SpeculativeModelRunner(ModelRunner):
    """After the target has sampled, a step accepts drafts, extends the drafter by its own tokens, and drafts again."""

    def __init__(
        self,
        plan: Plan,
        model: Decoder,
        draft: DraftModel | None,
        exchange: Exchange = alone,
        tower: VisionTower | None = None,
    ) -> None:
        super().__init__(plan, model, exchange, tower)
        assert plan.speculation is not None
        self._speculation = plan.speculation
        limits, integers = plan.limits, self._results.new_zeros
        self._drafter: Drafter = NgramDrafter(self._inputs.page_tables[0], limits.page_size)
        if draft is not None:
            self._drafter = ModelDrafter(plan, model, draft, self._decode_batch)

        # By row: the newest token with the drafts after it, and that token's position.
        self._next_tokens = integers((limits.max_requests + 1, plan.speculation.steps + 1))
        self._next_positions = integers(limits.max_requests + 1)
        # By token of the step: its position, and the token after it.
        self._positions, self._shifted_tokens = integers(plan.max_step_tokens), integers(plan.max_step_tokens)
        if model.state_caches:  # By row and by token: the positions that the stored recurrent state covers.
            self._state_lengths_by_row = integers(limits.max_requests + 1)
            self._state_lengths = integers(plan.max_step_tokens)
        # By sample: its sampling record.
        self._records = integers((plan.max_samples, sampling.RECORD))
        # By sampled request: what `verify.accept` reads, and what it leaves for the drafter.
        self._requests = integers((limits.max_requests, verify.REQUEST))
        self._last_accepted = integers((limits.max_requests, 3))
        self._draft_records = integers((limits.max_requests, sampling.RECORD))
        self._no_common_prefixes = integers((3, cdiv(limits.max_requests, 4) * 4))
        self._accept_graphs = CudaGraphs()
        self._first_draft_graphs, self._next_draft_graphs = CudaGraphs(), CudaGraphs()
        self._extend_graphs = {False: CudaGraphs(), True: CudaGraphs()}  # By whether the step has chunks.

    def allocate_cache(self, pages: int) -> None:
        super().allocate_cache(pages)
        self._drafter.allocate(pages)

    def _all_graphs(self) -> list[CudaGraphs]:
        drafting = [self._accept_graphs, self._first_draft_graphs, self._next_draft_graphs]
        return [*super()._all_graphs(), *drafting, *self._extend_graphs.values()]

    def _captures(self) -> Iterator[Capture]:
        yield from super()._captures()
        for shape, batch in self._captured_batches.items():
            self._dummy_batch(shape)
            yield self._extend_graphs[bool(shape.max_chunks)], shape.tokens, partial(self._extend_drafter, batch)
        most = min(self._plan.decode_graph_size, self._plan.limits.max_requests)
        for size in reversed(decode_sizes(most)):
            yield self._accept_graphs, size, partial(self._accept, size)
        for size in reversed(decode_sizes(min(most, self._speculation.max_requests))):
            yield self._first_draft_graphs, size, partial(self._draft_first, size)
            if self._drafter.is_autoregressive and self._speculation.steps > 1:
                self._draft_first(size)  # Rewinds the records, so that the next draft has a column to go to.
                yield self._next_draft_graphs, size, partial(self._draft_next, size)

    def _forward(self, batch: Batch, shape: PaddedShape) -> None:
        verify.place_drafts(batch.tokens, batch.positions, batch.rows, self._next_tokens, self._next_positions)
        self._positions[: shape.tokens] = batch.positions
        if self._state_lengths is not None:
            torch.index_select(self._state_lengths_by_row, 0, batch.rows, out=self._state_lengths[: shape.tokens])
        super()._forward(batch, shape)

    def _sample(self, logits: Tensor, penalized: bool) -> None:
        """A position seeds the sampler's noise, and only the device knows it."""
        indices, records = self._inputs.samples(len(logits))
        torch.add(self._positions[indices], 1, out=records[:, sampling.POSITION])
        self._records[: len(logits)] = records
        super()._sample(logits, penalized)

    def _finish_step(self, in_flight: InFlightStep) -> None:
        step, batch = in_flight.step, in_flight.batch
        assert batch
        requests, drafter = step.num_sampled, self._drafter
        self._send_shifted_prompts(step)
        if requests:
            self._send_requests(step)
            self._accept_graphs.run(requests, self._accept)
        # A draft model skips decodes that are too many to draft for. It never skips prompts, whose pages others reuse.
        if batch.max_chunks or requests <= self._speculation.max_requests or not drafter.may_skip_decodes:
            if batch.captured:
                self._extend_graphs[bool(batch.max_chunks)].replay(len(batch.tokens))
            else:
                self._extend_drafter(batch)
        if requests and step.num_drafts:
            self._first_draft_graphs.run(requests, self._draft_first)
            for _ in range(step.num_drafts - 1 if drafter.is_autoregressive else 0):
                self._next_draft_graphs.run(requests, self._draft_next)
        in_flight.next_tokens = self._next_tokens.to("cpu", non_blocking=True, copy=True)
        super()._finish_step(in_flight)

    def _send_requests(self, step: Step) -> None:
        indices, counts = logits_indices(step), step.sample_counts
        table = np.zeros((self._accept_graphs.fit(len(counts)) or len(counts), verify.REQUEST), np.int32)
        table[: len(counts)] = [
            (row, first, count, indices[first], self._kv_end(row))
            for row, first, count in zip(step.rows, accumulate(counts, initial=0), counts, strict=False)
        ]
        self._requests[: len(table)] = upload(table, torch.int32, self._device)

    def _kv_end(self, row: int) -> int:
        """The end of the last page that the row's request will ever have."""
        page_size = self._plan.limits.page_size
        return cdiv(self._row_inits[row].max_length - 1, page_size) * page_size

    def _send_shifted_prompts(self, step: Step) -> None:
        """For each prompt token, the next. Where a prompt ends, `verify.accept` puts the sampled token."""
        if step.num_chunks:
            shifted = np.roll(np.frombuffer(step.prompt_tokens, np.int32), -1)
            chunk_ends = np.cumsum(step.counts[step.num_decodes :])
            shifted[chunk_ends[step.num_sampled - step.num_decodes :] - 1] = step.next_prompt_tokens
            end = step.num_tokens
            self._shifted_tokens[end - len(shifted) : end] = upload(shifted, torch.int32, self._device)

    def _accept(self, size: int) -> None:
        out = verify.Accepted(
            self._next_tokens, self._next_positions, self._shifted_tokens, self._last_accepted, self._draft_records
        )
        verify.accept(self._requests[:size], verify.Sampled(self._results, self._records, self._positions), out)
        if self._state_lengths is not None:  # A state now covers a whole chunk, or a decode's first token.
            rows, _, _, first_tokens, _ = self._requests[:size].unbind(1)
            self._state_lengths_by_row[rows] = self._positions[first_tokens] + 1

    def _extend_drafter(self, batch: Batch) -> None:
        tokens = len(batch.tokens)
        if batch.images or batch.rope_offsets is not None:  # A draft takes an image's tokens for text.
            batch = replace(batch, images=None, rope_offsets=None)
        self._drafter.extend(self._bind_attention(batch), self._hidden[:tokens], self._shifted_tokens[:tokens])

    def _draft_first(self, size: int) -> None:
        self._drafter.draft_first(self._draft_inputs(size), self._next_tokens)

    def _draft_next(self, size: int) -> None:
        self._drafter.draft_next(self._draft_inputs(size), self._next_tokens)

    def _draft_inputs(self, size: int) -> DraftInputs:
        rows, *_, kv_ends = self._requests[:size].unbind(1)
        tokens, positions, hidden_indices = self._last_accepted[:size].unbind(1)
        return DraftInputs(rows, tokens, positions, hidden_indices, kv_ends, self._draft_records[:size])

    def _decode_batch(self, tokens: Tensor, rows: Tensor, positions: Tensor) -> Batch:
        """For one pass of a draft model, whose rows and positions only the device knows."""
        size = len(rows)
        batch = Batch(
            tokens=tokens,
            positions=positions,
            rows=rows,
            page_tables=self._inputs.page_tables,
            chunk_bounds=rows.new_full((MAX_CHUNKS + 1,), size),
            common_prefixes=self._no_common_prefixes,
            max_decodes=size,
            max_chunks=0,
            captured=True,
            layout=Layout(size, [0] * size, [0] * size, [1] * size, self._inputs.host_page_tables),
        )
        lengths = None if self._state_lengths is None else self._state_lengths_by_row[rows]
        return replace(self._bind_attention(batch), state_lengths=lengths, commits_state=False)
