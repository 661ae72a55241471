"""A step between its launch and its results."""

import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aserve.attention.base import Batch
from aserve.engine.logprobs import PendingLogprobs
from aserve.scheduling.step import Step


class HostBuffers:
    """The pinned memory and the events of one step in flight. Two sets take turns."""

    def __init__(self, device: torch.device, input_size: int, max_samples: int) -> None:
        on_gpu = device.type == "cuda"
        self.inputs = torch.zeros(input_size, dtype=torch.int32, pin_memory=on_gpu)
        self.results = torch.zeros((max_samples, 2), dtype=torch.int32, pin_memory=on_gpu)
        self.tokens = self.results.numpy()[:, 0]
        self.logprobs = self.results.numpy().view("float32")[:, 1]
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if on_gpu else None
        self._stream = torch.cuda.current_stream() if on_gpu else None
        self._times = [0.0, 0.0]

    def mark_start(self) -> None:
        self._mark(0)

    def mark_end(self) -> None:
        self._mark(1)

    def wait(self) -> float:
        """Blocks until the results have arrived. Returns the seconds that the step took on the device."""
        if self._events is None:
            return self._times[1] - self._times[0]
        start, end = self._events
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def _mark(self, index: int) -> None:
        if self._events is None:
            self._times[index] = time.perf_counter()
        else:
            self._events[index].record(self._stream)


@dataclass(slots=True)
class InFlightStep:
    step: Step
    host: HostBuffers
    batch: Batch | None = None  # An encoder has none.
    # [samples, vocab_size]. Set while sampling is deferred until the tokens of the step before have reached the host.
    logits: Tensor | None = None
    # For the samples at these indices, the logprobs that their requests want beside the sampled token's.
    top_logprobs: list[tuple[list[int], PendingLogprobs]] = field(default_factory=list)
    # For the step's entry at this index, logprobs of its prompt.
    prompt_logprobs: list[tuple[int, PendingLogprobs]] = field(default_factory=list)
    # With speculation, [rows, 1 + drafts]: each row's newest token, and the drafts that the next step may verify.
    next_tokens: Tensor | None = None
    # Of a pooling model, [finished prompts, size] on the host. Such a step samples nothing.
    pooled: Tensor | None = None
