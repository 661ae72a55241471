"""Runs steps on the device, without waiting for it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from aserve.attention.base import AttentionLayer, Batch
from aserve.engine.distributed.agreement import Exchange, alone
from aserve.engine.graphs import CudaGraphs, decode_sizes, measure_graphs, prefill_sizes
from aserve.engine.image_buffers import ImageBuffers
from aserve.engine.in_flight import HostBuffers, InFlightStep
from aserve.engine.input_buffers import InputBuffers, PaddedShape, upload
from aserve.engine.kv_pool import allocate_pool, distinct_caches
from aserve.engine.logprobs import SLICE_ROWS, PendingLogprobs, wants_top_logprobs
from aserve.engine.lora import LoRASlots
from aserve.engine.penalties import PenaltyTables
from aserve.engine.plan import Plan
from aserve.engine.rank_controls import RankControls
from aserve.kernels.penalties import apply_penalties, record_tokens
from aserve.kernels.sampling import ROW, sample
from aserve.messages import Control, LogprobParams
from aserve.models.decoder import Decoder
from aserve.models.vision.tower import VisionTower
from aserve.scheduling.step import MAX_CHUNKS, PromptLogprobs, RowInit, Step

Capture = tuple[CudaGraphs, int, Callable[[], None]]
"""Where a graph belongs, its size, and the work to record."""

_LARGEST_DISTINCT_STEP = 4096  # Longer steps take the same kernels.


class ModelRunner:
    """A step is a forward pass into `_hidden`, then `lm_head` and the sampler on some of its rows.

    Each half is a CUDA graph where one fits. They are separate so that a long prompt pays `lm_head` for one row only.
    """

    def __init__(
        self, plan: Plan, model: Decoder, exchange: Exchange = alone, tower: VisionTower | None = None
    ) -> None:
        self._plan = plan
        self._model = model
        self._compiled: Callable[[Batch], Tensor] | None = None
        self._device = device = plan.limits.device
        group_of = {
            cache: place.group
            for cache, place in zip(distinct_caches(model.attention_layers), plan.kv_layout.places, strict=True)
        }
        kinds = dict.fromkeys((layer.spec, group_of[layer.cache]) for layer in model.attention_layers)
        self._backends = {(spec, group): plan.attention[spec].create(spec, plan.limits, group) for spec, group in kinds}
        self._inputs = InputBuffers(plan)
        self._images = ImageBuffers(plan, tower, model.hidden_size) if tower else None
        self._host_buffers = itertools.cycle(
            [HostBuffers(device, self._inputs.size, plan.max_samples) for _ in range(2)]
        )
        self._hidden = torch.zeros((plan.max_step_tokens, model.hidden_size), dtype=plan.dtype, device=device)
        self._state_lengths: Tensor | None = None  # For `Batch`, with drafts.
        self._decode_graphs, self._prefill_graphs = CudaGraphs(), CudaGraphs()
        self._captured_batches: dict[PaddedShape, Batch] = {}
        self._lora = None
        if plan.lora:
            token_slots = self._hidden.new_empty(plan.max_step_tokens, dtype=torch.int32)
            self._lora = LoRASlots(plan.lora, model.weights, plan.dtype, token_slots, plan.limits.max_requests + 1)
        self._controls = RankControls(plan, model, tower, self._lora, exchange)
        self._allocate_sampler()

    def _allocate_sampler(self) -> None:
        plan, device = self._plan, self._device
        self._results = torch.zeros((plan.max_samples, 2), dtype=torch.int32, device=device)
        self._penalties = PenaltyTables(plan.limits.max_requests + 1, self._model.lm_head.vocab_size, device)
        self._sample_graphs = {False: CudaGraphs(), True: CudaGraphs()}  # By whether any request has penalties.
        self._row_inits: dict[int, RowInit] = {}
        self._deferring_rows: set[int] = set()  # Their requests have a grammar, or want top logprobs.

    def allocate_cache(self, pages: int) -> None:
        plan = self._plan
        allocate_pool(
            plan.kv_layout,
            self._model.attention_layers,
            self._inputs.page_tables,
            pages,
            plan.limits.page_size,
            self._model.state_caches,
        )

    def launch(self, step: Step) -> InFlightStep:
        """If the result has `logits`, mask them once the step before is committed, and call `sample_deferred`."""
        self._init_rows(step)
        defers = not self._deferring_rows.isdisjoint(step.rows)
        num_samples = sum(step.sample_counts)
        penalized = self._is_penalized(step)
        sample_graph = self._sample_graphs[penalized].fit(num_samples) if num_samples and not defers else None
        in_flight = self._launch_forward(step, sample_graph or num_samples)
        for wanted in step.prompt_logprobs:
            self._start_prompt_logprobs(in_flight, wanted)
        if defers and num_samples:
            in_flight.logits = self._compute_logits(num_samples)
            return in_flight
        if sample_graph:
            self._sample_graphs[penalized].replay(sample_graph)
        elif num_samples:
            self._logits_and_sample(num_samples, penalized)
        self._finish_step(in_flight)
        return in_flight

    def sample_deferred(self, in_flight: InFlightStep) -> None:
        logits, in_flight.logits = in_flight.logits, None
        assert logits is not None
        self._sample(logits, self._is_penalized(in_flight.step))
        self._start_top_logprobs(in_flight, logits)
        self._finish_step(in_flight)

    def run_control(self, control: Control) -> str | None:
        """This rank's part, with no step in flight. Returns why nothing was changed, or None."""
        return self._controls.run(control.op, self)

    def request_kernels(self) -> None:
        """Under `compile_only`, goes through enough sizes of step to ask for nearly all of serving's kernels."""
        plan = self._plan
        for size in _powers_of_two(plan.max_samples):
            self._forward(self._dummy_batch(shape := PaddedShape(size, size, 0, True)), shape)
            self._logits_and_sample(size, penalized=True)
        self._request_prefill_kernels()

    def _request_prefill_kernels(self) -> None:
        plan = self._plan
        for size in _powers_of_two(min(plan.prefill_budget, _LARGEST_DISTINCT_STEP)):
            shape = self._prefill_shape(max(size, 16))
            if shape.tokens <= plan.max_step_tokens:
                self._forward(self._dummy_batch(shape), shape)
        self._captured_batches.clear()

    def dummy_run(self, decode_tokens: int, prompt_tokens: int, top_logprobs: bool = False) -> None:
        """Runs a step on the scratch page, to compile its kernels and to claim the memory that it needs."""
        in_flight = self.launch(self._dummy_step(decode_tokens, prompt_tokens, top_logprobs))
        if in_flight.logits is not None:
            self.sample_deferred(in_flight)
        in_flight.host.wait()

    def profile_graph_memory(self) -> int:
        """The bytes that `capture_graphs` will take, which grow with the widest step and the number of kernels."""
        for work, _ in self._largest_graphs():
            work()
        return measure_graphs(self._largest_graphs())

    def _largest_graphs(self) -> Iterator[tuple[Callable[[], None], int]]:
        """The work of the largest graph of each kind, and the number of such graphs."""
        if size := self._plan.prefill_graph_size:
            shape = self._prefill_shape(size)
            yield partial(self._forward, self._dummy_batch(shape), shape), len(prefill_sizes(size))
        if size := self._plan.decode_graph_size:
            shape, num_sizes = PaddedShape(size, size, 0, True), len(decode_sizes(size))
            yield partial(self._forward, self._dummy_batch(shape), shape), num_sizes
            yield partial(self._logits_and_sample, size, penalized=True), num_sizes * len(self._sample_graphs)
        self._captured_batches.clear()

    def dummy_run_logprobs(self) -> None:
        """Prompt logprobs run `lm_head` on slices, whose sizes may be those of no batch."""
        for size in decode_sizes(SLICE_ROWS):
            self._model.compute_logits(self._hidden[:size])

    def compile_layers(self, check_cancelled: Callable[[], None]) -> None:
        """After the last `allocate_cache`, and before `capture_graphs`."""
        if self._plan.compile_size:
            from aserve.engine.compile import CompiledDecoder  # Importing the compiler takes seconds.

            batch = self._inputs.batch(self._dummy_step(1, 0), PaddedShape(1, 1, 0, False))
            if self._images:
                self._images.attach(batch)
            self._compiled = CompiledDecoder(
                self._model, replace(batch, state_lengths=self._state_lengths), check_cancelled
            )

    def capture_graphs(self, check_cancelled: Callable[[], None]) -> None:
        if self._plan.decode_graph_size or self._plan.prefill_graph_size:
            pool = torch.cuda.graph_pool_handle()
            for graphs, size, work in self._captures():
                check_cancelled()
                graphs.capture(size, work, pool)

    def drop_graphs(self) -> None:
        for graphs in self._all_graphs():
            graphs.clear()

    def _all_graphs(self) -> list[CudaGraphs]:
        return [self._decode_graphs, self._prefill_graphs, *self._sample_graphs.values()]

    def _captures(self) -> Iterator[Capture]:
        """Largest first, so that smaller graphs reuse its memory."""
        yield from self._prefill_captures()
        for size in reversed(decode_sizes(self._plan.decode_graph_size)):
            shape = PaddedShape(size, size, 0, True)
            yield self._decode_graphs, size, partial(self._forward, self._dummy_batch(shape), shape)
            for penalized, graphs in self._sample_graphs.items():
                yield graphs, size, partial(self._logits_and_sample, size, penalized)

    def _prefill_captures(self) -> Iterator[Capture]:
        for size in reversed(prefill_sizes(self._plan.prefill_graph_size)):
            shape = self._prefill_shape(size)
            yield self._prefill_graphs, size, partial(self._forward, self._dummy_batch(shape), shape)

    def _launch_forward(self, step: Step, padded_samples: int) -> InFlightStep:
        shape, graphs = self._padded_shape(step)
        host = next(self._host_buffers)
        host.mark_start()
        if self._images:
            self._images.send(step)
        self._inputs.send(step, shape, padded_samples, host.inputs)
        batch = self._prepare_batch(step, shape)
        if shape.captured:
            graphs.replay(shape.tokens)
        else:
            if self._needs_only_sampled_tokens(step):
                batch.logits_indices, _ = self._inputs.samples(padded_samples)
            self._forward(batch, shape)
        return InFlightStep(step, host, batch)

    def _needs_only_sampled_tokens(self, step: Step) -> bool:
        """Whether the last layer's MLP may skip the prompt tokens that give no logits."""
        plan = self._plan
        is_dummy = not step.rows[0]  # It measures the peak memory, so it runs in full.
        reads_hidden_states = step.prompt_logprobs or plan.speculation or plan.pooling
        # LoRA's kernels look up each token's adapter by its place in the whole step.
        return step.num_chunks > 0 and not (is_dummy or reads_hidden_states or plan.lora)

    def _is_penalized(self, step: Step) -> bool:
        return not self._penalties.rows.isdisjoint(step.rows)

    def _init_rows(self, step: Step) -> None:
        self._penalties.admit(step.admitted)
        if self._lora:
            self._lora.admit(step.admitted)
        for init in step.admitted:
            self._row_inits[init.row] = init
            if init.has_grammar or wants_top_logprobs(init.logprob_params):
                self._deferring_rows.add(init.row)
            else:
                self._deferring_rows.discard(init.row)

    def _padded_shape(self, step: Step) -> tuple[PaddedShape, CudaGraphs]:
        tokens, chunks = step.num_tokens, step.num_chunks
        graphs = self._prefill_graphs if chunks else self._decode_graphs
        size = graphs.fit(tokens)
        if size is None:
            return PaddedShape(tokens, sum(step.counts[: step.num_decodes]), chunks, False), graphs
        return self._prefill_shape(size) if chunks else PaddedShape(size, size, 0, True), graphs

    def _prefill_shape(self, size: int) -> PaddedShape:
        return PaddedShape(size, min(size, self._plan.max_samples), min(size, MAX_CHUNKS), True)

    def _prepare_batch(self, step: Step, shape: PaddedShape) -> Batch:
        batch = self._captured_batches.get(shape)
        if batch is None:
            batch = self._inputs.batch(step, shape)
            if self._images:
                self._images.attach(batch)
        if shape.captured:
            self._captured_batches[shape] = batch
            batch.layout = self._inputs.layout(step)
        for backend in self._backends.values():
            backend.build_metadata(batch)
        return batch

    def _forward(self, batch: Batch, shape: PaddedShape) -> None:
        self._inputs.begin(batch, shape)
        if self._lora:
            self._lora.begin(batch.rows)
        compiled = None if shape.max_chunks or shape.tokens > self._plan.compile_size else self._compiled
        self._hidden[: shape.tokens].copy_((compiled or self._model)(self._bind_attention(batch)))

    def _bind_attention(self, batch: Batch) -> Batch:
        bound = {kind: backend.bind(batch) for kind, backend in self._backends.items()}

        def attend(layer: AttentionLayer, queries: Tensor) -> Tensor:
            return bound[layer.spec, layer.cache.group](queries, layer.cache.storage, layer.sinks)

        return replace(batch, attend=attend, memo={}, state_lengths=self._state_lengths)

    def _compute_logits(self, num_samples: int) -> Tensor:
        indices, _ = self._inputs.samples(num_samples)
        return self._model.compute_logits(self._hidden.index_select(0, indices))

    def _logits_and_sample(self, num_samples: int, penalized: bool) -> None:
        self._sample(self._compute_logits(num_samples), penalized)

    def _sample(self, logits: Tensor, penalized: bool) -> None:
        _, records = self._inputs.samples(len(logits))
        if penalized:
            apply_penalties(logits, self._penalties.state, records, self._inputs.tokens)
        sample(self._results, self._inputs.last_tokens, logits, records)
        tp_group = self._plan.tp_group
        if tp_group.communicator:  # Only rank 0 applies grammars, so its tokens count.
            tp_group.communicator.broadcast(results := self._results[: len(logits)])
            if tp_group.rank:
                self._inputs.last_tokens[records[:, ROW]] = results[:, 0]
        if penalized:
            record_tokens(self._penalties.state, self._results, records, self._inputs.tokens)

    def _start_top_logprobs(self, in_flight: InFlightStep, logits: Tensor) -> None:
        step = in_flight.step
        inits = [
            self._row_inits[row]
            for row, count in zip(step.rows, step.sample_counts, strict=False)
            for _ in range(count)
        ]
        wanted = [index for index, init in enumerate(inits) if wants_top_logprobs(init.logprob_params)]
        for first in range(0, len(wanted), SLICE_ROWS):
            indices = wanted[first : first + SLICE_ROWS]
            rows = upload(indices, torch.int64, self._device)
            temperatures = upload([[inits[index].temperature or 1.0] for index in indices], logits.dtype, self._device)
            params = [inits[index].logprob_params or LogprobParams() for index in indices]
            pending = PendingLogprobs(logits[rows].div_(temperatures), self._results[rows, 0], params)
            in_flight.top_logprobs.append((indices, pending))

    def _start_prompt_logprobs(self, in_flight: InFlightStep, wanted: PromptLogprobs) -> None:
        params = self._row_inits[in_flight.step.rows[wanted.entry]].logprob_params or LogprobParams()
        hidden = self._hidden[wanted.offset : wanted.offset + len(wanted.targets)]
        targets = upload(wanted.targets, torch.int64, self._device)
        for rows, tokens in zip(hidden.split(SLICE_ROWS), targets.split(SLICE_ROWS), strict=True):
            pending = PendingLogprobs(self._model.compute_logits(rows), tokens, [params] * len(tokens))
            in_flight.prompt_logprobs.append((wanted.entry, pending))

    def _finish_step(self, in_flight: InFlightStep) -> None:
        in_flight.host.results.copy_(self._results, non_blocking=True)
        in_flight.host.mark_end()

    def _dummy_batch(self, shape: PaddedShape) -> Batch:
        """Puts inputs of this shape on the device, for a capture."""
        step = self._dummy_step(0, min(shape.tokens, 16)) if shape.max_chunks else self._dummy_step(shape.tokens, 0)
        torch.cuda.current_stream().synchronize()  # Before the host buffers are written again.
        self._inputs.send(step, shape, sum(step.sample_counts), next(self._host_buffers).inputs)
        return self._prepare_batch(step, shape)

    def _dummy_step(self, decode_tokens: int, prompt_tokens: int, top_logprobs: bool = False) -> Step:
        """All its entries have row 0. Decode tokens beyond the most requests stand for drafts."""
        limits, speculation = self._plan.limits, self._plan.speculation
        decodes = [1] * min(decode_tokens, limits.max_requests)
        if decodes:
            decodes[-1] += decode_tokens - len(decodes)
        whole, rest = divmod(prompt_tokens, limits.context_length)
        chunks = ([limits.context_length] * whole + [rest] * bool(rest))[:MAX_CHUNKS]
        entries, num_sampled = len(decodes) + len(chunks), max(len(decodes), 1)
        return Step(
            rows=[0] * entries,
            starts=[0] * entries,
            counts=decodes + chunks,
            num_decodes=len(decodes),
            num_sampled=num_sampled,
            prompt_tokens=bytearray(4 * sum(chunks)),
            next_prompt_tokens=[0] * (entries - num_sampled),
            admitted=[RowInit(row=0, max_length=1, logprob_params=LogprobParams(top=1) if top_logprobs else None)],
            num_drafts=speculation.steps if speculation and num_sampled <= speculation.max_requests else 0,
        )


def _powers_of_two(largest: int) -> list[int]:
    return [1 << power for power in range(largest.bit_length())]
