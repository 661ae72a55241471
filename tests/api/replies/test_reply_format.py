import json
import random
import re

import pytest

from aserve.api.grammar import GrammarSpec
from aserve.api.replies.parsers import ReplyFormat, Tool, ToolOptions
from aserve.errors import RequestError, StartError
from tests.api.grammar.vocabulary import CALL_BEGIN, SEP, Vocabulary
from tests.api.replies.replies import SPELLINGS, parse, reply_format, write_calls

CITY = {"$defs": {"c": {"type": "string"}}, "properties": {"city": {"$ref": "#/$defs/c"}}, "required": ["city"]}
TOOLS = [Tool("get", CITY), Tool("get_time")]
CALLS = [("get", '{"city": "Oslo"}'), ("get_time", "{}")]


@pytest.fixture(scope="module", params=[True, False], ids=["marker-tokens", "spelled-markers"])
def vocabulary(request):
    return Vocabulary(markers=request.param)


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        (None, None, None),
        ("<|im_start|>", None, None),
        ("<tool_call>", "qwen", None),
        ("<tool_call> <think></think>", "qwen", "qwen3"),
        ("<tool_call><function=<think>", "qwen3_coder", "qwen3"),
        ("<tool_call></arg_key>\n<arg_value><arg_key>", "glm45", None),
        ("<tool_call><arg_key></arg_key><arg_value>", "glm47", None),
        ("<minimax:tool_call></think>", "minimax-m2", "qwen3"),
        ("<|tool_calls_section_begin|>", "kimi_k2", None),
        ("<|tool_call>call:<channel|>", "gemma4", "gemma4"),
        ("<|channel|>final<|message|>", "gpt-oss", "gpt-oss"),
        ("<|thought_start|><|tool_call_start|>```python", "minicpm3", "minicpm3"),
        ("[TOOL_CALLS][THINK]", "mistral", "mistral"),
        ("<|start_header_id|>ipython", "llama3", None),
        ("<|start_header_id|>", None, None),
        ("[TOOL_CALLS]", "mistral", None),
        (f"{CALL_BEGIN}{SEP}```json", "deepseekv3", None),
        (f"<\uff5cAssistant\uff5c></think>{CALL_BEGIN}{SEP}", "deepseekv31", "deepseek-v3"),
    ],
)
def test_formats_are_detected(template, tools, reasoning):
    chosen = ReplyFormat.choose(template, "auto")
    assert (chosen.tool_call_parser, chosen.reasoning_parser) == (tools, reasoning)


def test_flags_override_the_template():
    chosen = ReplyFormat.choose("<tool_call><think>", "llama3", "none")
    assert (chosen.tool_call_parser, chosen.reasoning_parser) == ("llama3", None)
    with pytest.raises(StartError, match=r"--tool-call-parser.*'pythonic'"):
        ReplyFormat.choose("", "pythonic")


@pytest.mark.parametrize(
    ("sglang", "vllm"),
    [
        (("llama3", "deepseek-r1"), ("llama3_json", "deepseek_r1")),
        (("qwen3_coder", "qwen3"), ("qwen3_xml", "qwen3")),
        (("gpt-oss", "gpt-oss"), ("openai", "openai_gptoss")),
        (("glm", "glm45"), ("glm45", "glm45")),
        (("minimax-m2", "minimax"), ("minimax_m2", "minimax_m2")),
    ],
)
def test_parsers_answer_to_both_servers_names(sglang, vllm):
    first, second = ReplyFormat.choose("", *sglang), ReplyFormat.choose("", *vllm)
    assert (first.tool_format, first.reasoning_format) == (second.tool_format, second.reasoning_format)


def test_harmony_cannot_be_mixed_with_another_format():
    with pytest.raises(StartError, match="cannot be combined"):
        ReplyFormat.choose("", "hermes", "gpt-oss")


def test_call_ids_suit_the_template():
    assert re.fullmatch("call_[0-9a-f]{24}", reply_format("hermes").new_call_id())
    assert re.fullmatch("[0-9a-zA-Z]{9}", reply_format("mistral").new_call_id())


def test_markers_are_kept_only_where_they_are_parsed():
    llama = ReplyFormat.choose("", "llama3")
    assert llama.for_request("", ToolOptions(TOOLS)).kept_tokens == {"<|python_tag|>"}
    assert not llama.for_request("").kept_tokens
    assert reply_format("llama3").for_request("").kept_tokens == {"<think>", "</think>"}


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (ToolOptions(TOOLS, name="absent"), "absent"),
        (ToolOptions([], "required"), "no tools"),
        (ToolOptions([Tool("f", {"type": "string"})], "required"), "type object"),
    ],
)
def test_impossible_choices_are_refused(use, cause):
    with pytest.raises(RequestError, match=cause):
        reply_format("hermes").for_request("", use)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_forced_calls_take_the_trained_spelling(vocabulary, spelling):
    texts = [write_calls(spelling, calls) for calls in (CALLS, CALLS[:1], CALLS[1:], [("get", "{}")])] + ["Hi", ""]

    def accepted(**use):
        grammar = reply_format(spelling).for_request("", ToolOptions(TOOLS, **use)).grammar
        return [text for text in texts if vocabulary.accepts(grammar, text)]

    assert accepted(choice="required") == texts[:3]
    assert accepted(choice="required", parallel=False) == texts[1:3]
    assert accepted(name="get") == texts[1:2]


@pytest.mark.parametrize("spelling", [*SPELLINGS, None])
def test_whatever_the_grammar_allows_parses_as_calls(vocabulary, spelling):
    spec = (reply_format(spelling) if spelling else ReplyFormat.choose("")).for_request(
        "</think>", ToolOptions(TOOLS, "required")
    )
    rng = random.Random(0)
    for _ in range(15):
        reasoning, content, calls = parse(spec, vocabulary.sample(spec.grammar, rng))
        assert calls and not reasoning and not content
        for name, arguments in calls:
            assert list(json.loads(arguments)) == {"get": ["city"], "get_time": []}[name]


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("", ["{}", "<think>\na {\n</think>\n\n{}"], ["a", "<think>{}", "<think></think>a"]),
        ("<think>\n", ["a</think>{}", "</think>\n{}"], ["{}", "a</think>b</think>{}"]),
        ("<think></think>", ["{}"], ["<think></think>{}"]),
    ],
)
def test_a_grammar_follows_the_thinking_block(vocabulary, prompt, good, bad):
    grammar = reply_format("hermes").for_request(prompt, grammar=GrammarSpec("json_object")).grammar
    assert [text for text in good + bad if vocabulary.accepts(grammar, text)] == good


def test_a_grammar_may_describe_the_thinking_itself():
    grammar = GrammarSpec("regex", "a</think>b")
    assert reply_format("hermes").for_request("<think>", grammar=grammar).grammar == grammar


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_tools_stay_callable_beside_a_response_format(vocabulary, spelling):
    grammar = reply_format(spelling).for_request("", ToolOptions(TOOLS), GrammarSpec("json_object")).grammar
    good = ['{"name": 1}', "<think>a</think>\n\n" + write_calls(spelling, CALLS)]
    assert [text for text in [*good, "Hi"] if vocabulary.accepts(grammar, text)] == good
