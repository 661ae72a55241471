"""The LoRA adapters that requests can name."""

from typing import NamedTuple

from aserve.api.parsing.fields import Fields
from aserve.errors import RequestError
from aserve.settings import Settings

_NOT_ENABLED = "names a LoRA adapter, but the server runs without --enable-lora"
_MAX_LISTED = 8


class Adapter(NamedTuple):
    id: int  # Each load has its own, so that no two share a prefix.
    path: str
    pinned: bool


def read_adapter_name(fields: Fields, settings: Settings) -> str | None:
    """vLLM's `model: NAME` and SGLang's `model: BASE:NAME` outrank SGLang's `lora_path: NAME`."""
    given = fields.get("lora_path")
    in_field = None if isinstance(given, list) and not any(given) else fields.string("lora_path") or None
    if in_field and not settings.has_lora:
        raise RequestError(f"{fields.path('lora_path')} {_NOT_ENABLED}.")
    model = fields.string("model") if settings.has_lora else fields.values.get("model")
    if not model or not isinstance(model, str) or model in settings.model_names:
        return in_field
    after_base = [model.removeprefix(f"{name}:") for name in settings.model_names if model.startswith(f"{name}:")]
    if settings.has_lora:
        return after_base[0] if after_base else model
    if after_base:
        raise RequestError(f"The model {model[:200]!r} {_NOT_ENABLED}.")
    return None  # Without adapters, any name means the one model.


def find_adapter(name: str, adapters: dict[str, Adapter], base: str) -> Adapter:
    if name not in adapters:
        known = ", ".join(map(repr, [base, *adapters][:_MAX_LISTED])) + ", ..." * (len(adapters) >= _MAX_LISTED)
        raise RequestError(f"{name[:200]!r} is neither the model nor a loaded LoRA adapter; the server has {known}.")
    return adapters[name]
