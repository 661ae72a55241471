"""Images in a conversation. Each is a marker in a message's text, so every rewrite keeps it in its place."""

import os
import re
from collections.abc import Container
from typing import Any, NamedTuple

from aserve.tokenization.conversation import Conversation, Message
from aserve.tokenization.rewrites import pair_results

_MARKER = re.compile("(\ufdd0[0-9a-f]{16}\ufdd1)")  # Unicode keeps these two characters for a program's own use.


class ImageText(NamedTuple):
    placeholder: str
    inline: str  # The placeholder with whatever the model's template puts around it.


def new_marker() -> str:
    """It is random, so no client can type one."""
    return f"\ufdd0{os.urandom(8).hex()}\ufdd1"


def markers_in(conversation: Conversation) -> list[str]:
    """In the order in which a template gets them."""
    messages = pair_results(conversation.messages) if conversation.images else []
    return [found for m in messages for found in _MARKER.findall(m["content"]) if found in conversation.images]


def with_parts(message: Message, markers: Container[str]) -> Message:
    """A message that holds images gets a list of parts, as in transformers."""
    pieces = _MARKER.split(message["content"] or "")
    if not any(piece in markers for piece in pieces):
        return message
    parts: list[dict[str, Any]] = [
        {"type": "image"} if piece in markers else {"type": "text", "text": piece} for piece in pieces if piece
    ]
    return {**message, "content": parts}


def with_inline_images(message: Message, markers: Container[str], text: str) -> Message:
    if not message["content"]:
        return message
    return {
        **message,
        "content": _MARKER.sub(lambda found: text if found[0] in markers else found[0], message["content"]),
    }
