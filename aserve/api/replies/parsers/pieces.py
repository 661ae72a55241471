"""What a reply is made of. No piece has empty text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    """`index` counts calls from 0."""

    index: int
    name: str
    id: str | None = None  # Only where the model writes ids that it expects to see again.


@dataclass(frozen=True, slots=True)
class ToolCallArguments:
    """More of the latest call's JSON object. Every call gets some, `{}` if the model wrote none."""

    index: int
    text: str


Piece = Reasoning | Content | ToolCallStart | ToolCallArguments
