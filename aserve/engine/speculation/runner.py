"""A runner whose steps verify drafts and end by making the next ones. Accepted lengths stay on the device."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aserve.attention.base import Batch, PlainLayout
from aserve.engine.graphs import Graphs, decode_sizes
from aserve.engine.in_flight import InFlightStep
from aserve.engine.input_buffers import PaddedShape, upload
from aserve.engine.plan import Plan
from aserve.engine.runner import ModelRunner
from aserve.engine.speculation.drafters import Drafter, ModelDrafter, NgramDrafter, Tips
from aserve.kernels import sampling, verify
from aserve.models.decoder import Decoder
from aserve.models.drafts.models import DraftModel
from aserve.scheduling.step import MAX_CHUNKS, Step


class SpeculativeModelRunner(ModelRunner):
    """After the target's forward pass and sampling come: accept, the drafter's catching up, and drafting."""

    def __init__(self, plan: Plan, model: Decoder, draft: DraftModel | None) -> None:
        super().__init__(plan, model)
        assert plan.speculation is not None
        self._speculation = plan.speculation
        limits, integers = plan.limits, self._results.new_zeros
        self._drafter: Drafter = NgramDrafter(self._inputs.page_table, limits.page_size)
        if draft is not None:
            self._drafter = ModelDrafter(plan, model, draft, self._decode_batch)

        # By row: the newest token with the drafts after it, and its position.
        self._upcoming = integers((limits.max_requests + 1, plan.speculation.steps + 1))
        self._next_positions = integers(limits.max_requests + 1)
        # By token of the step: its position, and the token after it.
        self._positions, self._following = integers(plan.max_step_tokens), integers(plan.max_step_tokens)
        self._records = integers((plan.max_samples, sampling.RECORD))
        # By request that samples.
        self._requests = integers((limits.max_requests, verify.REQUEST))
        self._tip_table = integers((limits.max_requests, 3))
        self._tip_records = integers((limits.max_requests, sampling.RECORD))
        self._no_common_prefixes = integers((3, -(-limits.max_requests // 4) * 4))
        self._accept_graphs, self._begin_graphs, self._extend_graphs = Graphs(), Graphs(), Graphs()
        self._observe_graphs = {False: Graphs(), True: Graphs()}  # By whether the step has chunks.

    def allocate_cache(self, pages: int) -> None:
        super().allocate_cache(pages)
        self._drafter.allocate(pages)

    def _captures(self) -> Iterator[tuple[Graphs, int, Callable[[], None]]]:
        yield from super()._captures()
        for shape, batch in self._captured_batches.items():
            self._stage_scratch(shape)
            yield self._observe_graphs[bool(shape.max_chunks)], shape.tokens, partial(self._observe, batch)
        most = min(self._plan.decode_graph_size, self._plan.limits.max_requests)
        for size in reversed(decode_sizes(most)):
            yield self._accept_graphs, size, partial(self._accept, size)
        for size in reversed(decode_sizes(min(most, self._speculation.max_requests))):
            yield self._begin_graphs, size, partial(self._begin, size)
            if self._drafter.stepwise and self._speculation.steps > 1:
                self._drafter.begin(self._tips(size), self._upcoming)  # So that `extend` has room for a draft.
                yield self._extend_graphs, size, partial(self._extend, size)

    def _forward(self, batch: Batch, shape: PaddedShape) -> None:
        verify.place_drafts(batch.tokens, batch.positions, batch.rows, self._upcoming, self._next_positions)
        self._positions[: shape.tokens] = batch.positions
        super()._forward(batch, shape)

    def _draw(self, logits: Tensor) -> None:
        offsets, records = self._inputs.samples(len(logits))
        torch.add(self._positions[offsets], 1, out=records[:, sampling.POSITION])
        self._records[: len(logits)] = records
        super()._draw(logits)

    def _send_results(self, flight: InFlightStep) -> None:
        step, batch = flight.plan, flight.batch
        requests = len(step.sampled)
        self._send_requests(step)
        if requests:
            self._accept_graphs.run(requests, self._accept)
        # A large batch of decodes would pay for nothing. Prompts always count: others may reuse their pages.
        if batch.max_chunks or requests <= self._speculation.max_requests or not self._drafter.stepwise:
            if batch.captured:
                self._observe_graphs[bool(batch.max_chunks)].replay(len(batch.tokens))
            else:
                self._observe(batch)
        if requests and step.drafts:
            self._begin_graphs.run(requests, self._begin)
            for _ in range(step.drafts - 1 if self._drafter.stepwise else 0):
                self._extend_graphs.run(requests, self._extend)
        flight.upcoming = self._upcoming.to("cpu", non_blocking=True, copy=True)
        super()._send_results(flight)

    def _send_requests(self, step: Step) -> None:
        """A request that has ended since the launch has row 0 by now, and so counts as padding."""
        limits, table, first = self._plan.limits, [], 0
        for sequence, count in zip(step.sampled, step.sample_counts, strict=True):
            reach = min(len(sequence.pages) * limits.page_size, limits.context_length)
            table.append([sequence.row, first, count, step.sample_offsets[first], reach])
            first += count
        padded = np.zeros((self._accept_graphs.fit(len(table)) or len(table), verify.REQUEST), np.int32)
        if table:
            padded[: len(table)] = table
            self._requests[: len(padded)] = upload(padded, torch.int32, self._device)
        if len(step.rows) > step.decodes:
            following = np.append(step.tokens[step.decodes + 1 :], step.token_after)
            self._following[step.decodes : len(step.tokens)] = upload(following, torch.int32, self._device)

    def _accept(self, size: int) -> None:
        kept = (self._upcoming, self._next_positions, self._following, self._tip_table, self._tip_records)
        verify.accept(self._requests[:size], (self._results, self._records, self._positions), kept)

    def _observe(self, batch: Batch) -> None:
        tokens = len(batch.tokens)
        self._drafter.observe(self._bound(batch), self._hidden[:tokens], self._following[:tokens])

    def _begin(self, size: int) -> None:
        self._drafter.begin(self._tips(size), self._upcoming)

    def _extend(self, size: int) -> None:
        self._drafter.extend(self._tips(size), self._upcoming)

    def _tips(self, size: int) -> Tips:
        rows, *_, reaches = self._requests[:size].unbind(1)
        tokens, positions, offsets = self._tip_table[:size].unbind(1)
        return Tips(rows, tokens, positions, offsets, reaches, self._tip_records[:size])

    def _decode_batch(self, tokens: Tensor, rows: Tensor, positions: Tensor) -> Batch:
        size = len(rows)
        layout = PlainLayout(size, [0] * size, [0] * size, [1] * size, [[0]] * size)
        bounds = rows.new_full((MAX_CHUNKS + 1,), size)
        batch = Batch(
            tokens, positions, rows, self._inputs.page_table, bounds, self._no_common_prefixes, size, 0, True, layout
        )
        return self._bound(batch)
