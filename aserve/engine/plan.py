"""What will run: the sizes, back ends and graphs that a start has settled on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.choice import BackendChoice
from aserve.checkpoint.pooling import PoolingConfig
from aserve.engine.kv_pool import KVLayout
from aserve.engine.lora_config import LoRAConfig
from aserve.engine.speculation.config import SpeculativeConfig
from aserve.layers.parallel import SINGLE_RANK, TPGroup
from aserve.models.fallback.choice import Fallback
from aserve.models.vision.base import Vision
from aserve.scheduling.cache.config import CacheConfig
from aserve.scheduling.step import MAX_CHUNKS

_LEAST_FEATURE_TOKENS = 16384


@dataclass(frozen=True)
class Plan:
    limits: Limits
    dtype: torch.dtype
    seed: int
    weight_bytes: int
    kv_layout: KVLayout
    prefill_budget: int
    attention: dict[AttentionSpec, BackendChoice]  # The self-check may replace a choice.
    wanted_graph_sizes: tuple[int, int]  # For decodes and for steps with chunks, if the back ends allow.
    compile_size: int  # The largest decode step that runs compiled; 0 for none.
    speculation: SpeculativeConfig | None = None
    draft_bytes: int = 0  # Counted in `weight_bytes` too.
    other_kernels: tuple[str, ...] = ()  # Those beside attention that a start on a GPU compares with plain torch.
    weight_format: str | None = None  # None for float weights.
    tp_group: TPGroup = SINGLE_RANK  # All sizes are those of one rank.
    memory_limit: int | None = None  # What --gpu-memory-utilization allows for weights, steps and pool together.
    lora: LoRAConfig | None = None
    lora_bytes: int = 0  # Of its slots, which are among the runner's buffers.
    hf_overrides: Mapping[str, Any] | None = None  # They apply to every checkpoint that is loaded later, too.
    vision: Vision | None = None
    vision_note: str = ""  # Why a multimodal checkpoint serves only text.
    tower_bytes: int = 0  # Counted in `weight_bytes` too.
    pooling: PoolingConfig | None = None
    fallback: Fallback | None = None  # None if aserve's own code runs the model.

    @property
    def is_encoder(self) -> bool:
        """Then it has no KV pool, and no prompt is split."""
        return self.pooling is not None and self.pooling.is_encoder

    @property
    def max_chunks(self) -> int:
        """In one step. An encoder's step takes half of the rows, so that the next can be launched while it runs."""
        return max(self.limits.max_requests // 2, 1) if self.is_encoder else MAX_CHUNKS

    def with_step_size(self, max_requests: int, prefill_budget: int) -> "Plan":
        """The plan for steps no larger than before, with the graphs and the compiled sizes held to them."""
        limits = replace(self.limits, max_requests=max_requests)
        samples, (decodes, prefills) = most_samples(limits, self.speculation), self.wanted_graph_sizes
        return replace(
            self,
            limits=limits,
            prefill_budget=prefill_budget,
            wanted_graph_sizes=(min(decodes, samples), min(prefills, prefill_budget + samples * (not self.pooling))),
            compile_size=min(self.compile_size, samples),
        )

    @property
    def decode_graph_size(self) -> int:
        """The largest step of this kind that is captured; 0 for none."""
        captures = all(choice.backend.captures_decode for choice in self.attention.values())
        return self.wanted_graph_sizes[0] if captures and not self.eager_cause else 0

    @property
    def prefill_graph_size(self) -> int:
        captures = all(choice.backend.captures_prefill for choice in self.attention.values())
        return self.wanted_graph_sizes[1] if captures and not self.eager_cause else 0

    @property
    def eager_cause(self) -> str:
        """Why the model itself cannot be captured, if it cannot."""
        return self.fallback.eager_cause if self.fallback else ""

    @property
    def max_samples(self) -> int:
        return most_samples(self.limits, self.speculation)

    @property
    def max_step_tokens(self) -> int:
        return self.prefill_budget + self.max_samples

    @property
    def max_image_tokens(self) -> int:
        return min(self.vision.max_tokens, self.limits.context_length) if self.vision else 0

    @property
    def feature_cache_tokens(self) -> int:
        return max(self.max_image_tokens + self.prefill_budget, _LEAST_FEATURE_TOKENS)

    @property
    def cache_config(self) -> CacheConfig:
        return CacheConfig(
            self.limits.page_size,
            self.kv_layout.windows,
            self.prefill_budget,
            self.limits.drafts,
            self.kv_layout.state_pages,
        )

    @property
    def _other_backend(self) -> str:
        return "triton" if self.limits.device.type == "cuda" else "torch"

    def describe(self) -> dict[str, object]:
        return {
            "device": str(self.limits.device),
            "model_impl": "transformers" if self.fallback else "native",
            "dtype": str(self.dtype).removeprefix("torch."),
            "quantization": self.weight_format,
            "tp_size": self.tp_group.size,
            "context_length": self.limits.context_length,
            "max_running_requests": self.limits.max_requests,
            "chunked_prefill_size": self.prefill_budget,
            "random_seed": self.seed,
            "attention": [
                {"layers": describe_layers(spec), "backend": choice.backend.name, "fallback": choice.note or None}
                for spec, choice in self.attention.items()
            ],
            "kernels": dict.fromkeys(self.other_kernels, self._other_backend),
            "decode_graph_size": self.decode_graph_size,
            "prefill_graph_size": self.prefill_graph_size,
            "compile_size": self.compile_size,
            "max_image_tokens": self.max_image_tokens,
            **({"lora": str(self.lora)} if self.lora else {}),
            "speculation": self.speculation and str(self.speculation),
            **({"pooling": str(self.pooling)} if self.pooling else {}),
        }

    def lines(self) -> list[str]:
        """The plan as the start logs it."""
        limits, weights = self.limits, self.weight_format or str(self.dtype).removeprefix("torch.")
        decodes = "tokens" if self.speculation else "requests"
        kinds = [("decodes", decodes, self.decode_graph_size), ("prompts", "tokens", self.prefill_graph_size)]
        graphs = [
            f"{kind} of up to {size} {unit}"
            if size
            else f"not for {kind}, whose attention needs the lengths on the host"
            for (kind, unit, size), wanted in zip(kinds, self.wanted_graph_sizes, strict=True)
            if wanted
        ]
        if graphs and self.eager_cause:
            graphs = [f"off, because {self.eager_cause}"]
        code = f"transformers' {self.fallback.model_class.__name__}, as a fallback" if self.fallback else "native"
        return [
            *([f"Ranks: {self.tp_group.size}. The sizes below are those of each."] if self.tp_group.size > 1 else []),
            f"Model: {self.weight_bytes / (1 << 30):.2f} GiB of {weights} weights on "
            f"{limits.device}, {self._describe_cache()}.",
            f"Implementation: {code}.",
            *([f"Pooling: {self.pooling}."] if self.pooling else []),
            f"Limits: {limits.context_length} tokens of context, {limits.max_requests} running requests, "
            f"{self.prefill_budget} prompt tokens in a step.",
            *(f"Attention, {describe_layers(spec)}: {choice}." for spec, choice in self.attention.items()),
            *(f"{kernel}: {self._other_backend}." for kernel in self.other_kernels),
            f"CUDA graphs: {'; '.join(graphs) or 'off'}. "
            f"torch.compile: {f'decodes of up to {self.compile_size} {decodes}' if self.compile_size else 'off'}.",
            *([f"LoRA: {self.lora}, in {self.lora_bytes / (1 << 30):.2f} GiB."] if self.lora else []),
            *([f"Speculation: {self.speculation}."] if self.speculation else []),
            *([f"Images: up to {self.max_image_tokens} tokens each."] if self.vision else []),
            *([f"Images: refused, because {self.vision_note}."] if self.vision_note else []),
        ]

    def _describe_cache(self) -> str:
        if self.is_encoder:
            return "no KV"
        kv, kv_beyond_windows = (self.kv_layout.token_bytes(beyond) / 1024 for beyond in (False, True))
        windows = f" ({kv_beyond_windows:g} once the windows have passed it)" if kv_beyond_windows < kv else ""
        state_bytes = self.kv_layout.state_pages * self.kv_layout.page_bytes(self.limits.page_size)
        state = f", and {state_bytes / (1 << 20):.3g} MiB of recurrent state for each request" if state_bytes else ""
        return f"{kv:g} KiB of KV for each token{windows}{state}"


def describe_layers(spec: AttentionSpec) -> str:
    shape = f"{spec.heads} heads of {spec.head_dim} over {spec.kv_heads} KV"
    if spec.latent:
        shape = f"{spec.heads} heads over a latent of {spec.v_head_dim}+{spec.head_dim - spec.v_head_dim}"
    if spec.is_indexer:
        shape = f"an indexer of {spec.heads} heads of {spec.head_dim}"
    options = {"window": spec.window, "softcap": spec.softcap, "top": spec.top_k}
    shape += "".join(f", {name} {value:g}" for name, value in options.items() if value)
    shape += ", sinks" * spec.sinks
    return f"{shape}, 8-bit cache" if spec.fp8_kv_cache else shape


def most_samples(limits: Limits, speculation: SpeculativeConfig | None) -> int:
    """In one step, and so also the most decodes."""
    return limits.max_requests + (speculation.max_requests * speculation.steps if speculation else 0)
