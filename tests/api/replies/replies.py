"""Replies as each family's models write them, and what a client makes of the parsed pieces."""

from aserve.api.replies.parsers import Content, Reasoning, ReplyFormat, ToolCallArguments, ToolCallStart
from tests.api.grammar.vocabulary import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEP

# For each spelling: its parser, and the opening, call, separator and closing.
SPELLINGS = {
    "hermes": ("hermes", "", '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>', "\n", ""),
    "llama3": ("llama3", "<|python_tag|>", '{"name": "%s", "parameters": %s}', "; ", ""),
    "mistral": ("mistral", "[TOOL_CALLS][", '{"name": "%s", "arguments": %s}', ", ", "]"),
    "mistral-name-first": ("mistral", "", "[TOOL_CALLS]%s[ARGS]%s", "", ""),
    "v3": ("deepseekv3", CALLS_BEGIN, f"{CALL_BEGIN}function{SEP}%s\n```json\n%s\n```{CALL_END}", "\n", CALLS_END),
    "v31": ("deepseekv31", CALLS_BEGIN, f"{CALL_BEGIN}%s{SEP}%s{CALL_END}", "", CALLS_END),
}


def reply_format(spelling):
    parser, _, call, _, _ = SPELLINGS[spelling]
    return ReplyFormat.choose(call, parser, "qwen3")


def write_calls(spelling, calls):
    _, opening, call, separator, closing = SPELLINGS[spelling]
    return opening + separator.join(call % pair for pair in calls) + closing


def join(pieces):
    """(reasoning, content, [(name, arguments)])"""
    texts, calls = {Reasoning: "", Content: ""}, []
    for piece in pieces:
        if isinstance(piece, ToolCallStart):
            assert piece.index == len(calls)
            calls.append((piece.name, ""))
            continue
        assert piece.text
        if isinstance(piece, ToolCallArguments):
            assert piece.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
        else:
            texts[type(piece)] += piece.text
    return texts[Reasoning], texts[Content], calls


def parse(spec, chunks, is_cut=False):
    parser = spec.make_parser()
    result = join([piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(is_cut))
    assert parser.calls == len(result[2])
    return result
