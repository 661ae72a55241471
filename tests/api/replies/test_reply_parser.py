import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.api.replies.parsers import ReplyFormat, Tool, ToolOptions
from tests.api.grammar.vocabulary import DEEPSEEK_MARKERS
from tests.api.replies.replies import SPELLINGS, join, parse, reply_format, write_calls

USE = ToolOptions([Tool("get"), Tool("get_time")])
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
FRAGMENTS = [
    *MARKERS,
    *DEEPSEEK_MARKERS,
    *'{}[]":,;\\ \n<a1é',
    *["[CALL_ID]", "```json", "```", "function", "get", '"get"', '"name":', '"arguments":', "null", "<tool"],
]
every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
values = st.recursive(
    st.none() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5) | fragments,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(fragments, inner, max_size=2),
    max_leaves=4,
)
arguments = st.builds(
    json.dumps,
    st.dictionaries(st.text(max_size=3), values, max_size=2),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 2]),
)
call_lists = st.lists(st.tuples(st.sampled_from(["get", "get_time"]), arguments), min_size=1, max_size=3)


def split(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def read(spelling, text, use=USE, prompt="", **options):
    """Parse the text whole and a character at a time."""
    spec = reply_format(spelling).for_request(prompt, use, **options)
    assert parse(spec, [text]) == parse(spec, text)
    return parse(spec, [text])


@every_spelling
@settings(deadline=None, max_examples=40)
@given(calls=call_lists, data=st.data())
def test_written_calls_are_read_back_from_any_split(spelling, calls, data):
    text = "<think>\nHm.\n</think>\n\nLet me see.\n\n" + write_calls(spelling, calls) + "\n"
    spec = reply_format(spelling).for_request("", USE)
    assert parse(spec, split(data, text)) == read(spelling, text) == ("Hm.", "Let me see.", calls)


@every_spelling
@settings(deadline=None, max_examples=100)
@given(noise=st.lists(fragments, min_size=4, max_size=4), prompt=st.sampled_from(["", "<think>"]), data=st.data())
def test_damaged_replies_do_not_depend_on_the_split(spelling, noise, prompt, data):
    parts = split(data, write_calls(spelling, [("get", '{"a": [1]}'), ("get_time", "{}")]))
    text = noise[0] + "".join(part + data.draw(st.sampled_from(["", "", *noise])) for part in parts)
    spec = reply_format(spelling).for_request(prompt, USE)
    whole = parse(spec, [text])
    assert parse(spec, split(data, text)) == parse(spec, text) == whole


@every_spelling
@settings(deadline=None, max_examples=50)
@given(before=fragments, after=fragments)
def test_without_tools_no_text_is_lost(spelling, before, after):
    text = before + write_calls(spelling, [("get", "{}")]) + after
    assert read(spelling, text, ToolOptions(), prompt="</think>") == ("", text, [])


@every_spelling
@pytest.mark.parametrize("text", ["{}", '{"a": {"b": {}}}', '{"n": 12}', '{"s": "}\\"</tool_call>\\\\"}'])
def test_arguments_come_back_as_written(spelling, text):
    assert read(spelling, write_calls(spelling, [("get", text)])) == ("", "", [("get", text)])


@every_spelling
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"s": "one\ntwo\tthree"}', {"s": "one\ntwo\tthree"}),
        (r'{"s": "C:\dir\users, it\'s \d+"}', {"s": r"C:\dir\users, it's \d+"}),
        ('{"s": "say "hi" now"}', {"s": 'say "hi" now'}),
        ('{"a": [1, 2,], "b": 3,}', {"a": [1, 2], "b": 3}),
        ('{"a": 1\n"b": [2}', {"a": 1, "b": [2]}),
        ("{'a': True, b: None, 'c': 'd'}", {"a": True, "b": None, "c": "d"}),
    ],
)
def test_damaged_arguments_are_repaired(spelling, written, meant):
    _, content, [(_, arguments)] = read(spelling, write_calls(spelling, [("get", written)]))
    assert (content, json.loads(arguments)) == ("", meant)


def test_arguments_nested_without_end_do_not_raise():
    assert read("hermes", '<tool_call>{"name": "get", "arguments": {"a": ' + "[" * 2000)[2][0][0] == "get"


@every_spelling
def test_arguments_stream_and_survive_a_cut(spelling):
    text = write_calls(spelling, [("get", '{"city": "Paris"}')])
    parser = reply_format(spelling).for_request("", USE).make_parser()
    assert join(parser.feed(text[: text.index("ris")])) == ("", "", [("get", '{"city": "Pa')])
    assert parser.finish(is_cut=True) == []


@every_spelling
def test_a_cut_before_the_arguments_leaves_content(spelling):
    text = write_calls(spelling, [("get_time", "{}")]).partition("_time")[0]
    assert read(spelling, text) == ("", text, [])


@every_spelling
def test_tool_choice_none_and_single_calls(spelling):
    text = write_calls(spelling, [("get", "{}"), ("get_time", "{}")])
    assert read(spelling, text, ToolOptions(USE.tools, "none")) == ("", text, [])
    assert read(spelling, text, ToolOptions(USE.tools, parallel=False)) == ("", "", [("get", "{}")])


@pytest.mark.parametrize(
    ("spelling", "text", "content", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "get"}</tool_call>', "", '{"a":1}'),
        ("hermes", '<tool_call>{"name": "get", "arguments": "{\\"a\\":1}"}</tool_call>', "", '{"a":1}'),
        ("hermes", '<tool_call>{"name": "get"}</tool_call>', "", "{}"),
        ("hermes", '<tool_call>{"name": "get", "arguments": null}', "", "{}"),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a":1}\n</tool_call>\nDone.', "Done.", '{"a":1}'),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a":1</tool_call>', "", '{"a":1}'),
        ("hermes", 'Use <tool_call> so: <tool_call>{"name":"get","arguments":{}}', "Use <tool_call> so:", "{}"),
        ("llama3", '\n{"type": "function", "name": "get", "parameters": {"a":1}}', "", '{"a":1}'),
        ("mistral", '[TOOL_CALLS] [{"name": "get", "arguments": {}, "id": "abcdefghi"}]', "", "{}"),
        ("mistral", "[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{}", "", "{}"),
    ],
)
def test_variations_that_models_write(spelling, text, content, arguments):
    assert read(spelling, text) == ("", content, [("get", arguments)])


@pytest.mark.parametrize(
    ("spelling", "text"),
    [
        ("hermes", " a < b <tool_ \n"),
        ("hermes", "<tool_call>get()</tool_call>"),
        ("hermes", '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["get"], "arguments": {}}</tool_call>'),
        ("hermes", '{"name": "get", "arguments": {}}'),
        ("llama3", '{"name": "get"}'),
        ("llama3", '{"name": "get", "age": 3}'),
        ("llama3", 'Write {"name": "get", "parameters": {}} to call it.'),
        ("mistral", "[TOOL_CALLS] get {}"),
    ],
)
def test_text_that_only_looks_like_a_call_is_content(spelling, text):
    assert read(spelling, text) == ("", text, [])


def test_a_json_answer_is_not_held_back():
    parser = reply_format("llama3").for_request("", USE).make_parser()
    assert join(parser.feed('{"age": 3')) == ("", '{"age": 3', [])


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", " no <think>a</think>", "", " no <think>a</think>"),
        ("assistant\n<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("assistant\n<think>\n", "<think>a</think>b", "a", "b"),
        ("<think>\n\n</think>\n\n", "<think>a", "", "<think>a"),
        ("user: <think>\nassistant:", "a", "", "a"),
        ("", '<think><tool_call>{"name":"get"}</think>', '<tool_call>{"name":"get"}', ""),
    ],
)
def test_reasoning(prompt, text, reasoning, content):
    assert read("hermes", text, prompt=prompt) == (reasoning, content, [])


def test_reasoning_can_stay_in_the_content():
    text = "<think>\na\n</think>\n\n" + write_calls("hermes", [("get", "{}")])
    assert read("hermes", text, separate_reasoning=False) == ("", "<think>\na\n</think>", [("get", "{}")])


def test_a_continued_turn_keeps_its_place():
    assert read("hermes", "b</think>c", continued="<think>a") == ("b", "c", [])
    assert read("hermes", " c", continued="<think>a</think>b") == ("", " c", [])


def test_some_models_think_unasked():
    assert parse(ReplyFormat.choose("", None, "deepseek-r1").for_request("assistant:"), "a</think>b") == ("a", "b", [])


def test_a_model_without_formats_passes_text_through():
    assert parse(ReplyFormat.choose("").for_request("", USE), "<think> a ") == ("", "<think> a ", [])
