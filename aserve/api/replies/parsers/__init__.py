"""Splits a chat reply into reasoning, content and tool calls as it streams, and forces calls through a grammar.

    reply_format = ReplyFormat.choose(template_text, tool_call_parser, reasoning_parser)  # Once per model.
    spec = reply_format.for_request(prompt, ToolOptions(tools, "required"), grammar)      # Once per request.
    parser = spec.make_parser()                                                           # Once per sample.
    pieces = parser.feed(text) ... parser.finish()

Generate under `spec.grammar`, and leave `spec.kept_tokens` in the decoded text even when special tokens are skipped.
Joined, the pieces are the same however the text was split.
"""

from aserve.api.replies.parsers.arguments import parse_arguments
from aserve.api.replies.parsers.pieces import Content, Piece, Reasoning, ToolCallArguments, ToolCallStart
from aserve.api.replies.parsers.reply_format import ReplyFormat, ReplySpec
from aserve.api.replies.parsers.reply_parser import ReplyParser
from aserve.api.replies.parsers.tools import Tool, ToolOptions

__all__ = [
    "Content",
    "Piece",
    "Reasoning",
    "ReplyFormat",
    "ReplyParser",
    "ReplySpec",
    "Tool",
    "ToolCallArguments",
    "ToolCallStart",
    "ToolOptions",
    "parse_arguments",
]
