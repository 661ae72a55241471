"""The LoRA weights of one linear layer, with a slot for each adapter that a step may use."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.lora import add_lora, column_blocks
from aserve.layers.parallel import Shard


class LoRAPair(NamedTuple):
    """A projection gains `scaling * lora_b @ lora_a`."""

    lora_a: Tensor  # [rank, in_features]
    lora_b: Tensor  # [out_features, rank]
    scaling: float


class StackedLoRA(NamedTuple):
    """One adapter's share of a layer on this rank, in host memory. Its scaling is folded into `lora_b`."""

    lora_a: Tensor  # [projections, rank, inputs]
    lora_b: Tensor  # [outputs, rank]


class LinearLoRA:
    def __init__(
        self,
        inputs: Shard,
        outputs: Mapping[str, Shard],
        slots: int,
        rank: int,
        dtype: torch.dtype,
        token_slots: Tensor,
    ) -> None:
        """`token_slots` has each token's slot in the step at hand. All layers share it, and the runner fills it."""
        self._inputs, self._outputs = inputs, outputs
        self._rank, self._token_slots = rank, token_slots
        self._part_sizes = sizes = [shard.size for shard in outputs.values()]
        self._blocks = token_slots.new_tensor(column_blocks(sizes))
        self.lora_a = token_slots.new_zeros((len(sizes), slots * rank, inputs.size), dtype=dtype)
        self.lora_b = token_slots.new_zeros((sum(sizes), slots * rank), dtype=dtype)

    def stack(self, pairs: Mapping[str, LoRAPair]) -> StackedLoRA | None:
        """From an adapter's pairs by module. A projection that it leaves out gains zero."""
        if not (ranks := [len(pairs[name].lora_a) for name in self._outputs if name in pairs]):
            return None
        rank, (parts, _, inputs) = max(ranks), self.lora_a.shape
        lora_a, lora_b = (
            torch.zeros(shape, dtype=self.lora_a.dtype, device="cpu", pin_memory=self.lora_a.is_cuda)
            for shape in [(parts, rank, inputs), (len(self.lora_b), rank)]
        )
        for (name, shard), a, b in zip(self._outputs.items(), lora_a, lora_b.split(self._part_sizes), strict=True):
            if pair := pairs.get(name):
                a[: len(pair.lora_a)] = self._inputs.columns.select(pair.lora_a)
                b[:, : len(pair.lora_a)] = shard.select(pair.lora_b).float() * pair.scaling
        return StackedLoRA(lora_a, lora_b)

    def fill_slot(self, slot: int, stacked: StackedLoRA | None) -> None:
        ranks = slice(slot * self._rank, (slot + 1) * self._rank)
        a, b = self.lora_a[:, ranks], self.lora_b[:, ranks]
        rank = stacked.lora_b.shape[1] if stacked else 0
        if stacked:
            a[:, :rank].copy_(stacked.lora_a, non_blocking=True)
            b[:, :rank].copy_(stacked.lora_b, non_blocking=True)
        a[:, rank:].zero_()
        b[:, rank:].zero_()

    def __call__(self, y: Tensor, x: Tensor, activation: str | None, scale: float) -> Tensor:
        """`y` is the base layer's result for `x`, before any activation. It is consumed."""
        out, gate_up = (y.new_empty((y.shape[0], y.shape[1] // 2)), y) if activation else (y, None)
        weights = self.lora_a, self.lora_b, self._blocks
        add_lora(out, gate_up, x, *weights, self._token_slots, self._part_sizes, self._rank, activation, scale)
        return out
