"""Resolves settings, checkpoint and machine into what will run, before any weight is read."""

import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace

import torch

from aserve.attention.base import AttentionSpec, Limits
from aserve.attention.choice import choose_backend
from aserve.checkpoint.folder import Checkpoint
from aserve.checkpoint.quantization import find_quantization
from aserve.checkpoint.tensors import stored_names
from aserve.engine.kv_pool import lay_out, with_states
from aserve.engine.lora_config import resolve_lora
from aserve.engine.plan import Plan
from aserve.engine.pooling.settings import check_pooling_settings, encoder_step_tokens
from aserve.engine.speculation.config import resolve_speculation
from aserve.engine.startup.card import Card, find_device
from aserve.engine.startup.memory import estimate_peak, host_bytes, step_bytes
from aserve.errors import StartError
from aserve.layers.parallel import IndivisibleError, TPGroup
from aserve.layers.rope import longest_context, trained_context
from aserve.models.decoder import Decoder
from aserve.models.drafts.loader import build_draft
from aserve.models.fallback.choice import Fallback, choose_fallback
from aserve.models.fallback.loader import build_fallback
from aserve.models.loader import BuildOptions, build_model
from aserve.models.pooling.loader import PoolingModel, build_pooling_model
from aserve.models.registry import ENCODERS, find_family
from aserve.models.vision.base import Vision
from aserve.models.vision.registry import choose_vision
from aserve.models.vision.tower import VisionTower
from aserve.settings.engine import FITTING_CONTEXT, EngineSettings

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}
_LAUNCH_WORK = 400 << 30  # Tokens times a layer's bytes: what a GPU gets through while Python launches that layer.
_MIN_GRAPH_TOKENS, _MAX_GRAPH_TOKENS = 2560, 8192
_GPU_PROMPT_TOKENS = 64 * 132  # The tiles of GEMMs and of attention then make whole waves on an H100's 132 SMs.
_MAX_STEP_TOKENS = 1 << 16  # Buffers grow with a step, and a longer one is no faster.
_MAX_REQUESTS = 4096
_STEP_SHARE = 1 / 4  # The KV pool gets the rest.
_LEAST_REQUESTS, _LEAST_PROMPT_TOKENS = 64, 1024


def resolve_plan(settings: EngineSettings, checkpoint: Checkpoint, rank: int = 0, card: Card | None = None) -> Plan:
    """`card` is a GPU to plan for although this machine may lack it."""
    _refuse_contradictions(settings)
    pooling, fallback = checkpoint.pooling, choose_fallback(settings, checkpoint)
    if not (pooling or fallback):
        find_family(checkpoint.config)
    if card:  # Whether FlashInfer can run there is not known here.
        device = torch.device("cuda", 0)
        backend = "auto" if settings.attention_backend == "flashinfer" else settings.attention_backend
        settings = replace(settings, attention_backend=backend, enable_flashinfer_mla=False, disable_flashinfer=True)
    else:
        device = find_device(settings.device, rank % settings.ranks_per_node)
        card = Card.at(device) if device.type == "cuda" else None
    on_gpu = card is not None
    if pooling:
        check_pooling_settings(settings, checkpoint.config, pooling, on_gpu)
    dtype = resolve_dtype(settings, checkpoint, on_gpu)
    _check_support(settings, card, dtype)
    context_length = resolve_context_length(settings, checkpoint, fallback)
    max_requests = settings.max_running_requests or (512 if on_gpu else 64)
    if max_requests > _MAX_REQUESTS:
        raise StartError(f"--max-running-requests is at most {_MAX_REQUESTS}; further requests wait in the queue.")
    if settings.page_size.bit_count() != 1:
        raise StartError(f"--page-size must be a power of two, not {settings.page_size}.")
    if settings.chunked_prefill_size == 0:
        raise StartError("--chunked-prefill-size must be positive, or -1 to never split a prompt.")
    gpu_budget = _MAX_GRAPH_TOKENS if pooling else _GPU_PROMPT_TOKENS  # So that a full pooling step can be a graph.
    budget = settings.chunked_prefill_size or (gpu_budget if on_gpu else 512)
    budget = context_length if budget < 0 else min(budget, max(context_length, _MAX_STEP_TOKENS))
    if pooling and pooling.is_encoder:
        budget = encoder_step_tokens(settings, budget, context_length)
    vision, vision_note = choose_vision(settings, checkpoint)
    budget = max(budget, _least_budget(settings, vision, context_length))
    tower_bytes = VisionTower(vision, torch.device("meta"), dtype).weights.nbytes if vision else 0

    speculation, tp_group = resolve_speculation(settings, checkpoint, max_requests), TPGroup(rank, settings.tp_size)
    limits = Limits(device, settings.page_size, max_requests, context_length, speculation.steps if speculation else 0)
    options = BuildOptions(
        device=torch.device("meta"),
        dtype=dtype,
        context_length=context_length,
        quantization=settings.quantization,
        fp8_kv_cache=settings.has_fp8_kv_cache,
        max_drafts=limits.drafts,
    )
    names = stored_names(checkpoint)

    def build_meta_model(tp_group: TPGroup) -> tuple[Decoder | PoolingModel, int]:
        """The model without memory, and the bytes of its draft's weights."""
        sharded, draft = replace(options, tp_group=tp_group), speculation and speculation.draft
        if pooling:
            return build_pooling_model(checkpoint, names, sharded), 0
        model = (
            build_fallback(fallback, checkpoint, sharded)
            if fallback
            else build_model(checkpoint.config, names, sharded)
        )
        return model, build_draft(draft, model, sharded)[1].nbytes if draft else 0

    try:
        model, draft_bytes = build_meta_model(tp_group)
    except IndivisibleError as error:
        heads = checkpoint.config.num_attention_heads
        sizes = [str(size) for size in range(1, heads + 1) if heads % size == 0 and _divides(build_meta_model, size)]
        raise StartError(
            f"--tp {tp_group.size} does not fit, because {error}; use one of {', '.join(sizes)}."
        ) from None
    if settings.enable_torch_compile:
        _check_compilable([layer.spec for layer in model.attention_layers])
    specs = dict.fromkeys(layer.spec for layer in model.attention_layers)
    # Longer steps need no graph, since they keep the GPU busy for more time than launching them takes.
    num_layers = len(model.attention_layers) if fallback else checkpoint.config.num_hidden_layers
    graph_tokens = _LAUNCH_WORK * num_layers // model.weights.nbytes // 256 * 256
    graph_tokens = min(max(graph_tokens, _MIN_GRAPH_TOKENS), _MAX_GRAPH_TOKENS)
    lora, share = resolve_lora(settings, model.weights), settings.gpu_memory_utilization
    total_bytes = card.total_bytes if card else host_bytes("MemTotal") // settings.ranks_per_node
    plan = Plan(
        limits=limits,
        dtype=dtype,
        seed=secrets.randbits(31) if settings.random_seed is None else settings.random_seed % (1 << 63),
        weight_bytes=model.weights.nbytes + draft_bytes + tower_bytes,
        kv_layout=with_states(lay_out(model.attention_layers), model.state_caches, settings.page_size),
        prefill_budget=budget,
        attention={spec: choose_backend(settings, spec, limits) for spec in specs},
        wanted_graph_sizes=_graph_sizes(settings, limits, graph_tokens, has_decodes=not pooling) if on_gpu else (0, 0),
        compile_size=_compiled_requests(settings, device) * (limits.drafts + 1),
        speculation=speculation,
        draft_bytes=draft_bytes,
        other_kernels=tuple(model.kernel_checks),
        weight_format=find_quantization(checkpoint.config, settings.quantization, names).name,
        tp_group=tp_group,
        memory_limit=None if share is None else int(share * total_bytes),
        lora=lora,
        lora_bytes=lora.num_elements(model.weights) * dtype.itemsize if lora else 0,
        hf_overrides=settings.hf_overrides,
        vision=vision,
        vision_note=vision_note,
        tower_bytes=tower_bytes,
        pooling=pooling,
        fallback=fallback,
    ).with_step_size(max_requests, budget)
    if card is None or plan.is_encoder:  # An encoder's steps take no room from a pool.
        return plan
    usable = min(int(min(share or 1.0, card.allowed_share) * total_bytes), card.idle_free_bytes)
    return _scale_defaults(plan, settings, checkpoint, room=usable - plan.weight_bytes - plan.lora_bytes)


def _least_budget(settings: EngineSettings, vision: Vision | None, context_length: int) -> int:
    """An image whose tokens attend both ways cannot be split between steps."""
    tokens = min(vision.bidirectional_tokens, context_length) if vision else 0
    if 0 < (settings.chunked_prefill_size or 0) < tokens:
        raise StartError(
            f"This model takes an image's {tokens} tokens in one step; raise --chunked-prefill-size to that, or pass "
            "--language-model-only."
        )
    return tokens


def _graph_sizes(settings: EngineSettings, limits: Limits, graph_tokens: int, has_decodes: bool) -> tuple[int, int]:
    """Upper bounds, in tokens, which `Plan.with_step_size` lowers to the largest step."""
    decodes = (settings.cuda_graph_max_bs or _MAX_REQUESTS) * (limits.drafts + 1) if has_decodes else 0
    return (
        0 if settings.disable_cuda_graph or settings.disable_decode_cuda_graph else decodes,
        0 if settings.disable_cuda_graph or settings.disable_prefill_cuda_graph else graph_tokens,
    )


def _scale_defaults(plan: Plan, settings: EngineSettings, checkpoint: Checkpoint, room: int) -> Plan:
    """Halves the limits that no flag sets while steps would take too much of the `room` that the weights leave."""
    while step_bytes(plan, estimate_peak(plan, checkpoint.config)) > _STEP_SHARE * room:
        sizes = requests, budget = plan.limits.max_requests, plan.prefill_budget
        if not settings.max_running_requests:
            requests = max(requests // 2, _LEAST_REQUESTS)
        if not settings.chunked_prefill_size:
            half = 1 << ((budget // 2).bit_length() - 1)  # Rounded down to a power of two.
            budget = max(half, _LEAST_PROMPT_TOKENS, plan.vision.bidirectional_tokens if plan.vision else 0)
        if (requests, budget) == sizes:
            break
        plan = plan.with_step_size(requests, budget)
    return plan


def check_enough_gpus(settings: EngineSettings, device: torch.device) -> None:
    if device.type == "cuda" and device.index + settings.ranks_per_node > torch.cuda.device_count():
        raise StartError(
            f"--tp {settings.tp_size} on {settings.nnodes} node(s) needs {settings.ranks_per_node} GPUs from "
            f"{device} on, but PyTorch finds {torch.cuda.device_count()} in all; `aserve check --card-memory` plans "
            "for another machine."
        )


def _divides(build: Callable[[TPGroup], object], ranks: int) -> bool:
    try:
        build(TPGroup(0, ranks))
    except IndivisibleError:
        return False
    return True


def _check_support(settings: EngineSettings, card: Card | None, dtype: torch.dtype) -> None:
    if card and card.capability < (8, 0):
        raise StartError(
            f"{card.name} is older than the A100, the oldest GPU that aserve's kernels run on; use --device cpu."
        )
    if card and settings.has_fp8_kv_cache and card.capability < (8, 9):
        raise StartError(f"{card.name} has no 8-bit floats; drop --kv-cache-dtype.")
    if _DTYPES.get(wanted := settings.kv_cache_dtype, dtype) != dtype:
        raise StartError(f"A KV pool of 16 bits has the type of the activations; add --dtype {wanted}.")


def _refuse_contradictions(settings: EngineSettings) -> None:
    wishes = {
        "--attention-backend flashinfer": settings.attention_backend == "flashinfer",
        "--enable-flashinfer-mla": settings.enable_flashinfer_mla,
    }
    for flag, given in wishes.items():
        if given and settings.disable_flashinfer:
            raise StartError(f"{flag} contradicts --disable-flashinfer; drop one of them.")


def _check_compilable(specs: list[AttentionSpec]) -> None:
    """Layers compile one by one, and pass only the residual stream on."""
    sparse = [spec.is_indexer for spec in specs if spec.top_k]
    if sparse.count(False) > sparse.count(True):
        raise StartError("This model's layers share an indexer, which cannot be compiled; drop --enable-torch-compile.")


def _compiled_requests(settings: EngineSettings, device: torch.device) -> int:
    if not settings.enable_torch_compile:
        return 0
    if device.type == "cpu" and not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise StartError(f"--enable-torch-compile needs {compiler} on the CPU; install it, set CXX, or drop the flag.")
    return settings.torch_compile_max_bs


def resolve_dtype(settings: EngineSettings, checkpoint: Checkpoint, on_gpu: bool) -> torch.dtype:
    if settings.dtype != "auto":
        return _DTYPES[settings.dtype]
    if not on_gpu:
        return torch.float32  # Most CPUs only emulate 16-bit products.
    return torch.float16 if str(checkpoint.config.dtype).removeprefix("torch.") == "float16" else torch.bfloat16


def resolve_context_length(settings: EngineSettings, checkpoint: Checkpoint, fallback: Fallback | None = None) -> int:
    config, pooling = checkpoint.config, checkpoint.pooling
    if fallback:
        trained = longest = fallback.longest_context
        remedy = "lower it, since the transformers fallback goes no further"
    elif family := ENCODERS.get(config.model_type):
        trained = longest = config.max_position_embeddings - family.first_position(config)
        remedy = "lower it"
    else:
        trained, longest = trained_context(config), longest_context(config)
        remedy = "lower it, or scale the model's RoPE with --hf-overrides"
    if settings.context_length in (None, FITTING_CONTEXT):  # The pool's size, once it is known, bounds the latter.
        return min(trained, (pooling and pooling.max_length) or trained)
    assert settings.context_length is not None
    if settings.context_length > longest:
        raise StartError(
            f"--context-length {settings.context_length} exceeds the model's {longest} positions; {remedy}."
        )
    return settings.context_length
