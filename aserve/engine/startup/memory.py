"""Divides memory between the weights, the steps and the KV pool."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from aserve.engine.graphs import LEAST_DRIVER_BYTES
from aserve.engine.plan import Plan
from aserve.errors import StartError
from aserve.kernels.attention.indexer import SCORES_BYTES
from aserve.kernels.launch import cdiv
from aserve.settings.engine import EngineSettings

GIB = 1 << 30
_GRAPH_TOKENS = 16384  # No graph, its logits included, takes more memory than an eager step of this size.
_SPARE_BYTES = GIB * 3 // 4  # For fragmentation, and kernels that libraries load later.
_CPU_POOL_BYTES = 4 * GIB
_SMALL_POOL_TOKENS = 256  # Where this many fit and no page does, the pages are at fault.


@dataclass(frozen=True)
class MemoryBudget:
    free: int  # For the weights, the steps and the pool together.
    weights: int
    steps: int
    pool: int
    pages: int  # In the pool.
    capacity: int  # The pages that one cache group may hold, and so the longest request.

    def describe(self) -> dict[str, float]:
        sizes = {"free": self.free, "weights": self.weights, "steps": self.steps, "kv_pool": self.pool}
        return {name: round(size / GIB, 2) for name, size in sizes.items()}


def free_bytes(device: torch.device, ranks_per_node: int) -> int:
    """What one rank may use: each has a GPU of its own, but a node's ranks share its memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)  # A host may cap torch's allocator.
        return min(free, allowed - torch.cuda.memory_reserved(device))
    return host_bytes("MemAvailable") // ranks_per_node


def host_bytes(entry: str) -> int:
    """An entry of /proc/meminfo, held to the container's limit."""
    meminfo = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    size = int(meminfo[entry].split()[0]) << 10
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if os.access(container_limit, os.R_OK) and (limit := container_limit.read_text().strip()).isdecimal():
        size = min(size, int(limit))
    return size


def estimate_peak(plan: Plan, config: Any) -> int:
    """The widest activations of the largest step, and a few float32 copies of its logits."""
    logits = 0 if plan.pooling else 3 * 4 * plan.limits.max_requests * config.vocab_size
    if plan.fallback:  # Its config may name the sizes in any way.
        return plan.max_step_tokens * plan.fallback.token_bytes + logits
    experts = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    ranks = plan.tp_group.size
    mlp_size = getattr(config, "intermediate_size", 0)
    expert_size = getattr(config, "moe_intermediate_size", None) or mlp_size
    feed_forward = max(3 * mlp_size // ranks, experts * (expert_size // ranks + config.hidden_size))
    widths = (spec.heads * (2 * spec.head_dim + spec.v_head_dim) for spec in plan.attention)
    attention = max(widths, default=3 * config.hidden_size)  # An encoder has no back ends.
    activations = plan.max_step_tokens * (3 * config.hidden_size + feed_forward + attention) * plan.dtype.itemsize
    if top_k := max((spec.top_k or 0 for spec in plan.attention), default=0):
        # Sparse attention holds the selected positions in int32, and its indexer's scores in float32.
        activations += plan.max_step_tokens * 4 * top_k
        activations += min(plan.max_step_tokens * 4 * plan.limits.context_length, SCORES_BYTES)
    return activations + logits


def step_bytes(plan: Plan, peak: int, graph_bytes: int | None = None) -> int:
    """Graphs cannot share the memory of eager steps. Where theirs was not measured, an estimate stands in."""
    if not (plan.decode_graph_size or plan.prefill_graph_size):
        return peak
    if graph_bytes is None:
        graph_bytes = int(peak * min(_GRAPH_TOKENS / plan.max_step_tokens, 1)) + LEAST_DRIVER_BYTES
    return peak + graph_bytes


def image_bytes(plan: Plan, peak: int) -> int:
    """For the feature cache, and for the largest image's activations beyond the `peak` that eager steps have anyway.

    Those are computed, since encoding the largest image that some models allow would add seconds to the start.
    """
    if not (vision := plan.vision) or plan.limits.device.type != "cuda":
        return 0
    patches = vision.max_patches * plan.max_image_tokens // vision.max_tokens
    token_bytes = vision.num_levels * vision.config.text_config.hidden_size * plan.dtype.itemsize
    activations = patches * vision.patch_bytes(plan.dtype.itemsize) + 2 * plan.max_image_tokens * token_bytes
    return plan.feature_cache_tokens * token_bytes + max(activations - peak, 0)


def check_weights_fit(plan: Plan, free: int) -> None:
    if plan.weight_bytes >= free:
        raise StartError(
            f"The weights need {plan.weight_bytes / GIB:.1f} GiB but {plan.limits.device} has {free / GIB:.1f} GiB "
            "free; use a smaller model, a narrower --dtype or more GPUs (--tp)."
        )
    if plan.memory_limit is not None and plan.weight_bytes >= plan.memory_limit:
        raise StartError(
            f"The weights need {plan.weight_bytes / GIB:.1f} GiB but --gpu-memory-utilization allows "
            f"{plan.memory_limit / GIB:.1f} GiB; raise it."
        )


def encoder_budget(plan: Plan, free: int, steps: int) -> MemoryBudget:
    needed = plan.weight_bytes + steps
    if plan.memory_limit is not None and needed > plan.memory_limit:
        raise StartError(
            f"The weights and the steps need {needed / GIB:.1f} GiB but --gpu-memory-utilization allows "
            f"{plan.memory_limit / GIB:.1f} GiB; raise it, or lower --chunked-prefill-size."
        )
    return MemoryBudget(free, plan.weight_bytes, steps, pool=0, pages=0, capacity=0)


def divide_memory(
    settings: EngineSettings,
    plan: Plan,
    free: int,
    weights: int,
    peak: int,
    buffers: int = 0,
    graph_bytes: int | None = None,
) -> MemoryBudget:
    """`peak` and `graph_bytes` are what the largest eager step and the graphs take beyond the weights and `buffers`."""
    limits, fraction = plan.limits, settings.mem_fraction_static
    steps = buffers + step_bytes(plan, peak, graph_bytes) + image_bytes(plan, peak)
    remedy = "use a smaller model or --chunked-prefill-size" + ", or --language-model-only" * bool(plan.vision)
    if plan.memory_limit is not None and plan.memory_limit < free:
        free, remedy = plan.memory_limit, "raise --gpu-memory-utilization"
    if settings.kv_cache_memory_bytes:
        pool = settings.kv_cache_memory_bytes
    elif fraction is not None:
        pool, remedy = int(fraction * free) - weights, "raise --mem-fraction-static"
    elif limits.device.type == "cuda":
        pool = free - weights - steps - _SPARE_BYTES
    else:
        pool = min((free - weights) // 2, _CPU_POOL_BYTES if settings.max_total_tokens is None else free)

    config, page_bytes = plan.cache_config, plan.kv_layout.page_bytes(limits.page_size)
    affordable = pool // page_bytes - 1  # Less the scratch page.
    capacity = min(config.capacity(affordable), limits.max_requests * cdiv(limits.context_length, limits.page_size))
    if capacity < 1 and settings.kv_cache_memory_bytes:
        least = (config.pool_pages(1) + 1) * page_bytes
        raise StartError(
            f"--kv-cache-memory-bytes {pool} is less than the {least} bytes of the smallest KV pool; "
            "raise it, or lower --page-size."
        )
    if capacity < 1:
        remedy = "lower --page-size" if pool > _SMALL_POOL_TOKENS * plan.kv_layout.token_bytes() else remedy
        raise StartError(
            f"{weights / GIB:.1f} GiB of weights leave no room for a KV pool in {free / GIB:.1f} GiB; {remedy}."
        )
    if settings.max_total_tokens is not None:
        capacity = min(capacity, cdiv(settings.max_total_tokens, limits.page_size))
    pages = min(affordable, config.pool_pages(capacity, limits.max_requests))
    pool = (pages + 1) * page_bytes
    if weights + pool + steps > free and settings.kv_cache_memory_bytes:
        raise StartError(
            f"--kv-cache-memory-bytes exceeds the {max(free - weights - steps, 0) / GIB:.1f} GiB that the weights and "
            "the steps leave; lower it."
        )
    if weights + pool + steps > free:
        raise StartError(
            f"--mem-fraction-static {fraction} leaves less than the {steps / GIB:.1f} GiB that steps need; "
            f"use {int(100 * (free - steps - _SPARE_BYTES) / free) / 100} or less."
        )
    return MemoryBudget(free, weights, steps, pool, pages, capacity)
