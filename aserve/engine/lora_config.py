"""How much room LoRA adapters get, and whether an adapter fits it and the model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from aserve.checkpoint.adapter import read_adapter
from aserve.errors import StartError
from aserve.kernels.launch import cdiv
from aserve.kernels.lora import RANK_MULTIPLE
from aserve.layers.linear import Linear
from aserve.layers.lora import LoRAPair
from aserve.layers.weights import Weights
from aserve.settings.engine import EngineSettings


@dataclass(frozen=True)
class LoRAConfig:
    slots: int
    max_rank: int
    target_modules: tuple[str, ...]  # The last parts of their names.

    def __str__(self) -> str:
        return f"{self.slots} adapters in a step, of rank up to {self.max_rank}, on {', '.join(self.target_modules)}"

    @property
    def rank(self) -> int:
        """Of a slot."""
        return cdiv(self.max_rank, RANK_MULTIPLE) * RANK_MULTIPLE

    def targeted(self, weights: Weights) -> list[Linear]:
        return [linear for linear in weights.linears if _last_parts(linear.outputs) & {*self.target_modules}]

    def num_elements(self, weights: Weights) -> int:
        """Of all slots."""
        sizes = (
            linear.inputs.size + shard.size for linear in self.targeted(weights) for shard in linear.outputs.values()
        )
        return sum(sizes) * self.slots * self.rank

    def match(self, pairs: Mapping[str, LoRAPair], weights: Weights) -> dict[str, LoRAPair]:
        """The adapter under the model's names. A pair whose change would be lost, or be wrong, is refused."""
        shapes = {
            name: (shard.whole, linear.inputs.whole)
            for linear in weights.linears
            for name, shard in linear.outputs.items()
        }
        for theirs, ours in weights.renames.items():
            pairs = {f"{name}.".replace(theirs, ours)[:-1]: pair for name, pair in pairs.items()}
        pairs = {name: pair for name, pair in pairs.items() if not name.startswith(tuple(weights.ignored_prefixes))}
        # Targets such as q_proj match a vision tower too. Training on text leaves its lora_B at zero.
        pairs = {name: pair for name, pair in pairs.items() if name in shapes or pair.lora_b.any()}
        for name, (lora_a, lora_b, _) in pairs.items():
            rank = len(lora_a)
            if name not in shapes:
                raise StartError(
                    f"The adapter changes {name}, which this model lacks or cannot adapt; merge it into its base model."
                )
            if not _last_parts([name]) <= {*self.target_modules}:
                raise StartError(f"The adapter changes {name}, which --lora-target-modules leaves out.")
            if (*lora_b.shape, lora_a.shape[1]) != (shapes[name][0], rank, shapes[name][1]):
                raise StartError(
                    f"The adapter's {name} is {list(lora_b.shape)} times {list(lora_a.shape)}, but the model's is "
                    f"{list(shapes[name])}; it may be for another base model."
                )
            if rank > self.max_rank:
                raise StartError(f"The adapter's {name} has the rank {rank}, but --max-lora-rank is {self.max_rank}.")
        return dict(pairs)


def resolve_lora(settings: EngineSettings, weights: Weights) -> LoRAConfig | None:
    """`weights` may be on the meta device. The adapters that the start names are checked against them."""
    if not settings.has_lora:
        return None
    if not (known := _last_parts(name for linear in weights.linears for name in linear.outputs)):
        raise StartError("This model has no layers that take LoRA adapters; merge the adapter into the model.")
    targets = known if "all" in (wanted := settings.lora_target_modules) or not wanted else _expand(wanted, known)
    adapters = {}
    for name, path, _ in settings.start_adapters:
        with naming_adapter(name):
            adapters[name] = read_adapter(path)
    ranks = [len(pair.lora_a) for pairs in adapters.values() for pair in pairs.values()]
    max_rank = settings.max_lora_rank or max([RANK_MULTIPLE, *ranks])
    config = LoRAConfig(settings.max_loras, max_rank, tuple(sorted(targets)))
    for name, pairs in adapters.items():
        with naming_adapter(name):
            config.match(pairs, weights)
    return config


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartError as error:
        raise StartError(f"The adapter {name!r} cannot be loaded. {error}") from error


def _expand(wanted: Iterable[str], known: set[str]) -> set[str]:
    """Both peers also take the names of their fused layers."""
    fused = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}
    targets: set[str] = set()
    for name in wanted:
        if not (found := known & {name, *fused.get(name, ())}):
            raise StartError(f"--lora-target-modules names {name}, but this model has {', '.join(sorted(known))}.")
        targets |= found
    return targets


def _last_parts(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}
