"""The text of a message's content, from the parts and blocks of every dialect."""

from aserve.api.parsing.fields import Fields, to_json
from aserve.errors import RequestError

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}
# Records of what another provider's hosted tools did. The model reads them as JSON.
_RECORDS = ("tool_reference", "server_tool_use", "mcp_tool_use", "container_upload", "browser_state")
_MAX_DEPTH = 2  # A document holds text blocks, and is itself in a tool's result.


def read_text(holder: Fields, name: str, depth: int = 0) -> str:
    """A string, a list of parts, or nothing."""
    content = holder.get(name, "")
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or depth > _MAX_DEPTH:
        raise holder.invalid(name, "a string or a list of parts")
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return "\n".join(part_text(Fields(part, f"{holder.path(name)}[{i}]"), depth) for i, part in enumerate(parts))


def part_text(part: Fields, depth: int = 0) -> str:
    kind = part.string("type", "text")
    if kind in _TEXT_KEYS:
        part.require(_TEXT_KEYS[kind])
        return part.string(_TEXT_KEYS[kind])
    if kind == "search_result":
        return _lines(part.string("title"), part.string("source"), read_text(part, "content", depth + 1))
    if kind == "document" and (source := part.child("source")).get("type") in ("text", "content"):
        text = read_text(source, source.resolve_alias("data", "content"), depth + 1)
        return _lines(part.string("title"), part.string("context"), text)
    if kind in _RECORDS or kind.endswith("_tool_result"):
        return as_record(part)
    raise RequestError(f"{part.path('type')} is {kind!r}, and aserve supports only text.")


def as_record(part: Fields) -> str:
    """Clients move `cache_control` from turn to turn, which would change the prompt."""
    return to_json(part.path("type"), {key: value for key, value in part.values.items() if key != "cache_control"})


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
