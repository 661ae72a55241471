"""The function that transformers' attention layers call in place of their own, and a pass that goes through it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

HOOK = "aserve"  # No mask function has this name, so transformers builds no masks.

Hook = Callable[..., Tensor]
"""From a layer, its queries, keys and values [1, heads, tokens, dim], mask and options, to [1, tokens, heads, dim]."""

# Not an argument of the pass, since some models do not hand their keyword arguments down to their layers.
_hook: ContextVar[Hook] = ContextVar("hook")


def _call_hook(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _hook.get()(*arguments, **options), None


def register_hook(name: str) -> None:
    AttentionInterface.register(name, _call_hook)


def set_attention(model: nn.Module, name: str) -> None:
    """Some layers hold a config of their own."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


def skip_padding_checks(model: nn.Module) -> None:
    """Some models look for padding in their input, only to warn of it. That waits for the GPU, and so bars graphs."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *arguments, **options: None


def find_body(model: nn.Module) -> nn.Module:
    """The part of a causal LM before its head: the innermost model within it."""
    inner = next((child for child in model.children() if isinstance(child, PreTrainedModel)), None)
    return model if inner is None else find_body(inner)


def run_body(body: nn.Module, hook: Hook, tokens: Tensor, positions: Tensor, **options: Any) -> Any:
    """All of a step's tokens go in as one sequence, in which only attention can tell the requests apart."""
    previous = _hook.set(hook)
    try:
        return body(input_ids=tokens[None].long(), position_ids=positions[None].long(), use_cache=False, **options)
    finally:
        _hook.reset(previous)
