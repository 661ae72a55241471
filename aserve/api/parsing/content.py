"""The text of a message's content, from the parts and blocks of every dialect. An image becomes a marker in it."""

from itertools import groupby

from aserve.api.images.sources import ImageSource
from aserve.api.parsing.fields import Fields, to_json
from aserve.errors import RequestError
from aserve.tokenization.image_parts import new_marker

Images = dict[str, ImageSource]
"""Those that have been read so far, by their markers."""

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
_IMAGES = ("image_url", "input_image", "image", "image_pil")
_MAX_DEPTH = 2  # A document holds text blocks, and is itself in a tool's result.


def read_text(holder: Fields, name: str, images: Images, depth: int = 0) -> str:
    """A string, a list of parts, or nothing."""
    content = holder.get(name, "")
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or depth > _MAX_DEPTH:
        raise holder.invalid(name, "a string or a list of parts")
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    texts = [part_text(Fields(part, f"{holder.path(name)}[{i}]"), images, depth) for i, part in enumerate(parts)]
    return join_parts(texts, images)


def join_parts(texts: list[str], images: Images) -> str:
    """Each text is on its own line. What stands around an image is left to the chat template."""
    if not images:
        return "\n".join(texts)
    runs = groupby(texts, key=images.__contains__)
    return "".join(("" if is_image else "\n").join(run) for is_image, run in runs)


def part_text(part: Fields, images: Images, depth: int = 0) -> str:
    kind = part.string("type", "text")
    if kind in _IMAGES:
        images[marker := new_marker()] = _image_source(part, kind)
        return marker
    if kind in _TEXT_KEYS:
        part.require(_TEXT_KEYS[kind])
        return part.string(_TEXT_KEYS[kind])
    if kind == "search_result":
        return _lines(part.string("title"), part.string("source"), read_text(part, "content", images, depth + 1))
    if kind == "document" and (source := part.child("source")).get("type") in ("text", "content"):
        text = read_text(source, source.resolve_alias("data", "content"), images, depth + 1)
        return _lines(part.string("title"), part.string("context"), text)
    if kind in _RECORDS or kind.endswith("_tool_result"):
        return as_record(part)
    raise RequestError(f"{part.path('type')} is {kind!r}, and aserve supports only text and images.")


def _image_source(part: Fields, kind: str) -> ImageSource:
    """In the spellings of OpenAI's two APIs, Anthropic's, transformers' and vLLM's. `detail` has no effect."""
    holder, name = part, part.resolve_alias("image_url", "source", "image", "image_pil", "url")
    if isinstance(part.get(name), dict):
        holder = part.child(name)
        name = holder.resolve_alias("url", "data")
    if (value := holder.get(name)) is None:
        raise RequestError(f"{part.path('type')} is {kind!r}, which needs a URL or data; aserve stores no files.")
    is_base64 = name == "data" and isinstance(value, str)
    return ImageSource(holder.path(name), f"data:;base64,{value}" if is_base64 else value)


def as_record(part: Fields) -> str:
    """Clients move `cache_control` from turn to turn, which would change the prompt."""
    return to_json(part.path("type"), {key: value for key, value in part.values.items() if key != "cache_control"})


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
