"""Rank 0 broadcasts each step and each control, and the other ranks run them."""

from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from aserve.engine.distributed.collectives import Collectives
from aserve.engine.in_flight import InFlightStep
from aserve.engine.runner import ModelRunner
from aserve.messages import Control, UpdateFromTensors
from aserve.scheduling.step import Step

_HEADER_BYTES = 4  # The size of the whole message.
_FIRST_PART_BYTES = 8192  # A receiver must know a broadcast's size beforehand, so a longer message takes a second one.


class BroadcastingExecutor:
    """Rank 0's executor: it sends each message on its way, and then runs its own share."""

    def __init__(self, runner: ModelRunner, control: Collectives) -> None:
        self._runner = runner
        self._control = control
        self._encoder = msgspec.msgpack.Encoder()
        self._sending: list[Any] = []

    def launch(self, step: Step) -> InFlightStep:
        self._broadcast(step)
        return self._runner.launch(step)

    def sample_deferred(self, in_flight: InFlightStep) -> None:
        self._runner.sample_deferred(in_flight)

    def run_control(self, control: Control) -> str | None:
        op = control.op  # The runner sends a caller's tensors itself, from device to device.
        self._broadcast(
            Control(control.id, replace(op, tensors=None)) if isinstance(op, UpdateFromTensors) else control
        )
        return self._runner.run_control(control)

    def _broadcast(self, message: Step | Control) -> None:
        encoded = bytearray(_HEADER_BYTES)
        self._encoder.encode_into(message, encoded, _HEADER_BYTES)
        encoded[:_HEADER_BYTES] = len(encoded).to_bytes(_HEADER_BYTES)
        block = torch.frombuffer(encoded.ljust(_FIRST_PART_BYTES), dtype=torch.uint8)
        for work in self._sending:
            work.wait()
        parts = (block[:_FIRST_PART_BYTES], block[_FIRST_PART_BYTES:])
        self._sending = [self._control.start_broadcast(part) for part in parts if len(part)]


def receive(control: Collectives) -> bytes:
    """Sleeps until rank 0 has a message."""
    block = torch.empty(_FIRST_PART_BYTES, dtype=torch.uint8)
    control.broadcast(block)
    size = int.from_bytes(block[:_HEADER_BYTES].tolist())
    if size > _FIRST_PART_BYTES:
        block = torch.cat([block, block.new_empty(size - _FIRST_PART_BYTES)])
        control.broadcast(block[_FIRST_PART_BYTES:])
    return block.numpy()[_HEADER_BYTES:size].tobytes()


def follow_steps(runner: ModelRunner, control: Collectives) -> None:
    """Runs what rank 0 broadcasts, until a collective fails."""
    decoder = msgspec.msgpack.Decoder(Step | Control)
    previous: InFlightStep | None = None
    while True:
        message = decoder.decode(receive(control))
        in_flight = runner.launch(message) if isinstance(message, Step) else None
        if in_flight and in_flight.logits is not None:
            runner.sample_deferred(in_flight)
        if previous:
            previous.host.wait()  # The next step takes its host buffers.
        if isinstance(message, Control):
            runner.run_control(message)
        previous = in_flight
