"""Runs the vision tower before a step, and leaves what the step needs of images at fixed addresses."""

import numpy as np
import torch
from torch import Tensor

from aserve.attention.base import Batch, ImageInputs
from aserve.engine.input_buffers import upload
from aserve.engine.plan import Plan
from aserve.models.vision.tower import VisionTower
from aserve.scheduling.step import Step


class ImageBuffers:
    """Steps with chunks always read these buffers, so the same graphs serve images and text.

    Steps of decodes read only each row's rotary offset, within the kernel that they run anyway.
    """

    def __init__(self, plan: Plan, tower: VisionTower, hidden_size: int) -> None:
        self._tower = tower
        vision, tokens, self._device = tower.vision, plan.max_step_tokens, plan.limits.device

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device)

        self._inputs = ImageInputs(
            mask=zeros(tokens, 1, dtype=torch.bool),
            features=zeros(vision.num_levels, tokens, hidden_size, dtype=plan.dtype),
            span_ends=zeros(tokens) if vision.bidirectional_tokens else None,
            mrope_offsets=zeros(tokens, len(vision.mrope_axes)) if vision.mrope_axes else None,
        )
        self._mrope_axes = torch.tensor(vision.mrope_axes, dtype=torch.int64, device=self._device)
        self._host_rope_offsets = [0] * (plan.limits.max_requests + 1)
        self._rope_offsets = zeros(len(self._host_rope_offsets)) if vision.mrope_axes else None
        self._features: dict[bytes, Tensor] = {}  # The step scheduler decides what stays.
        self._is_clear = True

    def attach(self, batch: Batch) -> None:
        batch.rope_offsets = self._rope_offsets
        if batch.max_chunks:
            tokens, (mask, features, span_ends, mrope_offsets) = len(batch.tokens), self._inputs
            batch.images = ImageInputs(
                mask[:tokens],
                features[:, :tokens],
                None if span_ends is None else span_ends[:tokens],
                None if mrope_offsets is None else mrope_offsets[:tokens],
            )

    def send(self, step: Step) -> None:
        for init in step.admitted:
            if self._rope_offsets is not None and init.rope_offset != self._host_rope_offsets[init.row]:
                self._host_rope_offsets[init.row] = init.rope_offset
                self._rope_offsets[init.row].fill_(init.rope_offset)
        if step.num_chunks and not self._is_clear:
            self._clear()
        if step.images or step.mrope_offsets:
            self._is_clear = False
            self._send_features(step)
            self._send_mrope_offsets(step)

    def _clear(self) -> None:
        for buffer in (self._inputs.mask, self._inputs.span_ends, self._inputs.mrope_offsets):
            if buffer is not None:
                buffer.zero_()
        self._is_clear = True

    def _send_features(self, step: Step) -> None:
        inputs = self._inputs
        for part in step.images:
            for key in part.evicted:
                del self._features[key]
            if part.to_encode:
                self._features[part.key] = self._tower(part.to_encode)
            tokens = slice(part.offset, part.offset + part.count)
            inputs.features[:, tokens] = self._features[part.key].narrow(1, part.first_feature, part.count)
            inputs.mask[tokens].fill_(True)
            if inputs.span_ends is not None:
                inputs.span_ends[tokens].fill_(part.span_end)

    def _send_mrope_offsets(self, step: Step) -> None:
        for part in step.mrope_offsets:
            assert self._inputs.mrope_offsets is not None
            by_axis = upload(np.frombuffer(part.values, np.int32).reshape(-1, 3).copy(), torch.int32, self._device)
            by_pair = self._inputs.mrope_offsets[part.offset : part.offset + len(by_axis)]
            torch.index_select(by_axis, 1, self._mrope_axes, out=by_pair)
