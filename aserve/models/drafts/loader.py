"""Builds a draft beside its target. Its layers join the target's list of caches, and so share its pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.tensors import RandomWeights, StoredWeights
from aserve.errors import StartError
from aserve.layers.parallel import IndivisibleError
from aserve.layers.scope import Scope, Weights
from aserve.models.decoder import Decoder
from aserve.models.drafts.models import DraftModel
from aserve.models.loader import checkpoint_quantization, outlining


class Draft(NamedTuple):
    kind: type[DraftModel]
    checkpoint: Checkpoint
    quantization: str | None  # --quantization.


def outline_draft(draft: Draft, model: Decoder, target: Checkpoint, context_length: int) -> int:
    """Adds the draft's caches to an outlined model, and returns the bytes that its weights will take."""
    with _naming(draft), outlining() as (weights, sizes):
        _build(draft, weights, model, target, context_length)
    return sum(sizes)


def load_draft(
    draft: Draft, model: Decoder, target: Checkpoint, context_length: int, load_format: str, seed: int
) -> DraftModel:
    """Tensors may stay unread: drafts are published with copies of the target's, or inside its own checkpoint."""
    with _naming(draft):
        if load_format == "dummy":
            return _build(draft, RandomWeights(model.vocabulary.table.device, seed + 1), model, target, context_length)
        with StoredWeights(draft.checkpoint, load_format if draft.checkpoint is target else "auto") as weights:
            return _build(draft, weights, model, target, context_length)


def _build(draft: Draft, weights: Weights, model: Decoder, target: Checkpoint, context_length: int) -> DraftModel:
    requested = draft.quantization if draft.kind.converts_to_8_bits else None
    scheme = checkpoint_quantization(
        draft.checkpoint, requested, weights if isinstance(weights, StoredWeights) else None
    )
    table = model.vocabulary.table
    scope = Scope(
        weights,
        table.device,
        table.dtype,
        context_length,
        caches=model.caches,
        quantization=scheme,
        tp_group=model.tp_group,
    )
    return draft.kind(scope, draft.checkpoint.config, model, target.config)


@contextmanager
def _naming(draft: Draft) -> Iterator[None]:
    try:
        yield
    except IndivisibleError as error:
        raise IndivisibleError(f"in the draft, {error}") from error
    except StartError as error:
        raise StartError(f"The draft {draft.checkpoint.name} cannot be loaded. {error}") from error
