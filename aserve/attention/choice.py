"""Picks the back end for one kind of attention layer."""

from typing import NamedTuple

from aserve.attention.base import AttentionSpec, Backend, Limits
from aserve.attention.reference import TorchBackend
from aserve.attention.triton import TritonBackend
from aserve.settings.engine import EngineSettings


class Choice(NamedTuple):
    backend: type[Backend]
    note: str = ""  # Why it is not the one that was asked for.


def choose_backend(settings: EngineSettings, spec: AttentionSpec, limits: Limits) -> Choice:
    default = TritonBackend if limits.device.type == "cuda" else TorchBackend
    wanted = {"triton": TritonBackend, "torch": TorchBackend}.get(settings.attention_backend, default)
    if refusal := wanted.refusal(spec, limits):
        return Choice(default, f"not {wanted.name}, because {refusal}")
    return Choice(wanted)
