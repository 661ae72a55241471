"""Which of a model's matrices are held in which format."""

from collections.abc import Callable
from typing import NamedTuple

from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.unquantized import FLOAT


class Quantization(NamedTuple):
    name: str | None  # As the start-up plan shows it.
    # Takes a weight's full name, such as "model.layers.0.mlp.up_proj.weight".
    format_for: Callable[[str], WeightFormat]


UNQUANTIZED = Quantization(None, lambda name: FLOAT)
