"""Server-sent events with a name, as Anthropic's API and the Responses API send them."""

import orjson


def named_event(kind: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))
