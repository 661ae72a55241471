"""The runners of pooling models. They have no sampler and no decodes, and a step's vectors come back in one copy."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aserve.engine.graphs import CudaGraphs, prefill_sizes
from aserve.engine.in_flight import HostBuffers, InFlightStep
from aserve.engine.input_buffers import upload
from aserve.engine.plan import Plan
from aserve.engine.runner import Capture, ModelRunner
from aserve.kernels.launch import cdiv
from aserve.layers.encoder import PackedBatch
from aserve.layers.pooler import Chunks
from aserve.messages import Control, FlushCache
from aserve.models.decoder import Decoder
from aserve.models.pooling.encoder import Encoder
from aserve.models.pooling.loader import PoolingModel
from aserve.scheduling.step import RowInit, Step


class _StepPooler:
    """It runs eagerly on exact sizes: its few launches are made while the device is busy with the forward pass."""

    def __init__(self, plan: Plan, model: PoolingModel) -> None:
        self._pooler = model.pooler
        shape = (len(model.pooler.modes), plan.limits.max_requests + 1, model.hidden_size)
        self._partials = torch.zeros(shape, dtype=torch.float32, device=plan.limits.device)

    def finish(self, in_flight: InFlightStep, hidden: Tensor, positions: Tensor) -> InFlightStep:
        """`hidden` and `positions` are those of the step's tokens, without padding."""
        step, count = in_flight.step, len(in_flight.step.rows)
        values = [*step.rows, *step.starts, *itertools.accumulate(step.counts, initial=0)]
        rows, starts, bounds = upload(values, torch.int64, hidden.device).split([count, count, count + 1])
        vectors = self._pooler(hidden, Chunks(bounds, rows, starts, positions, step.num_sampled), self._partials)
        in_flight.pooled = vectors.to("cpu", non_blocking=True)
        in_flight.host.mark_end()
        return in_flight


def _run_control(control: Control) -> str | None:
    if isinstance(control.op, FlushCache):  # The prefix cache lives on the host.
        return None
    return "The weights of a pooling model can be neither replaced nor released."


class DecoderPoolingRunner(ModelRunner):
    """Prompts take the same paged path and the same graphs as those of a generating model."""

    def __init__(self, plan: Plan, model: PoolingModel) -> None:
        assert isinstance(model.backbone, Decoder)
        super().__init__(plan, model.backbone)
        self._pooler = _StepPooler(plan, model)

    def _allocate_sampler(self) -> None:
        pass

    def launch(self, step: Step) -> InFlightStep:
        in_flight, num_tokens = self._launch_forward(step, step.num_sampled), step.num_tokens
        assert in_flight.batch
        hidden = self._model.norm(self._hidden[:num_tokens])
        return self._pooler.finish(in_flight, hidden, in_flight.batch.positions[:num_tokens])

    def run_control(self, control: Control) -> str | None:
        return _run_control(control)

    def request_kernels(self) -> None:
        self._request_prefill_kernels()

    def dummy_run(self, decode_tokens: int, prompt_tokens: int, top_logprobs: bool = False) -> None:
        if prompt_tokens:
            super().dummy_run(0, prompt_tokens)

    def dummy_run_logprobs(self) -> None:
        pass

    def _captures(self) -> Iterator[Capture]:
        return self._prefill_captures()


class EncoderRunner:
    """Its inputs are one block of integers: the sequences' offsets, and then tokens, positions and token types."""

    def __init__(self, plan: Plan, model: PoolingModel) -> None:
        assert isinstance(model.backbone, Encoder)
        self._plan = plan
        self._encoder = model.backbone
        self._pooler = _StepPooler(plan, model)
        device, budget = plan.limits.device, plan.prefill_budget
        self._origin = cdiv(plan.max_chunks + 1, 4) * 4
        self._block = torch.zeros(self._origin + 3 * budget, dtype=torch.int32, device=device)
        self._host_buffers = itertools.cycle([HostBuffers(device, len(self._block), 0) for _ in range(2)])
        self._hidden = torch.zeros((budget, model.hidden_size), dtype=plan.dtype, device=device)
        self._graphs = CudaGraphs()

    def launch(self, step: Step) -> InFlightStep:
        num_tokens, host = step.num_tokens, next(self._host_buffers)
        graph_size = self._graphs.fit(num_tokens)
        size = graph_size or num_tokens
        host.mark_start()
        self._send(step, size, host.inputs)
        if graph_size:
            self._graphs.replay(size)
        else:
            self._forward(size)
        positions = self._batch(size).positions[:num_tokens]
        return self._pooler.finish(InFlightStep(step, host), self._hidden[:num_tokens], positions)

    def sample_deferred(self, in_flight: InFlightStep) -> None:
        raise AssertionError("An encoder's steps have no logits.")

    def run_control(self, control: Control) -> str | None:
        return _run_control(control)

    def dummy_run(self, num_tokens: int) -> None:
        """Runs a step, to compile its kernels and to claim the memory that it needs."""
        whole, rest = divmod(num_tokens, length := self._plan.limits.context_length)
        counts = ([length] * whole + [rest] * bool(rest))[: self._plan.max_chunks]
        step = Step(
            rows=[0] * len(counts),
            starts=[0] * len(counts),
            counts=counts,
            num_sampled=len(counts),
            prompt_tokens=bytearray(4 * sum(counts)),
            admitted=[RowInit(row=0, max_length=1)] * len(counts),
        )
        self.launch(step).host.wait()

    def capture_graphs(self, check_cancelled: Callable[[], None]) -> None:
        if self._plan.prefill_graph_size:
            self._block.zero_()  # Token 0 in no sequence is a valid input at every size.
            pool = torch.cuda.graph_pool_handle()
            for size in reversed(prefill_sizes(self._plan.prefill_graph_size)):  # Smaller ones reuse the memory.
                check_cancelled()
                self._graphs.capture(size, partial(self._forward, size), pool)

    def _send(self, step: Step, size: int, host: Tensor) -> None:
        """No prompt is split, so each entry is admitted in this step."""
        end = self._origin + 3 * size
        block = host.numpy()[:end]
        bounds = np.cumsum([0, *step.counts])
        block[: len(bounds)], block[len(bounds) : self._origin], block[self._origin :] = bounds, bounds[-1], 0
        tokens, positions, token_types = block[self._origin :].reshape(3, size)[:, : bounds[-1]]
        tokens[:] = np.frombuffer(step.prompt_tokens, np.int32)
        positions[:] = np.arange(bounds[-1]) - np.repeat(bounds[:-1], step.counts)
        for init, first, last in zip(step.admitted, bounds[:-1], bounds[1:], strict=True):
            if init.second_segment is not None:
                token_types[first + init.second_segment : last] = 1
        self._block[:end].copy_(host[:end], non_blocking=True)

    def _batch(self, size: int) -> PackedBatch:
        tokens, positions, token_types = self._block[self._origin :][: 3 * size].view(3, size)
        return PackedBatch(tokens, positions, token_types, self._block[: self._plan.max_chunks + 1])

    def _forward(self, size: int) -> None:
        self._hidden[:size].copy_(self._encoder(self._batch(size)))
