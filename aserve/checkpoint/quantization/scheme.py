"""What a quantization_config comes to, and the parts that its readers share."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from aserve.checkpoint.tensors import usual_name
from aserve.errors import StartError
from aserve.layers.quant.base import WeightFormat
from aserve.layers.quant.integer import MIN_GROUP_SIZE
from aserve.layers.quant.scheme import Quantization
from aserve.layers.quant.unquantized import FLOAT

Matcher = Callable[[str], bool]
"""Takes a weight's name."""

_KEPT_FLOAT = (
    "lm_head.weight",
    "eh_proj.weight",
    "mtp.fc.weight",
    "in_proj_a.weight",
    "in_proj_b.weight",
    "in_proj_ba.weight",
    "indexer.weights_proj.weight",
)


class Scheme(NamedTuple):
    rules: tuple[tuple[Matcher, WeightFormat], ...]  # The first that matches gives a format. The last is the usual one.
    applies_to: Matcher  # The other weights stay float.
    embedding_format: WeightFormat | None = None  # If no rule gives it.

    @classmethod
    def of(cls, format: WeightFormat, applies_to: Matcher, *exceptions: tuple[Matcher, WeightFormat]) -> "Scheme":
        return cls((*exceptions, (lambda name: True, format)), applies_to)

    @property
    def formats(self) -> list[WeightFormat]:
        """The usual one first."""
        return [format for _, format in reversed(self.rules)]

    def converted(self, convert: Callable[[WeightFormat], WeightFormat]) -> "Scheme":
        return self._replace(rules=tuple((matches, convert(format)) for matches, format in self.rules))

    def as_stored(self, quantized: Collection[str], names: Collection[str]) -> "Scheme":
        """The tensors that are there outrank the config's lists."""
        return self._replace(applies_to=lambda name: name in quantized or (name not in names and self.applies_to(name)))

    def quantization(self) -> Quantization:
        running = dict.fromkeys(format.runs_as.name for format in self.formats if format.runs_as is not FLOAT)
        return Quantization(" and ".join(running) or None, self._format_for)

    def _format_for(self, name: str) -> WeightFormat:
        if not self.applies_to(name):
            return FLOAT
        if self.embedding_format and ".embed_tokens" in name:
            return self.embedding_format
        return next((format for matches, format in self.rules if matches(name)), self.formats[0])


def matching(patterns: Iterable[str]) -> Matcher:
    """The patterns are for the name of a weight's module."""
    compiled = [re.compile(pattern) for pattern in patterns]
    return lambda name: any(pattern.match(module) for module in _spellings(name) for pattern in compiled)


def _spellings(weight: str) -> list[str]:
    """Regular expressions cannot be translated to our names, and a multimodal wrapper's may spell out its prefix."""
    module = weight.removesuffix(".weight")
    inner = module.removeprefix("model.")
    return [module] if inner == module else [module, f"model.language_model.{inner}", f"language_model.{module}"]


def selecting(wanted: Iterable[str], skipped: Iterable[str]) -> Matcher:
    """Leaves out as well what writers keep in float without saying so."""
    is_wanted, is_skipped = matching(wanted), matching(skipped)
    return lambda name: is_wanted(name) and not (is_skipped(name) or name.endswith(_KEPT_FLOAT))


def all_but(modules: list[str] | None) -> Matcher:
    return selecting([".*"], [rf"(.*\.)?{re.escape(usual_name(module))}(\.|$)" for module in modules or []])


def require(stored: dict[str, Any], place: str, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if stored.get(name) not in values:
            known = " or ".join(repr(value) for value in values if value is not None) or "checkpoints without it"
            raise StartError(
                f"The checkpoint's quantization has {place}{name} {stored.get(name)!r}, but aserve runs only {known}."
            )


def read_group_size(stored: Any, place: str = "") -> int | None:
    """-1 stands for a whole row, which is None here."""
    if stored != -1 and not (type(stored) is int and stored > 0 and stored % MIN_GROUP_SIZE == 0):
        raise StartError(
            f"The checkpoint's quantization has {place}group_size {stored!r}, but aserve runs only multiples of "
            f"{MIN_GROUP_SIZE}, or -1."
        )
    return None if stored == -1 else stored
