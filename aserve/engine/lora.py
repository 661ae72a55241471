"""LoRA on one rank: the loaded adapters in host memory, and the slots on the device that steps read."""

import torch
from torch import Tensor

from aserve.checkpoint.adapter import read_adapter
from aserve.engine.input_buffers import upload
from aserve.engine.lora_config import LoRAConfig
from aserve.errors import StartError
from aserve.layers.lora import LinearLoRA, StackedLoRA
from aserve.layers.weights import Weights
from aserve.scheduling.step import RowInit

HostAdapter = list[StackedLoRA | None]
"""By layer."""


class LoRASlots:
    """The step scheduler decides which adapter has which slot. A slot is filled when a request first needs it."""

    def __init__(
        self, config: LoRAConfig, weights: Weights, dtype: torch.dtype, token_slots: Tensor, rows: int
    ) -> None:
        """Gives every targeted layer of the model its `LinearLoRA`."""
        self._config, self._weights = config, weights
        self._token_slots = token_slots.fill_(-1)
        self._row_slots = token_slots.new_full((rows,), -1)
        self._host_row_slots = [-1] * rows
        self._adapter_in_slot: dict[int, int] = {}
        self.adapters: dict[int, HostAdapter] = {}
        self._layers = []
        for linear in config.targeted(weights):
            linear.lora = LinearLoRA(linear.inputs, linear.outputs, config.slots, config.rank, dtype, token_slots)
            self._layers.append(linear.lora)
            weights.tensors += [linear.lora.lora_a, linear.lora.lora_b]

    def read(self, path: str) -> HostAdapter:
        pairs = self._config.match(read_adapter(path), self._weights)
        adapter = [layer.stack(pairs) for layer in self._layers]
        if not all(tensor.isfinite().all() for stacked in filter(None, adapter) for tensor in stacked):
            raise StartError("The adapter holds NaN or infinity, or overflows the model's dtype.")
        return adapter

    def admit(self, admitted: list[RowInit]) -> None:
        is_changed = False
        for init in admitted:
            adapter, slot = init.adapter or (None, -1)
            is_changed |= self._host_row_slots[init.row] != slot
            self._host_row_slots[init.row] = slot
            if adapter is not None and self._adapter_in_slot.get(slot) != adapter:
                self._adapter_in_slot[slot] = adapter
                for layer, stacked in zip(self._layers, self.adapters[adapter], strict=True):
                    layer.fill_slot(slot, stacked)
        if is_changed:
            self._row_slots.copy_(upload(self._host_row_slots, torch.int32, self._row_slots.device))

    def begin(self, rows: Tensor) -> None:
        """The device's part of a step."""
        torch.index_select(self._row_slots, 0, rows, out=self._token_slots[: len(rows)])
