"""Executes step plans on the device, without waiting for it."""

import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.engine.graphs import Graphs, decode_sizes, prefill_sizes
from aserve.engine.in_flight import HostBuffers, InFlightStep
from aserve.engine.input_buffers import InputBuffers, PaddedShape, upload
from aserve.engine.logits_processors import adjust_logits, samples_late
from aserve.engine.logprobs import SLICE_ROWS, PendingLogprobs, wants_alternatives
from aserve.engine.plan import Plan
from aserve.kernels.sampling import ROW, sample
from aserve.messages import LogprobParams, Request, SamplingParams
from aserve.models.decoder import Decoder
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step import MAX_CHUNKS, PromptSlice, Step


class ModelRunner:
    """A step is a forward pass into `_hidden`, then the head and the sampler on some of its rows.

    Each half is a graph where one fits. They are separate so that a long prompt pays the head for one row only.
    """

    def __init__(self, plan: Plan, model: Decoder) -> None:
        self._plan = plan
        self._model = model
        self._compiled: Callable[[Batch], Tensor] | None = None
        limits = plan.limits
        self._device = limits.device
        self._backends = [choice.create(spec, limits) for spec, choice in plan.attention.items()]
        self._inputs = InputBuffers(plan)
        self._lanes = itertools.cycle(
            [HostBuffers(self._device, self._inputs.size, plan.max_samples) for _ in range(2)]
        )
        self._hidden = torch.zeros((plan.max_step_tokens, model.width), dtype=plan.dtype, device=self._device)
        self._results = torch.zeros((plan.max_samples, 2), dtype=torch.int32, device=self._device)
        self._decode_graphs, self._prefill_graphs, self._sample_graphs = Graphs(), Graphs(), Graphs()
        self._captured_batches: dict[PaddedShape, Batch] = {}
        self._particular_rows: set[int] = set()  # Their requests need more than the captured sampler does.

    def allocate_cache(self, pages: int) -> None:
        """Page 0 comes on top: padding writes there."""
        # Untouched memory costs a CPU nothing. Kernels of other libraries may read past a request's last token.
        allocate = torch.zeros if self._device.type == "cuda" else torch.empty
        for cache in self._model.caches:
            spec = self._backends[cache.group].spec
            shape = spec.cache_shape(pages + 1, self._plan.limits.page_size)
            cache.storage = allocate(shape, dtype=spec.cache_dtype, device=self._device)

    def launch(self, step: Step) -> InFlightStep:
        """If the flight comes back with `logits`, call `sample_late` once the step before has been committed."""
        for sequence in step.admitted:
            particular = samples_late(sequence.request)
            (self._particular_rows.add if particular else self._particular_rows.discard)(sequence.row)
        late = not self._particular_rows.isdisjoint(step.rows)
        count = len(step.sample_offsets)
        sample_graph = None if late or not count else self._sample_graphs.fit(count)
        shape, graphs = self._shape(step)

        lane = next(self._lanes)
        lane.mark_start()
        self._inputs.send(step, shape, sample_graph or count, lane.inputs)
        flight = InFlightStep(step, lane, self._plan_attention(step, shape))
        if shape.captured:
            graphs.replay(shape.tokens)
        else:
            self._forward(flight.batch, shape)
        for prompt in step.scored:
            self._score_prompt(flight, prompt)
        if late and count:
            flight.logits = self._logits(count)
            return flight
        if sample_graph:
            self._sample_graphs.replay(sample_graph)
        elif count:
            self._sample(count)
        self._send_results(flight)
        return flight

    def sample_late(self, flight: InFlightStep) -> None:
        logits, flight.logits, step = flight.logits, None, flight.plan
        assert logits is not None
        flight.errors = adjust_logits(logits, step.sampled, step.sample_counts)
        self._draw(logits)
        owners = [s.request for s, count in zip(step.sampled, step.sample_counts, strict=True) for _ in range(count)]
        wanted = [index for index, request in enumerate(owners) if wants_alternatives(request.logprob_params)]
        for first in range(0, len(wanted), SLICE_ROWS):
            indices = wanted[first : first + SLICE_ROWS]
            requests = [owners[index] for index in indices]
            rows = upload(indices, torch.int64, self._device)
            heat = upload([[request.sampling.temperature or 1.0] for request in requests], logits.dtype, self._device)
            logprob_params_by_row = [request.logprob_params or LogprobParams() for request in requests]
            flight.alternatives.append(
                (indices, PendingLogprobs(logits[rows].div_(heat), self._results[rows, 0], logprob_params_by_row))
            )
        self._send_results(flight)

    def dummy_run(self, decodes: int, prompt_tokens: int, particular: bool = False) -> None:
        """Runs a step on the scratch page, to compile its kernels and to claim the memory that it needs."""
        flight = self.launch(self._scratch_step(decodes, prompt_tokens, particular))
        if flight.logits is not None:
            self.sample_late(flight)
        flight.lane.wait()

    def dummy_run_logprobs(self) -> None:
        """Slices of a prompt may have sizes that no batch has."""
        for size in decode_sizes(SLICE_ROWS):
            self._model.logits(self._hidden[:size])

    def compile_blocks(self, check_cancelled: Callable[[], None]) -> None:
        """After the last `allocate_cache`, and before `capture_graphs`."""
        if size := self._plan.compile_size:
            from aserve.engine.compile import CompiledDecoder  # Importing the compiler takes seconds.

            batch = self._inputs.batch(self._scratch_step(1, 0), PaddedShape(1, 1, 0, False))
            self._compiled = CompiledDecoder(self._model, batch, size, check_cancelled)

    def capture_graphs(self, check_cancelled: Callable[[], None]) -> None:
        if self._plan.decode_graph_size or self._plan.prefill_graph_size:
            pool = torch.cuda.graph_pool_handle()
            for graphs, size, work in self._captures():
                check_cancelled()
                graphs.capture(size, work, pool)

    def _captures(self) -> Iterator[tuple[Graphs, int, Callable[[], None]]]:
        """Largest first, so that smaller graphs reuse its memory."""
        for size in reversed(prefill_sizes(self._plan.prefill_graph_size)):
            shape = self._prefill_shape(size)
            yield self._prefill_graphs, size, partial(self._forward, self._stage_scratch(shape), shape)
        for size in reversed(decode_sizes(self._plan.decode_graph_size)):
            shape = PaddedShape(size, size, 0, True)
            yield self._decode_graphs, size, partial(self._forward, self._stage_scratch(shape), shape)
            yield self._sample_graphs, size, partial(self._sample, size)

    def _stage_scratch(self, shape: PaddedShape) -> Batch:
        step = self._scratch_step(0, min(shape.tokens, 16)) if shape.max_chunks else self._scratch_step(shape.tokens, 0)
        torch.cuda.current_stream().synchronize()  # Before a lane is written again.
        self._inputs.send(step, shape, len(step.sample_offsets), next(self._lanes).inputs)
        return self._plan_attention(step, shape)

    def _shape(self, step: Step) -> tuple[PaddedShape, Graphs]:
        tokens, chunks = len(step.tokens), len(step.rows) - step.decodes
        graphs = self._prefill_graphs if chunks else self._decode_graphs
        size = graphs.fit(tokens)
        if size is None:
            return PaddedShape(tokens, step.decodes, chunks, False), graphs
        return self._prefill_shape(size) if chunks else PaddedShape(size, size, 0, True), graphs

    def _prefill_shape(self, size: int) -> PaddedShape:
        return PaddedShape(size, min(size, self._plan.max_samples), min(size, MAX_CHUNKS), True)

    def _plan_attention(self, step: Step, shape: PaddedShape) -> Batch:
        batch = self._captured_batches.get(shape) or self._inputs.batch(step, shape)
        if shape.captured:
            self._captured_batches[shape] = batch
        batch.layout = step
        for backend in self._backends:
            backend.plan(batch)
        return batch

    def _forward(self, batch: Batch, shape: PaddedShape) -> None:
        self._inputs.begin(batch, shape)
        compiled = None if shape.max_chunks or shape.tokens > self._plan.compile_size else self._compiled
        self._hidden[: shape.tokens].copy_((compiled or self._model)(self._bound(batch)))

    def _bound(self, batch: Batch) -> Batch:
        return replace(batch, attend=[backend.bind(batch) for backend in self._backends], memo={})

    def _logits(self, count: int) -> Tensor:
        return self._model.logits(self._hidden.index_select(0, self._inputs.samples(count)[0]))

    def _sample(self, count: int) -> None:
        self._draw(self._logits(count))

    def _draw(self, logits: Tensor) -> None:
        records = self._inputs.samples(len(logits))[1]
        sample(self._results, self._inputs.last_tokens, logits, records)
        if link := self._plan.tp_group.communicator:  # Only rank 0 knows the grammars and penalties.
            link.broadcast(results := self._results[: len(logits)])
            if self._plan.tp_group.rank:
                self._inputs.last_tokens[records[:, ROW]] = results[:, 0]

    def _score_prompt(self, flight: InFlightStep, prompt: PromptSlice) -> None:
        logprob_params = prompt.sequence.request.logprob_params or LogprobParams()
        hidden = self._hidden[prompt.offset : prompt.offset + len(prompt.targets)]
        targets = upload(prompt.targets, torch.int64, self._device)
        for rows, tokens in zip(hidden.split(SLICE_ROWS), targets.split(SLICE_ROWS), strict=True):
            scores = PendingLogprobs(self._model.logits(rows), tokens, [logprob_params] * len(tokens))
            flight.prompt_logprobs.append((prompt.sequence, scores))

    def _send_results(self, flight: InFlightStep) -> None:
        flight.lane.results.copy_(self._results, non_blocking=True)
        flight.lane.mark_end()

    def _scratch_step(self, decodes: int, prompt_tokens: int, particular: bool = False) -> Step:
        limits, speculation = self._plan.limits, self._plan.speculation
        whole, rest = divmod(prompt_tokens, limits.context_length)
        chunks = ([limits.context_length] * whole + [rest] * bool(rest))[:MAX_CHUNKS]
        counts = [1] * decodes + chunks
        sequence = Sequence(Request(0, [0], SamplingParams(1, seed=0), LogprobParams(top=1) if particular else None))
        samples = max(decodes, 1)
        requests = min(samples, limits.max_requests)  # Further samples stand for drafts.
        return Step(
            decodes=decodes,
            rows=[0] * len(counts),
            starts=[0] * len(counts),
            counts=counts,
            pages=[[0] * -(-count // limits.page_size) for count in counts],
            tokens=array("i", [0]) * sum(counts),
            admitted=[sequence],
            sampled=[sequence] * requests,
            sample_counts=[1] * (requests - 1) + [1 + samples - requests],
            sample_offsets=[0] * samples,
            drafts=speculation.steps if speculation and requests <= speculation.max_requests else 0,
        )
