"""The fixed work on which engines are compared. Prompts are seeded token ids, so each engine gets the same."""

import random
from dataclasses import dataclass, field, replace
from typing import Any, Self

STANDARD = ("single", "prefill", "chat", "batch", "prefix", "agent", "long", "sampled")
EXTRA = ("chat-sampled", "chat-grammar", "streams-256", "streams")

_TOKEN_IDS = range(1000, 30000)  # Ordinary tokens in every measured vocabulary.
_TICKET = {
    "id": {"type": "integer", "minimum": 1, "maximum": 999999},
    "opened": {"type": "string", "format": "date"},
    "priority": {"enum": ["low", "normal", "high", "urgent"]},
    "resolved": {"type": "boolean"},
    "summary": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 5},
}
# A hundred tickets outlast every budget, so these replies are as long as those without a grammar.
_TICKETS = {
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": _TICKET, "required": list(_TICKET), "additionalProperties": False},
}
_AS_MODEL_CARDS_ADVISE = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
_OPTIONS: dict[str, dict[str, Any]] = {
    "chat-sampled": {"temperature": 0.7, "top_p": 0.9},
    "chat-grammar": {"response_format": {"type": "json_schema", "json_schema": {"name": "all", "schema": _TICKETS}}},
}


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: list[tuple[list[int], int]]  # (prompt, tokens to generate)
    options: dict[str, Any] = field(default_factory=dict)  # More fields for each request.
    turns: int = 1  # So many requests in a row are a conversation, and each waits for the one before.
    models: tuple[str, ...] = ()  # Requests name these in turn, instead of the server's first.

    def shrunk(self, factor: int) -> Self:
        """Fewer and shorter requests, for trying things on a small machine."""
        kept = [request for index, request in enumerate(self.requests) if index // self.turns % factor == 0]
        return replace(self, requests=[(prompt[::factor], -(-count // factor)) for prompt, count in kept])


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return rng.choices(_TOKEN_IDS, k=length)


def workloads(seed: int = 0) -> dict[str, Workload]:
    rng = random.Random(seed)

    def prompt(length: int) -> list[int]:
        return random_prompt(rng, length)

    def mixed(count: int, inputs: tuple[int, int], outputs: tuple[int, int]) -> list[tuple[list[int], int]]:
        return [(prompt(rng.randint(*inputs)), rng.randint(*outputs)) for _ in range(count)]

    def conversations(count: int, turns: int) -> list[tuple[list[int], int]]:
        system = prompt(4000)
        histories = [system + prompt(3000 + 1000 * turns) for _ in range(count)]
        return [(history[: 8000 + 1000 * turn], 128) for history in histories for turn in range(turns)]

    # The peers were measured on exactly these draws, so anything new must be drawn after them.
    prefixes = [prompt(2048) for _ in range(8)]
    table = {
        "warmup": Workload(64, mixed(64, (16, 1024), (4, 32))),
        "single": Workload(1, [(prompt(1024), 1024)]),
        "prefill": Workload(1, [(prompt(4000), 1) for _ in range(9)]),
        "chat": Workload(32, mixed(96, (512, 1536), (128, 384))),
        "batch": Workload(256, mixed(256, (100, 1024), (100, 1024))),
        "prefix": Workload(64, [(rng.choice(prefixes) + prompt(64), 64) for _ in range(256)]),
        "agent": Workload(16, conversations(16, 6), turns=6),
        "long": Workload(1, [(prompt(32000), 256) for _ in range(2)]),
        "sampled": Workload(128, [(prompt(128), 1024) for _ in range(128)], _AS_MODEL_CARDS_ADVISE),
    }
    for name, options in _OPTIONS.items():
        # Chat's lengths with new tokens, or the prefix cache would answer them.
        table[name] = Workload(32, [(prompt(len(old)), count) for old, count in table["chat"].requests], options)
    table["streams-256"] = Workload(256, mixed(256, (32, 128), (32, 128)))  # A tenth of `streams`, to compare with.
    table["streams"] = Workload(2560, mixed(2560, (32, 128), (32, 128)))
    return table
