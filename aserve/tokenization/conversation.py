"""The one conversation model behind the chat dialects: messages and tools in the form that chat templates take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""Has `role` and a text in `content`; perhaps `reasoning_content`, `tool_calls`, `tool_call_id` and `name`."""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # Unless the final message is continued.
    # By the marker that holds its place in a message's text, what the API knows of each image.
    images: Mapping[str, Any] = field(default_factory=dict)


def tool_call(call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def merged(messages: list[Message], separator: str = "\n\n") -> Message:
    """One message that holds all the text and calls of several, under the first one's role."""
    message = {**messages[0], "content": separator.join(filter(None, (m["content"] for m in messages)))}
    if reasoning := separator.join(filter(None, (m.get("reasoning_content") for m in messages))):
        message["reasoning_content"] = reasoning
    if calls := [call for m in messages for call in m.get("tool_calls", ())]:  # Templates test for the key.
        message["tool_calls"] = calls
    return message
