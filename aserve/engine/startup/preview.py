"""What a start would do, without loading the model."""

import logging
from dataclasses import replace

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.loading import check_weights
from aserve.checkpoint.tensors import stored_tensors
from aserve.engine.plan import Plan
from aserve.engine.startup.card import Card, first_gpu
from aserve.engine.startup.memory import (
    GIB,
    check_weights_fit,
    divide_memory,
    encoder_budget,
    estimate_peak,
    free_bytes,
    step_bytes,
)
from aserve.engine.startup.resolve import check_enough_gpus, resolve_plan
from aserve.errors import StartError
from aserve.models.decoder import Decoder
from aserve.models.drafts.loader import build_draft
from aserve.models.fallback.loader import build_fallback
from aserve.models.loader import BuildOptions, build_model, config_as_stored
from aserve.models.pooling.loader import build_as_stored
from aserve.models.vision.tower import VisionTower
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)

_USUAL_CARD = Card.of_size(80, 9.0)


def preview(settings: EngineSettings, checkpoint: Checkpoint, card: Card | None = None) -> tuple[Plan, list[str]]:
    """`card` is a GPU to plan for, whatever this machine has."""
    notes, wants_gpu = [], first_gpu(settings.device) is not None
    if card and not wants_gpu:
        raise StartError("--card-memory contradicts --device cpu; drop one of them.")
    if not card and settings.tp_size > 1 and wants_gpu and not torch.cuda.is_available():
        card, notes = _USUAL_CARD, ["This machine has no GPU, so this plan is for GPUs of 80 GB; see --card-memory."]
    plan = resolve_plan(settings, checkpoint, card=card)
    if plan.fallback:
        notes.append("Only a start compares the fallback with transformers' plain forward pass, and may refuse it.")
    limits = plan.limits
    if card:
        notes.append("FlashInfer is left out of the plan, since it depends on the machine.")
    else:
        check_enough_gpus(settings, limits.device)
    free = card.idle_free_bytes if card else free_bytes(limits.device, settings.ranks_per_node)
    check_weights_fit(plan, free)
    peak = estimate_peak(plan, checkpoint.config) if limits.device.type == "cuda" else 0
    if plan.is_encoder:
        budget = encoder_budget(plan, free, step_bytes(plan, peak))
    else:
        budget = divide_memory(settings, plan, free, plan.weight_bytes, peak, plan.lora_bytes)
    tokens = budget.capacity * limits.page_size
    pool = f"{budget.pool / GIB:.1f} for a KV pool of {tokens} tokens" if tokens else "no KV pool"
    longest = min(tokens, settings.max_total_tokens or tokens) if tokens else limits.context_length
    steps = f", about {budget.steps / GIB:.1f} for steps (a start measures it)" if peak else ""
    return plan, [
        *notes,
        *plan.lines(),
        f"Memory: of {budget.free / GIB:.1f} GiB free, {budget.weights / GIB:.1f} for weights{steps} and {pool}.",
        f"The longest request is {min(longest, limits.context_length)} tokens.",
    ]


def check_stored_weights(settings: EngineSettings, checkpoint: Checkpoint, plan: Plan) -> list[str]:
    """Reads every rank's weights, but downloads none. Returns a line for whatever stays unchecked."""
    if checkpoint.has_only_configs:
        return [f"{checkpoint.name} holds only a config, so neither weights nor a tokenizer were checked."]
    if settings.load_format == "dummy":
        return []
    if checkpoint.needs_download:
        return [f"The weights of {checkpoint.name} are not downloaded, so they were not checked."]
    options = BuildOptions(torch.device("meta"), plan.dtype, plan.limits.context_length, settings.quantization)
    logger.info("Reading the weights; --load-format dummy skips that.")
    if plan.pooling:
        pooling_model, stored = build_as_stored(checkpoint, options, settings.load_format)
        check_weights(pooling_model.weights, stored)
        return []
    tensors = stored_tensors(checkpoint, settings.load_format)
    if plan.fallback:
        model: Decoder = build_fallback(plan.fallback, checkpoint, options)
    else:
        model = build_model(config_as_stored(checkpoint.config, tensors), tensors.keys(), options)
    model.check(tensors)
    if plan.vision:
        tower = VisionTower(plan.vision, options.device, plan.dtype)
        tower.check(tower.stored_tensors(checkpoint, settings.load_format))
    if not (draft := plan.speculation and plan.speculation.draft):
        return []
    if draft.checkpoint.needs_download:
        return [f"The weights of {draft.checkpoint.name} are not downloaded, so they were not checked."]
    try:
        tensors = tensors if draft.checkpoint is checkpoint else stored_tensors(draft.checkpoint, "auto")
        if not draft.model_class.is_head:
            config = config_as_stored(draft.checkpoint.config, tensors)
            draft = draft._replace(checkpoint=replace(draft.checkpoint, config=config))
        check_weights(build_draft(draft, model, options)[1], tensors, allow_unused=True)
    except StartError as error:
        raise StartError(f"The draft {draft.checkpoint.name} cannot be loaded. {error}") from error
    return []
