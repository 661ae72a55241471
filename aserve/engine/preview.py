"""What a start would do, from the config alone."""

from typing import Any

from aserve.engine.memory import GIB, check_weights_fit, divide_memory, free_bytes
from aserve.engine.plan import Plan, resolve_plan
from aserve.models.checkpoint import Checkpoint
from aserve.settings.engine import EngineSettings


def preview(settings: EngineSettings, checkpoint: Checkpoint) -> list[str]:
    plan = resolve_plan(settings, checkpoint)
    limits = plan.limits
    free = free_bytes(limits.device)
    check_weights_fit(plan, free)
    peak = _estimate_peak(plan, checkpoint.config) if limits.device.type == "cuda" else 0
    budget = divide_memory(settings, plan, free, plan.weight_bytes, peak)
    tokens = budget.pages * limits.page_size
    steps = f", about {budget.steps / GIB:.1f} for steps (a start measures it)" if peak else ""
    return [
        *plan.lines(),
        f"Memory: of {free / GIB:.1f} GiB free, {budget.weights / GIB:.1f} for weights{steps} and "
        f"{budget.pool / GIB:.1f} for a KV pool of {tokens} tokens.",
        f"The longest request is {min(tokens, settings.max_total_tokens or tokens, limits.context_length)} tokens.",
    ]


def _estimate_peak(plan: Plan, config: Any) -> int:
    """The widest activations of the largest step, and a few float32 copies of its logits."""
    experts = getattr(config, "num_experts_per_tok", None) or 0
    expert_width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    feed_forward = max(3 * config.intermediate_size, experts * (expert_width + config.hidden_size))
    attention = max(spec.heads * (2 * spec.key_width + spec.value_width) for spec in plan.attention)
    activations = plan.max_step_tokens * (3 * config.hidden_size + feed_forward + attention) * plan.dtype.itemsize
    return activations + 3 * 4 * plan.limits.max_requests * config.vocab_size
