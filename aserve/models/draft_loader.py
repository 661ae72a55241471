"""Builds a draft beside its target. Its layers join the target's list of caches, and so share its pages."""

from collections.abc import Callable
from typing import Any

import torch

from aserve.layers.scope import Scope, Weights
from aserve.models.checkpoint import Checkpoint
from aserve.models.decoder import Decoder
from aserve.models.drafts import DraftModel
from aserve.models.loader import _Counted, _ShapesOnly
from aserve.models.weights import RandomWeights, StoredWeights

DraftKind = Callable[[Scope, Any, Decoder, Any], DraftModel]


def outline_draft(kind: DraftKind, draft: Checkpoint, model: Decoder, target: Checkpoint, context_length: int) -> int:
    """Adds the draft's caches to an outlined model, and returns the bytes that its weights will take."""
    sizes: list[int] = []
    weights = _Counted(RandomWeights(torch.device("meta"), 0), sizes.append)
    with _ShapesOnly():
        kind(_scope(weights, model, context_length), draft.config, model, target.config)
    return sum(sizes)


def load_draft(
    kind: DraftKind,
    draft: Checkpoint,
    model: Decoder,
    target: Checkpoint,
    context_length: int,
    load_format: str,
    seed: int,
) -> DraftModel:
    """Tensors may stay unread: drafts are published with copies of the target's, or inside its own checkpoint."""
    if load_format == "dummy":
        random = RandomWeights(model.vocabulary.table.device, seed + 1)
        return kind(_scope(random, model, context_length), draft.config, model, target.config)
    with StoredWeights(draft, load_format if draft is target else "auto") as weights:
        return kind(_scope(weights, model, context_length), draft.config, model, target.config)


def _scope(weights: Weights, model: Decoder, context_length: int) -> Scope:
    table = model.vocabulary.table
    return Scope(weights, table.device, table.dtype, context_length, caches=model.caches)
