"""Turns the items and tools of a Responses request into a chat's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from aserve.api.parsing.content import Images, as_record, read_text
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.messages import read_call
from aserve.api.parsing.tools import MAX_TOOLS, TOOL_TYPES, DeclaredTool, in_namespace, read_name, read_tool
from aserve.errors import RequestError
from aserve.tokenization.conversation import Message, merged, tool_result

_MAX_NAMESPACE_CHARS = 256  # The name of each of its tools repeats it.
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
# Unlike hosted tools, these are the client's to run. Only OpenAI's models know their schemas.
_BUILT_IN_TOOLS = ("apply_patch", "computer", "computer_use_preview", "local_shell", "shell")
_WITHOUT_TEXT = ("compaction", "image_generation_call", "computer_call_output")


def read_messages(items: list[Fields], images: Images) -> list[Message]:
    """Neighbouring reasoning, text and calls are one turn of the assistant."""
    messages: list[Message] = []
    read = (_read_item(item, images) for item in items)
    for role, run in groupby(filter(None, read), key=lambda message: message["role"]):
        turn = list(run)
        messages += [merged(turn, "\n")] if role == "assistant" else turn
    return messages


def read_tools(body: Fields, items: list[Fields]) -> tuple[list[DeclaredTool], dict[str, tuple[str, str]]]:
    """The tools, without the hosted ones; and for those that were in a namespace, that and their own name."""
    tools, namespaces = [], {}
    for holder in (body, *(item for item in items if item.get("type") in _ITEMS_WITH_TOOLS)):
        for given in holder.children("tools", MAX_TOOLS):
            if given.get("type", "function") in TOOL_TYPES:
                tools.append(read_tool(given))
            elif given.get("type") == "namespace":
                for name, declared in _read_namespace(given):
                    tools.append(declared)
                    namespaces[declared.tool.name] = (read_name(given), name)
            elif given.get("type") in _BUILT_IN_TOOLS:
                raise given.invalid("type", "function, custom, namespace or that of a hosted tool")
            if len(tools) > MAX_TOOLS:
                raise RequestError(f"tools has more than the limit of {MAX_TOOLS} entries.")
    return tools, namespaces


def _read_namespace(given: Fields) -> Iterator[tuple[str, DeclaredTool]]:
    """Each tool's own name, and the tool as the model sees it. The first one's description begins with the group's."""
    namespace, introduction = read_name(given), given.string("description")
    if len(namespace) > _MAX_NAMESPACE_CHARS:
        raise given.invalid("name", f"at most {_MAX_NAMESPACE_CHARS} characters long")
    for function, tool in map(read_tool, given.children("tools", MAX_TOOLS)):
        name = in_namespace(namespace, tool.name)
        description = "\n".join(filter(None, (introduction, function.get("description"))))
        yield tool.name, DeclaredTool({**function, "name": name, "description": description}, replace(tool, name=name))
        introduction = None


def _read_item(item: Fields, images: Images) -> Message | None:
    kind = item.string("type", "message")
    match kind:
        case "message":
            item.require("content")
            role = item.choice("role", ("system", "developer", "user", "assistant"))
            return {"role": role, "content": read_text(item, "content", images)}
        case "reasoning":
            reasoning = read_text(item, "content", images) or read_text(item, "summary", images)
            return {"role": "assistant", "content": "", "reasoning_content": reasoning} if reasoning else None
        case "function_call" | "custom_tool_call":
            call = read_call(item.string("call_id", ""), item, is_custom=kind == "custom_tool_call")
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            return tool_result(item.string("call_id", ""), read_text(item, "output", images))
        case "additional_tools":
            return None
    if kind in _WITHOUT_TEXT:
        raise RequestError(f"{item.path('type')} is {kind!r}, which aserve does not support.")
    # What is left records a hosted tool's work, in a history that began with another provider.
    return {"role": "assistant" if kind.endswith("_call") else "user", "content": as_record(item)}
