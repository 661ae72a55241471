"""Loads other weights into a live model. No tensor moves, so the CUDA graphs stay valid."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aserve.checkpoint.config import UNDECLARED_ENTRIES
from aserve.checkpoint.loading import check_weights, load_weights
from aserve.checkpoint.quantization import check_same_packing
from aserve.checkpoint.tensors import stored_tensors, tower_names, trained_name, unserved_names
from aserve.engine.plan import Plan
from aserve.errors import StartError
from aserve.layers.embedding import EMBED_TOKENS, LM_HEAD, check_tied
from aserve.layers.weights import Tensors, Weights
from aserve.messages import TensorSpec, UpdateWeights
from aserve.models.decoder import Decoder
from aserve.models.registry import open_checkpoint
from aserve.models.vision.tower import VisionTower

_KEEP_FREE_BYTES = 2 << 30

# Entries of a config that change no arithmetic, or whose effect the tensors themselves show.
_MAY_DIFFER = frozenset(
    """
    _name_or_path transformers_version architectures auto_map use_cache initializer_range attention_dropout
    bos_token_id eos_token_id pad_token_id dtype quantization_config compression_config tie_word_embeddings
    """.split()  # noqa: SIM905
)


class _Checked(NamedTuple):
    write: Callable[[], None]
    names: set[str]  # Of what it writes, as the model spells them.


class WeightUpdater:
    """Each method checks every name, shape and value, and returns what writes them. A draft keeps its weights."""

    def __init__(self, model: Decoder, tower: VisionTower | None, plan: Plan) -> None:
        self._model, self._tower = model, tower
        self._hf_overrides, self._is_native = plan.hf_overrides, plan.fallback is None
        self._is_multimodal = bool(plan.vision or plan.vision_note)

    def from_disk(self, update: UpdateWeights) -> _Checked:
        checkpoint = open_checkpoint(update.model, update.revision, self._hf_overrides, runner="generate")
        _check_same_model(self._model.config, checkpoint.config)
        check_same_packing(self._model.config, checkpoint.config)
        model, tower = self._model, self._tower
        names = model.check(tensors := stored_tensors(checkpoint, "auto"))
        if tower:
            names |= tower.check(tower_tensors := tower.stored_tensors(checkpoint, "auto"))

        def write() -> None:
            model.load(tensors)
            if tower:
                tower.load(tower_tensors)

        return _Checked(write, names - self._tied_names().keys())

    def from_tensors(self, tensors: Tensors) -> _Checked:
        """Trainers send a large model in several parts, so these may be any of its tensors."""
        loads: list[tuple[Weights, Tensors]] = []
        if self._is_multimodal:
            unserved = unserved_names(tensors, has_tower=self._tower is not None)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in unserved}
        if self._tower and (names := tower_names(tensors, self._tower.vision.prefixes)):
            loads.append((self._tower.weights, {own: tensors[name] for name, own in names.items()}))
            tensors = {name: tensor for name, tensor in tensors.items() if name not in names}
        if renamed := {trained_name(name, self._is_native): tensor for name, tensor in tensors.items()}:
            loads.append((self._model.weights, renamed))
        for weights, own in loads:
            check_weights(weights, own, allow_missing=True)
        tied = self._tied_names()
        if not self._is_native:  # `VocabParallelEmbedding` has made this check for a native model.
            for head, embedding in tied.items():
                check_tied(renamed, head, embedding)
        # A tied `lm_head` is never written: one that was trained apart and sent alone would overwrite the embedding.
        loads = [(weights, {name: own[name] for name in own if name not in tied}) for weights, own in loads]

        def write() -> None:
            for weights, own in loads:
                load_weights(weights, own, allow_unused=True, allow_missing=True)

        return _Checked(write, {name for weights, own in loads for name in weights.renamed(own)})

    def _tied_names(self) -> dict[str, str]:
        """From the name of a head that shares its weight, to the embedding's."""
        model: Any = self._model
        if self._is_native:
            return {LM_HEAD: EMBED_TOKENS} if model.config.tie_word_embeddings else {}
        first = {parameter: name for name, parameter in model.model.named_parameters()}
        every = model.model.named_parameters(remove_duplicate=False)
        return {name: first[parameter] for name, parameter in every if name != first[parameter]}


def receive_tensors(
    specs: Sequence[TensorSpec], broadcast: Callable[[Tensor], None], device: torch.device
) -> dict[str, Tensor]:
    """All arrive before any is written. They wait on the device while it has room, and then in host memory."""
    tensors = {}
    for name, dtype, shape in specs:
        broadcast(tensor := torch.empty(shape, dtype=getattr(torch, dtype), device=device))
        has_room = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > _KEEP_FREE_BYTES
        tensors[name] = tensor if has_room else tensor.cpu()
    return tensors


def _check_same_model(live: Any, other: Any) -> None:
    """Tensors of the right shapes would still give wrong logprobs under, say, another `rope_theta`."""
    ours, theirs = live.to_dict(), other.to_dict()
    for name in sorted({*(ours.keys() & theirs.keys()), *UNDECLARED_ENTRIES} - _MAY_DIFFER):
        if (old := ours.get(name)) != (new := theirs.get(name)):
            raise StartError(f"The checkpoint has {name} {new!r}, but the model runs with {old!r}.")
