"""The replies that describe the model and the server."""

from aserve import __version__
from aserve.api.errors import NotFound
from aserve.api.served_model import ServedModel
from aserve.messages import EngineInfo
from aserve.observability.metrics import Metrics


def models(served: ServedModel, engine: EngineInfo, name: str | None) -> object:
    """The list of models, or the one that is named."""
    card = {
        "object": "model",
        "created": served.created,
        "owned_by": "aserve",
        "root": served.settings.model,
        "parent": None,
        "max_model_len": engine.context_length,
    }
    cards = {one: {"id": one, **card} for one in served.settings.model_names}
    for one, adapter in served.adapters.items():
        cards[one] = {"id": one, **card, "root": adapter.path, "parent": served.name}
    if name is None:
        return {"object": "list", "data": list(cards.values())}
    if name not in cards:
        raise NotFound(f"The model {name!r} is not served here; {served.name!r} is.")
    return cards[name]


def model_info(served: ServedModel) -> dict[str, object]:
    settings, config = served.settings, served.checkpoint.config
    return {
        "model_path": served.weights.path,
        "served_model_name": served.name,
        "tokenizer_path": settings.tokenizer_path or settings.model,
        "is_generation": served.checkpoint.pooling is None,
        "weight_version": served.weights.version,
        "preferred_sampling_params": settings.override_generation_config,
        "model_type": config.model_type,
        "architectures": config.architectures,
        "has_image_understanding": served.vision is not None,
        "has_audio_understanding": False,
        "reasoning_parser": served.reply_format.reasoning_parser,
        "tool_call_parser": served.reply_format.tool_call_parser,
    }


def server_info(served: ServedModel, engine: EngineInfo, metrics: Metrics, is_serving: bool) -> object:
    settings = served.settings.shown()
    state = {"last_gen_throughput": metrics.tokens_per_second, "memory_usage": dict(engine.memory)}
    if served.settings.speculative_algorithm:
        state["avg_spec_accept_length"] = metrics.spec_stats.accept_length
    return {
        "dp_size": 1,  # Routers read it.
        **settings,
        **{name: value for name, value in engine.plan.items() if name in settings},
        **model_info(served),
        "context_length": engine.context_length,
        "max_running_requests": engine.max_running_requests,
        "max_total_num_tokens": engine.max_total_tokens,
        "max_req_input_len": engine.max_request_tokens - (served.checkpoint.pooling is None),
        "version": __version__,
        "status": "ready" if is_serving else "stopping",
        "plan": dict(engine.plan),
        "internal_states": [state],
    }


def loads(metrics: Metrics) -> object:
    load = {
        "num_running_reqs": metrics.load.running,
        "num_waiting_reqs": metrics.queued,
        "num_used_tokens": metrics.load.used_tokens,
    }
    return {"loads": [load]}
