"""What a start would do, from the config alone."""

from dataclasses import replace
from typing import Any

import torch

from aserve.checkpoint.folder import Checkpoint
from aserve.engine.plan import Plan
from aserve.engine.startup.memory import GIB, check_weights_fit, divide_memory, free_bytes
from aserve.engine.startup.resolve import resolve_plan
from aserve.settings.engine import EngineSettings

_USUAL_GPU_BYTES = 78 * GIB  # What an A100, A800 or H100 of 80 GB has free.


def preview(settings: EngineSettings, checkpoint: Checkpoint) -> list[str]:
    notes = []
    if settings.tp_size > 1 and settings.device != "cpu" and not torch.cuda.is_available():
        notes = ["This machine has no GPU, so this plan is for GPUs of 80 GB, less FlashInfer; try also --device cpu."]
        plain = replace(settings, attention_backend="auto", enable_flashinfer_mla=False, disable_flashinfer=True)
        plan, free = resolve_plan(plain, checkpoint, device=torch.device("cuda", 0)), _USUAL_GPU_BYTES
    else:
        plan = resolve_plan(settings, checkpoint)
        free = free_bytes(plan.limits.device, settings.ranks_per_node)
    limits = plan.limits
    check_weights_fit(plan, free)
    peak = _estimate_peak(plan, checkpoint.config) if limits.device.type == "cuda" else 0
    budget = divide_memory(settings, plan, free, plan.weight_bytes, peak)
    tokens = budget.capacity * limits.page_size
    steps = f", about {budget.steps / GIB:.1f} for steps (a start measures it)" if peak else ""
    return [
        *notes,
        *plan.lines(),
        f"Memory: of {free / GIB:.1f} GiB free, {budget.weights / GIB:.1f} for weights{steps} and "
        f"{budget.pool / GIB:.1f} for a KV pool of {tokens} tokens.",
        f"The longest request is {min(tokens, settings.max_total_tokens or tokens, limits.context_length)} tokens.",
    ]


def _estimate_peak(plan: Plan, config: Any) -> int:
    """The widest activations of the largest step, and a few float32 copies of its logits."""
    experts = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    ranks = plan.tp_group.size
    mlp_size = getattr(config, "intermediate_size", 0)
    expert_size = getattr(config, "moe_intermediate_size", None) or mlp_size
    feed_forward = max(3 * mlp_size // ranks, experts * (expert_size // ranks + config.hidden_size))
    attention = max(spec.heads * (2 * spec.head_dim + spec.v_head_dim) for spec in plan.attention)
    activations = plan.max_step_tokens * (3 * config.hidden_size + feed_forward + attention) * plan.dtype.itemsize
    return activations + 3 * 4 * plan.limits.max_requests * config.vocab_size
