"""How each family of models marks its reasoning, and how a chat template gives that away."""

from dataclasses import dataclass, replace
from typing import Literal

from aserve.api.grammar import nodes

Thinking = Literal["none", "optional", "open"]
"""Whether a reply has no thinking block, may open one, or starts inside one."""


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    start: str
    end: str
    is_always_open: bool = False  # The model starts inside the block even where its template does not open it.
    may_recur: bool = False  # The model may open a block anywhere in its reply, even with thinking turned off.

    # Only harmony has these, since it puts each part of a reply in a message with a header.
    after_end: str = ""  # What begins the next message.
    next_channels: tuple[str, ...] = ("",)  # How that message may go on, if it is not to be more reasoning.
    answer_header: str = ""

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        """`continued` is the text of the assistant's turn that the prompt leaves open, if it leaves one."""
        if continued:
            return "open" if continued.rfind(self.start) > continued.rfind(self.end) else "none"
        ending = prompt[-64:].rstrip()  # Only the prompt's end counts: the messages may hold these markers too.
        if ending.endswith(self.answer_header or self.end):
            return "none"
        return "open" if ending.endswith(self.start) or self.is_always_open else "optional"

    def grammar(self, thinking: Thinking) -> nodes.Node:
        thought = nodes.tag("" if thinking == "open" else self.start, nodes.ANY_TEXT, self.end)
        block = nodes.sequence(thought, nodes.literal(self.after_end) if self.after_end else nodes.regex(r"\n{0,2}"))
        return block if thinking == "open" else nodes.optional(block)

    @property
    def tokens(self) -> tuple[str, ...]:
        """The markers that a tokenizer may count as special. Gemma's start is one, followed by a word."""
        return self.start.removesuffix("thought"), self.end

    @property
    def closings(self) -> tuple[str, ...]:
        """The texts, one of which is forced when a thinking budget is spent."""
        return tuple(self.end + self.after_end + channel for channel in self.next_channels)


THINK = ReasoningFormat("<think>", "</think>")
HARMONY_CHANNELS = ReasoningFormat(
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    after_end="<|start|>assistant",
    next_channels=("<|channel|>final", "<|channel|>commentary"),
    answer_header="<|channel|>final<|message|>",
)

REASONING_FORMATS = {
    "qwen3": THINK,
    "qwen3-thinking": replace(THINK, is_always_open=True),
    "deepseek-r1": replace(THINK, is_always_open=True),
    "deepseek-v3": THINK,
    "glm45": THINK,
    "kimi_k2": THINK,
    "minimax": THINK,
    "minimax-m2": THINK,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", may_recur=True),
    "gpt-oss": HARMONY_CHANNELS,
    "openai_gptoss": HARMONY_CHANNELS,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "minicpm3": ReasoningFormat("<|thought_start|>", "<|thought_end|>"),
}


def detect_reasoning_parser(template: str) -> str | None:
    signs = {
        "gpt-oss": "<|channel|>final<|message|>",
        "gemma4": "<channel|>",
        "mistral": "[THINK]",
        "minicpm3": "<|thought_start|>",
    }
    if found := next((name for name, sign in signs.items() if sign in template), None):
        return found
    if THINK.start not in template and THINK.end not in template:
        return None
    return "deepseek-v3" if "<\uff5cAssistant\uff5c>" in template else "qwen3"
