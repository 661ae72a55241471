"""From a plan to a warm runner: weights, the measured peak, the pool, then graphs."""

import logging
import time
from collections.abc import Callable

import torch

from aserve.attention.base import AttentionSpec
from aserve.attention.choice import prepare_self_checks, proven_backend
from aserve.attention.selfcheck import TOLERANCE, SelfCheck
from aserve.checkpoint.folder import Checkpoint
from aserve.engine.distributed.agreement import Exchange, alone, common_backend, common_budget
from aserve.engine.graphs import decode_sizes, prefill_sizes
from aserve.engine.plan import Plan, describe_layers
from aserve.engine.pooling.runner import DecoderPoolingRunner, EncoderRunner
from aserve.engine.runner import ModelRunner
from aserve.engine.speculation.runner import SpeculativeModelRunner
from aserve.engine.startup.compiler_pool import compiler_pool
from aserve.engine.startup.device import naming_triton_cache
from aserve.engine.startup.memory import MemoryBudget, check_weights_fit, divide_memory, encoder_budget, free_bytes
from aserve.errors import StartError
from aserve.kernels.launch import compile_only
from aserve.models.decoder import Decoder
from aserve.models.drafts.base import DraftModel
from aserve.models.drafts.loader import load_draft
from aserve.models.fallback.loader import load_fallback
from aserve.models.loader import BuildOptions, load_model
from aserve.models.pooling.loader import PoolingModel, load_pooling_model
from aserve.models.vision.registry import unused_processor_kwargs
from aserve.models.vision.tower import VisionTower
from aserve.scheduling.draft_length import DraftLengthPolicy
from aserve.scheduling.step import MAX_CHUNKS
from aserve.settings.engine import EngineSettings

logger = logging.getLogger(__name__)

# As shares of a step of one decode: a drafting pass beyond reading its weights, and each further token of a step.
_DRAFT_OVERHEAD = 0.02
_TOKEN_COST = {"cuda": 0.004, "cpu": 0.08}
_MAX_GEMM_ROWS = 256  # Beyond this, products go to cuBLAS and compile nothing.


@naming_triton_cache()
def start_runner(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    plan: Plan,
    check_cancelled: Callable[[], None],
    exchange: Exchange = alone,
    on_loaded: Callable[[], None] = lambda: None,
) -> tuple[ModelRunner, MemoryBudget]:
    device = plan.limits.device
    for line in plan.lines():
        logger.info("%s", line)
    check_weights_fit(plan, _free_after_collecting(device, settings))
    began = time.monotonic()
    try:
        with compiler_pool(device) as compilers:
            self_checks = prepare_self_checks(plan.attention, plan.limits, MAX_CHUNKS)
            free, held = _free_after_collecting(device, settings), _held_after_collecting(device)
            loading_began = time.monotonic()
            model, draft, tower = _load_weights(settings, checkpoint, plan, check_cancelled)
            loading = time.monotonic() - loading_began
            weights, buffers, peak, graph_bytes = max(_held_after_collecting(device) - held, plan.weight_bytes), 0, 0, 0
            _prove_attention(plan, self_checks, exchange)
            if isinstance(model, PoolingModel):
                runner: ModelRunner = DecoderPoolingRunner(plan, model)
            elif plan.speculation:
                runner = SpeculativeModelRunner(plan, model, draft, exchange, tower)
            else:
                runner = ModelRunner(plan, model, exchange, tower)
            on_loaded()  # No collective has run since the weights began to load.
            if device.type == "cuda":
                runner.allocate_cache(0)
            # `request_kernels` pays only if Triton's cache is cold. It runs collectives, so all ranks call it or none.
            if any(exchange(compilers.has_missed_cache)):
                with compile_only():
                    runner.request_kernels()
            if device.type == "cuda":
                _prove_kernels(model, plan)
        if tower:
            tower.warm_up()
        if device.type == "cuda":
            buffers = max(_held_after_collecting(device) - held - weights, 0)
            graph_bytes = runner.profile_graph_memory()
            torch.cuda.empty_cache()
            # The allocator keeps what a step took, so what it holds afterwards tells the peak.
            runner.dummy_run(plan.max_samples, plan.prefill_budget, top_logprobs=True)
            peak = max(torch.cuda.memory_reserved(device) - held - weights - buffers, 0)
            # Read again, since other processes may have taken or returned memory meanwhile.
            free = free_bytes(device, settings.ranks_per_node) + weights + buffers + peak
        budget = common_budget(divide_memory(settings, plan, free, weights, peak, buffers, graph_bytes), exchange)
        runner.allocate_cache(budget.pages)
        runner.compile_layers(check_cancelled)
        runner.capture_graphs(check_cancelled)
        _warm_eager_steps(runner, plan, check_cancelled)
    except torch.OutOfMemoryError:
        raise StartError(
            "The GPU's memory ran out while warming up; lower --mem-fraction-static, --chunked-prefill-size or "
            "--max-running-requests."
        ) from None
    logger.info(
        "Memory: of %(free).1f GiB free, %(weights).1f for weights, %(steps).1f for steps and %(kv_pool).1f for a KV "
        "pool of %(tokens)d tokens.",
        {**budget.describe(), "tokens": budget.capacity * plan.limits.page_size},
    )
    logger.info("Loading took %.1f s and warming up %.1f s.", loading, time.monotonic() - began - loading)
    return runner, budget


@naming_triton_cache()
def start_encoder(
    settings: EngineSettings, checkpoint: Checkpoint, plan: Plan, check_cancelled: Callable[[], None]
) -> tuple[EncoderRunner, MemoryBudget]:
    """It takes only what its weights and its largest step need, and so leaves the device to other models."""
    device = plan.limits.device
    for line in plan.lines():
        logger.info("%s", line)
    free, held = _free_after_collecting(device, settings), _held_after_collecting(device)
    check_weights_fit(plan, free)
    began, steps = time.monotonic(), 0
    model, _, _ = _load_weights(settings, checkpoint, plan, check_cancelled)
    assert isinstance(model, PoolingModel)
    loaded = time.monotonic()
    try:
        runner = EncoderRunner(plan, model)
        if device.type == "cuda":
            _prove_kernels(model, plan)
            runner.dummy_run(plan.prefill_budget)
            for size in [] if plan.prefill_graph_size else decode_sizes(min(plan.prefill_budget, _MAX_GEMM_ROWS)):
                check_cancelled()
                runner.dummy_run(size)
            runner.capture_graphs(check_cancelled)
            steps = max(torch.cuda.memory_reserved(device) - held - plan.weight_bytes, 0)
        runner.dummy_run(2)
    except torch.OutOfMemoryError:
        raise StartError("The GPU's memory ran out while warming up; lower --chunked-prefill-size.") from None
    budget = encoder_budget(plan, free, steps)
    logger.info(
        "Memory: of %(free).1f GiB free, %(weights).1f for weights and %(steps).1f for steps.", budget.describe()
    )
    logger.info("Loading took %.1f s and warming up %.1f s.", loaded - began, time.monotonic() - loaded)
    return runner, budget


def make_draft_policy(settings: EngineSettings, plan: Plan) -> DraftLengthPolicy | None:
    if plan.speculation is None:
        return None
    draft_cost = plan.draft_bytes / (plan.weight_bytes - plan.draft_bytes - plan.tower_bytes) + _DRAFT_OVERHEAD
    adaptive = not settings.disable_speculative_backoff
    return DraftLengthPolicy(
        plan.speculation.steps,
        plan.speculation.max_requests,
        draft_cost,
        _TOKEN_COST[plan.limits.device.type],
        adaptive,
        plan.speculation.context_length,
    )


def _load_weights(
    settings: EngineSettings, checkpoint: Checkpoint, plan: Plan, check_cancelled: Callable[[], None]
) -> tuple[Decoder | PoolingModel, DraftModel | None, VisionTower | None]:
    device, draft = plan.limits.device, plan.speculation.draft if plan.speculation else None
    options = BuildOptions(
        device=device,
        dtype=plan.dtype,
        context_length=plan.limits.context_length,
        quantization=settings.quantization,
        fp8_kv_cache=settings.has_fp8_kv_cache,
        max_drafts=plan.limits.drafts,
        tp_group=plan.tp_group,
    )
    try:
        if plan.pooling:
            return load_pooling_model(checkpoint, options, settings.load_format, plan.seed, check_cancelled), None, None
        if plan.fallback:
            was_planned_eager = bool(plan.eager_cause)
            model: Decoder = load_fallback(plan.fallback, checkpoint, options, settings.load_format, plan.seed)
            if plan.eager_cause and not was_planned_eager and any(plan.wanted_graph_sizes):
                logger.warning("CUDA graphs: off, because %s.", plan.eager_cause)
        else:
            model = load_model(checkpoint, options, settings.load_format, plan.seed, check_cancelled)
        draft_model = load_draft(draft, model, options, settings.load_format, plan.seed) if draft else None
        return model, draft_model, _load_tower(settings, checkpoint, plan)
    except torch.OutOfMemoryError:  # Weights that fit may not while one is converted, or beside another process.
        raise StartError(
            f"The memory of {device} ran out while loading the weights; stop what else uses it, or use a smaller "
            "model or more GPUs (--tp)."
        ) from None


def _load_tower(settings: EngineSettings, checkpoint: Checkpoint, plan: Plan) -> VisionTower | None:
    if not plan.vision:
        return None
    if unused := unused_processor_kwargs(settings, plan.vision):
        logger.warning("Accepted, but unknown to the image processor: --mm-processor-kwargs %s.", ", ".join(unused))
    tower = VisionTower(plan.vision, plan.limits.device, plan.dtype)
    if settings.load_format == "dummy":
        tower.load_dummy(plan.seed)
    else:
        tower.load(tower.stored_tensors(checkpoint, settings.load_format))
    return tower


def _prove_attention(plan: Plan, self_checks: dict[AttentionSpec, SelfCheck], exchange: Exchange) -> None:
    """Before the runner is made, because a fallback changes which steps are captured, and so the memory budget."""
    for spec, choice in plan.attention.items():
        proven = proven_backend(choice, self_checks[spec]) if spec in self_checks else choice
        proven = plan.attention[spec] = common_backend(proven, spec, plan.limits, exchange)
        if proven != choice:
            logger.warning("Attention, %s: %s.", describe_layers(spec), proven)


def _prove_kernels(model: Decoder | PoolingModel, plan: Plan) -> None:
    """Unlike attention, these have no other form that is fit to serve on a GPU."""
    for kernel, relative_error in model.kernel_checks.items():
        if not (error := relative_error(plan.dtype)) <= TOLERANCE[plan.dtype]:
            raise StartError(
                f"On this GPU the kernels for {kernel} differ from the reference by {error:.0%}; use --device cpu, or "
                "another version of Triton."
            )


def _warm_eager_steps(runner: ModelRunner, plan: Plan, check_cancelled: Callable[[], None]) -> None:
    """Sizes that no graph covers may use kernel variants of their own, and none may compile once traffic flows."""
    if plan.limits.device.type == "cpu":
        runner.dummy_run(1, min(2, plan.prefill_budget))
        return
    runner.dummy_run_logprobs()
    for size in decode_sizes(plan.max_samples):
        if size > plan.decode_graph_size:
            check_cancelled()
            runner.dummy_run(size, 0)
    if not plan.prefill_graph_size:
        for size in prefill_sizes(min(plan.prefill_budget, 2048)):
            check_cancelled()
            runner.dummy_run(0, size)
    if latent := [choice for spec, choice in plan.attention.items() if spec.latent]:
        # Long MLA chunks run as MHA, and decodes beside them take our own kernels even if FlashInfer has the others.
        beyond_graphs = min(plan.prefill_graph_size + 64, plan.prefill_budget)
        for size in {min(4**power, plan.max_samples) for power in range(8)} if latent[0].decodes else {1}:
            check_cancelled()
            runner.dummy_run(size, beyond_graphs)


def _free_after_collecting(device: torch.device, settings: EngineSettings) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return free_bytes(device, settings.ranks_per_node)


def _held_after_collecting(device: torch.device) -> int:
    """By this process alone, whereas the driver's count of free memory moves with every process on the GPU."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)
