"""Builds a response's output items from the spans of a reply, along with the events that tell of each step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aserve.api.replies.chat_turn import Span

Item = dict[str, Any]
Event = tuple[str, dict[str, Any]]  # Its name after `response.`, and its fields.


class _Kind(NamedTuple):
    type: str
    id_prefix: str
    event: str  # The name of its `delta` and `done` events. For text, also the type of its one content part.
    key: str  # Of its text.


_KINDS = {
    "reasoning": _Kind("reasoning", "rs", "reasoning_text", "text"),
    "content": _Kind("message", "msg", "output_text", "text"),
    "tool_call": _Kind("function_call", "fc", "function_call_arguments", "arguments"),
}
_CUSTOM = _Kind("custom_tool_call", "ctc", "custom_tool_call_input", "input")


def response_id_of(item_id: str) -> str:
    """An item's id names its response, so that an `item_reference` needs no index."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class OutputBuilder:
    def __init__(self, response_id: str, namespaces: Mapping[str, tuple[str, str]]) -> None:
        self.items: list[Item] = []  # Those that are done.
        self._digits = response_id.removeprefix("resp_")
        self._namespaces = namespaces
        self._open: Span | None = None  # The first span of the item that is under way.
        self._texts: list[str] = []

    def add(self, span: Span) -> list[Event]:
        events = []
        if not self._open or span.name or span.kind != self._open.kind:
            events += self.close("completed")
            self._open = span
            item = self._item(span, "", "in_progress")
            if "content" in item:
                events.append(self._item_event("output_item.added", {**item, "content": []}))
                events.append(self._event(span, "content_part.added", part=item["content"][0]))
            else:
                events.append(self._item_event("output_item.added", item))
        if span.text:
            self._texts.append(span.text)
            events.append(self._event(self._open, f"{_kind(self._open).event}.delta", delta=span.text))
        return events

    def close(self, status: str) -> list[Event]:
        """End the item that is under way, if one is."""
        if not (span := self._open):
            return []
        kind, text = _kind(span), "".join(self._texts)
        item = self._item(span, text, status)
        name = {"name": item["name"]} if span.name else {}
        events = [self._event(span, f"{kind.event}.done", **{kind.key: text}, **name)]
        if "content" in item:
            events.append(self._event(span, "content_part.done", part=item["content"][0]))
        events.append(self._item_event("output_item.done", item))
        self.items.append(item)
        self._open, self._texts = None, []
        return events

    def _item(self, span: Span, text: str, status: str) -> Item:
        kind = _kind(span)
        item = {"id": self._item_id(span), "type": kind.type, "status": status}
        if span.kind == "reasoning":
            return {**item, "summary": [], "content": [{"type": kind.event, "text": text}]}
        if span.kind == "content":
            part = {"type": kind.event, "text": text, "annotations": [], "logprobs": []}
            return {**item, "role": "assistant", "content": [part]}
        namespace, name = self._namespaces.get(str(span.name), (None, span.name))
        call = {**item, "call_id": span.call_id, "name": name, kind.key: text}
        return {**call, "namespace": namespace} if namespace else call

    def _item_id(self, span: Span) -> str:
        return f"{_kind(span).id_prefix}_{self._digits}_{len(self.items)}"

    def _item_event(self, name: str, item: Item) -> Event:
        return name, {"output_index": len(self.items), "item": item}

    def _event(self, span: Span, event: str, /, **fields: object) -> Event:
        fields |= {"item_id": self._item_id(span), "output_index": len(self.items)}
        if span.kind != "tool_call":
            fields["content_index"] = 0
        if event.startswith("output_text"):
            fields["logprobs"] = []
        return event, fields


def _kind(span: Span) -> _Kind:
    return _CUSTOM if span.is_custom else _KINDS[span.kind]
