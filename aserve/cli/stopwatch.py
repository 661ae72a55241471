"""Times one batch of random prompts through the engine's own step loop, without HTTP or a tokenizer."""

import itertools
import random
import statistics
import time
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.thread import EngineThread
from aserve.errors import EngineError, StartError
from aserve.messages import EngineFailed, EngineInfo, Event, Request, SamplingParams, StepResult, Submit
from aserve.settings.engine import EngineSettings

_WARM_UP_TOKENS = 8


class Latency(NamedTuple):
    prefill_seconds: float  # Until every request has its first token, when that is all it asks for.
    decode_rate: float | None  # Tokens a second in the median step after the last prompt; None without such a step.
    total_seconds: float


class Stopwatch:
    def __init__(self, settings: EngineSettings, checkpoint: Checkpoint) -> None:
        self._events: SimpleQueue[tuple[float, Event]] = SimpleQueue()
        self._keys = itertools.count()
        self.thread = EngineThread(settings, checkpoint, lambda event: self._events.put((time.perf_counter(), event)))

    def next_event(self) -> tuple[float, Event]:
        moment, event = self._events.get()
        if isinstance(event, EngineFailed):
            raise event.error
        return moment, event

    def run(self, prompts: list[list[int]], output_len: int) -> tuple[float, list[float]]:
        """The seconds in all, and the rate of each step after the last prompt."""
        began = before = time.perf_counter()
        self.thread.send(
            Submit(tuple(Request(next(self._keys), prompt, SamplingParams(output_len)) for prompt in prompts))
        )
        live, rates = len(prompts), list[float]()
        while live:
            moment, step = self.next_event()
            assert isinstance(step, StepResult)
            for finish in (output.finish for output in step.outputs if output.finish):
                if finish.reason == "error":
                    raise EngineError(finish.message)
                live -= 1
            if any(output.prefill for output in step.outputs):
                rates.clear()
            elif step.outputs:
                rates.append(sum(len(output.tokens) for output in step.outputs) / (moment - before))
            before = moment
        return before - began, rates


def measure_latency(
    settings: EngineSettings, checkpoint: Checkpoint, batch: int, input_len: int, output_len: int
) -> Latency:
    draw = random.Random(0)
    prompts = [draw.choices(range(checkpoint.vocab_size), k=input_len) for _ in range(batch)]
    watch = Stopwatch(replace(settings, disable_radix_cache=True), checkpoint)
    watch.thread.start()
    try:
        _, info = watch.next_event()
        assert isinstance(info, EngineInfo)
        _check_room(info, batch, input_len + output_len, settings.page_size)
        watch.run(prompts, min(output_len, _WARM_UP_TOKENS))
        prefill_seconds, _ = watch.run(prompts, 1)
        total_seconds, rates = watch.run(prompts, output_len)
    finally:
        watch.thread.close()
    return Latency(prefill_seconds, statistics.median(rates) if rates else None, total_seconds)


def _check_room(info: EngineInfo, batch: int, length: int, page_size: int) -> None:
    """A batch that had to queue would time something else."""
    if length > info.context_length:
        raise StartError(f"{length} tokens exceed the context of {info.context_length}; lower --input-len.")
    if batch > info.max_running_requests:
        raise StartError(f"--batch {batch} exceeds --max-running-requests {info.max_running_requests}; raise that.")
    if length > info.max_total_tokens or batch * -(-length // page_size) > -(-info.max_total_tokens // page_size):
        raise StartError(
            f"{batch} times {length} tokens exceed the KV pool of {info.max_total_tokens}; lower --batch or a length."
        )
