"""A small, fast, embeddable LLM inference server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from aserve.errors import AserveError, EngineError, RequestError, StartError

if TYPE_CHECKING:
    from aserve.api.dialects.pooling.rerank import RankedDocument
    from aserve.api.dialects.python import Completion, Logprob, ToolCall
    from aserve.app import ENGINE_KEY, create_app
    from aserve.client import Engine
    from aserve.offline.llm import LLM
    from aserve.process import tune_process

__version__ = "0.1.0"
__all__ = [
    "ENGINE_KEY",
    "LLM",
    "AserveError",
    "Completion",
    "Engine",
    "EngineError",
    "Logprob",
    "RankedDocument",
    "RequestError",
    "StartError",
    "ToolCall",
    "create_app",
    "tune_process",
]

# Imported on first use, so that `aserve --help` answers at once.
_MODULES = {
    "Completion": "aserve.api.dialects.python",
    "Logprob": "aserve.api.dialects.python",
    "ToolCall": "aserve.api.dialects.python",
    "RankedDocument": "aserve.api.dialects.pooling.rerank",
    "ENGINE_KEY": "aserve.app",
    "create_app": "aserve.app",
    "Engine": "aserve.client",
    "LLM": "aserve.offline.llm",
    "tune_process": "aserve.process",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'aserve' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
