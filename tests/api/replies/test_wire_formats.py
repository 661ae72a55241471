"""What holds for every family's format: reading it from any split, and the grammars that write it."""

import json
import random
import re
from functools import cache
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from aserve.api.grammar import GrammarSpec
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.tools import read_tool
from aserve.api.replies.parsers import Tool, ToolCallStart, ToolOptions, parse_arguments
from aserve.errors import RequestError
from tests.api.grammar.vocabulary import Vocabulary
from tests.api.replies.families import FAMILIES
from tests.api.replies.replies import join, parse


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid")
    number: int = Field(ge=0, le=99)
    tags: list[str] = []


class Save(BaseModel):
    model_config = ConfigDict(extra="forbid")
    code: str = Field("aa", pattern="^[a-z]{2}$")
    force: bool = False
    lines: list[Line] = []
    mode: Literal["1", "new"] = "new"
    note: str | None = None
    text: str


TOOLS = [Tool("save", Save.model_json_schema(), strict=True), Tool("clock")]
SAVE = ("save", {"force": True, "lines": [{"number": 7, "tags": ["a", "b"]}], "mode": "1", "text": "42"})
CLOCK = ("clock", {})
TEXTS = ["", "42", "null", " a\n\n  b\n", '{"a": "\\n"}', "if a < b: print('é')", "<b>x</b>"]

every_family = pytest.mark.parametrize("name", FAMILIES)


@cache
def vocabulary_of(name):
    return Vocabulary(markers=False, special=FAMILIES[name].special_tokens)


def spec_of(name, /, prompt="", grammar=None, **options):
    return FAMILIES[name].format.for_request(prompt, ToolOptions(TOOLS, **options), grammar)


def read(spec, text):
    """Parse the text whole and a character at a time, and decode the arguments."""
    reasoning, content, calls = whole = parse(spec, [text])
    assert parse(spec, text) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@every_family
def test_written_replies_are_read_back(name):
    family, spec = FAMILIES[name], spec_of(name)
    assert set(family.special_tokens) <= spec.kept_tokens
    assert read(spec, family.write("Hm.", "Hello.")) == ("Hm.", "Hello.", [])
    assert read(family.format.for_request(""), family.write("Hm.", "Hello.")) == ("Hm.", "Hello.", [])
    for text in TEXTS:
        calls = [("save", {"text": text}), CLOCK, SAVE][: family.most_calls]
        assert read(spec, family.write("Hm.", "I will look.", calls)) == ("Hm.", "I will look.", calls)
    assert read(spec, family.write(calls=[SAVE])) == ("", "", [SAVE])


@every_family
def test_damaged_replies_do_not_depend_on_the_split(name):
    family, spec, rng = FAMILIES[name], spec_of(name), random.Random(0)
    clean = family.write("Hm.", "Well.", [SAVE, CLOCK][: family.most_calls])
    noise = [*family.special_tokens, *"{}[]()\"':,\\ \n<`", "", "", ""]
    for _ in range(150):
        text = clean
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(text) + 1)
            text = text[:start] + rng.choice(noise) + text[start + rng.choice([0, 1, 9, 500]) :]
        cuts, is_cut = sorted(rng.choices(range(len(text) + 1), k=6)), rng.random() < 0.3
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = parse(spec, [text], is_cut)
        assert parse(spec, chunks, is_cut) == parse(spec, text, is_cut) == whole, text
        assert all(isinstance(parse_arguments(arguments), dict) for _, arguments in whole[2])


@every_family
def test_text_streams_and_a_cut_call_stays_incomplete(name):
    text = FAMILIES[name].write(calls=[("save", {"text": "half a sentence"})]).partition("nce")[0]
    parser = spec_of(name).make_parser()
    [(_, arguments)] = join(parser.feed(text))[2]
    assert arguments.endswith('"half a sente') and parser.finish(is_cut=True) == []
    assert parse_arguments(arguments) == {"text": "half a sente"}


@every_family
def test_a_call_to_an_undeclared_name_is_returned(name):
    calls = [("absent", {"count": 1}), ("missing", {})][: FAMILIES[name].most_calls]
    assert read(spec_of(name), FAMILIES[name].write(calls=calls)) == ("", "", calls)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "harmony"])
def test_calls_that_end_an_unclosed_thinking_block_are_returned(name):
    family, spec = FAMILIES[name], spec_of(name)
    opening, call = family.thought.partition("%s")[0], family.write_calls([SAVE])
    assert read(spec, f"{opening}Hm.\n{call}\n") == ("Hm.", "", [SAVE])
    assert read(spec, f"{opening}{call} No, rather {call}") == (f"{call} No, rather", "", [SAVE])
    assert read(spec, f"{opening}{call} or not") == (f"{call} or not", "", [])
    assert read(spec, family.write(call, "No.")) == (call, "No.", [])
    assert parse(spec, [opening + call], is_cut=True) == (call, "", [])


@every_family
def test_forced_calls_take_the_trained_spelling(name):
    family, grammar = FAMILIES[name], spec_of(name, choice="required").grammar
    good = [family.write(calls=[SAVE]), family.write("Hm.", calls=[CLOCK, SAVE][: family.most_calls])]
    wrong = [{}, {"txet": "a"}, {"mode": "old", "text": "a"}, {"lines": [{"number": 100}], "text": "a"}]
    bad = [family.write(content="Hi"), *(family.write(calls=[("save", arguments)]) for arguments in wrong)]
    assert [text for text in good + bad if vocabulary_of(name).accepts(grammar, text)] == good


@every_family
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    spec, rng = spec_of(name, name="save"), random.Random(0)
    for _ in range(6):
        _, content, [(_, arguments)] = parse(spec, [vocabulary_of(name).sample(spec.grammar, rng)])
        assert not content and Save.model_validate_json(arguments, strict=True)


@every_family
def test_strict_tools_bind_calls_that_the_model_chooses(name):
    family, grammar = FAMILIES[name], spec_of(name).grammar
    good = [
        family.write("Hm.", 'Hi, {"name": "Bob"}.'),
        family.write("Hm.", "I will look.", [SAVE]),
        family.write(calls=[("clock", {"zone": "utc"})]),
    ]
    bad = [family.write(content="Well.", calls=[call]) for call in (("save", {"txet": 5}), ("absent", {}))]
    assert [text for text in good + bad if vocabulary_of(name).accepts(grammar, text)] == good
    assert family.format.for_request("", ToolOptions([Tool("clock")])).grammar is None


@every_family
def test_a_custom_tools_regex_binds_its_input_in_every_format(name):
    pattern, rng = r'[ab]"\n[0-9]', random.Random(0)
    _, tool = read_tool(
        Fields({"type": "custom", "name": "save", "format": {"syntax": "regex", "definition": pattern}})
    )
    spec = FAMILIES[name].format.for_request("", ToolOptions([tool], name="save"))
    [(_, arguments)] = parse(spec, [vocabulary_of(name).sample(spec.grammar, rng)])[2]
    assert re.fullmatch(pattern, json.loads(arguments)["input"])


@every_family
def test_only_allowed_tools_can_be_called(name):
    texts = [FAMILIES[name].write(calls=[call]) for call in (CLOCK, SAVE)]
    for choice in ("auto", "required"):
        grammar = spec_of(name, choice=choice, allowed=["clock"]).grammar
        assert [text for text in texts if vocabulary_of(name).accepts(grammar, text)] == texts[:1]


@every_family
def test_a_response_format_binds_the_answer_and_leaves_tools_callable(name):
    family, grammar = FAMILIES[name], spec_of(name, grammar=GrammarSpec("json_object")).grammar
    good = [family.write("Hm.", "{}"), family.write(content="{}"), family.write("Hm.", calls=[CLOCK])]
    assert [text for text in [*good, family.write("Hm.", "Hi")] if vocabulary_of(name).accepts(grammar, text)] == good


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen-xml", "<function=save>\n<parameter=force>\nTrue\n</parameter>\n</function>", {"force": True}),
        ("qwen-xml", "<tool_call><function=save><parameter=note>None</parameter></function>", {"note": None}),
        ("qwen-xml", "<tool_call><function=save><parameter=note>12</parameter></function>", {"note": "12"}),
        ("qwen-xml", "<tool_call><function=save><parameter=force>maybe</parameter>", {"force": "maybe"}),
        ("qwen-xml", "<tool_call>\n<function=save>\n<parameter=text>\na\n</function>\n</tool_call>", {"text": "a"}),
        ("qwen-xml", '<function=save><parameter=code>"ab"</parameter></function>', {"code": "ab"}),
        ("glm45", "<tool_call>save<arg_key>code</arg_key><arg_value>ab</arg_value></tool_call>", {"code": "ab"}),
        ("gemma4", '<|tool_call>call:save{a: {<|"|>b c<|"|>:None}, d:"e"}', {"a": {"b c": None}, "d": "e"}),
        ("minicpm3", "<|tool_call_start|>save(from='it\\'s', to=(1, True))", {"from": "it's", "to": [1, True]}),
        ("harmony", ' to=functions.save<|channel|>commentary json<|message|>{"a": 1}<|call|>', {"a": 1}),
        ("harmony", "<|channel|>analysis to=save code<|message|>print(1)", {"input": "print(1)"}),
    ],
)
def test_variations_that_models_write(name, text, arguments):
    assert read(spec_of(name), text) == ("", "", [("save", arguments)])


def test_qwens_grammar_takes_pythons_constants_and_binds_a_call_without_its_outer_tag():
    call = FAMILIES["qwen-xml"].write_calls([("save", {"force": "%s", "text": "a"})]).removeprefix("<tool_call>")
    grammar = spec_of("qwen-xml").grammar
    assert [word for word in ("True", "true", "Yes") if vocabulary_of("qwen-xml").accepts(grammar, call % word)] == [
        "True",
        "true",
    ]


def test_kimis_ids_are_kept():
    pieces = spec_of("kimi").make_parser().feed(FAMILIES["kimi"].write(calls=[CLOCK, SAVE]))
    assert [p.id for p in pieces if isinstance(p, ToolCallStart)] == ["functions.clock:0", "functions.save:1"]


def test_a_prompt_may_open_or_close_the_thinking():
    assert read(spec_of("gemma4", "<|channel>thought\n"), "a<channel|>b") == ("a", "b", [])
    assert read(spec_of("gemma4", "<|channel>thought\n<channel|>"), "b") == ("", "b", [])
    harmony = FAMILIES["harmony"]
    assert read(harmony.format.for_request("<|channel|>final<|message|>a", continued="a"), " b") == ("", " b", [])
    unseparated = harmony.format.for_request("", separate_reasoning=False)
    assert read(unseparated, harmony.write("a", "b")) == ("", "<think>a</think>b", [])


@pytest.mark.parametrize("prompt", ["", "<|channel>thought\n<channel|>"], ids=["thinking", "not thinking"])
def test_gemmas_thinking_blocks_are_reasoning_wherever_they_come(prompt):
    family, spec = FAMILIES["gemma4"], spec_of("gemma4", prompt)
    empty, block, call = family.thought % "", family.thought % "Hm.", family.write_calls([CLOCK])
    assert {"<|channel>", "<channel|>"} <= spec.kept_tokens
    assert read(spec, f"{empty}Yes.") == ("", "Yes.", [])
    assert read(spec, f"{empty}\n{block}\nYes.") == ("Hm.", "Yes.", [])
    assert read(spec, f"Yes. {block}No.") == read(spec, f"Yes.{block} No.") == ("Hm.", "Yes. No.", [])
    assert read(spec, f"{call}{block}{call}") == ("Hm.", "", [CLOCK, CLOCK])
    assert read(spec, f"Yes.<|channel>thought\nHm.{call}") == ("Hm.", "Yes.", [CLOCK])
    assert read(spec, f"<|tool_call>{block}") == ("Hm.", "<|tool_call>", [])
    assert read(spec, "<channel|>Yes.<|channel> No.<channel|>") == ("", "Yes. No.", [])
    continued = family.format.for_request(prompt + "Yes.", continued="Yes.")
    assert read(continued, f" {block}No.") == read(continued, f"{block} No.") == ("Hm.", " No.", [])
    unseparated = family.format.for_request(prompt, separate_reasoning=False)
    assert read(unseparated, f" {block}Yes. {block}No.") == ("", f" {block}Yes. {block}No.", [])
    answer = json.dumps({"text": block})
    assert read(spec_of("gemma4", prompt, GrammarSpec("json_object")), answer) == ("", answer, [])


def test_a_strict_schema_that_a_format_cannot_spell_is_refused():
    tool = Tool("f", {"properties": {"a": {}}, "minProperties": 1}, strict=True)
    with pytest.raises(RequestError, match="strict tool 'f'"):
        FAMILIES["qwen-xml"].format.for_request("", ToolOptions([tool]))


def test_references_cannot_make_a_grammar_without_bounds():
    node = {"type": "object", "properties": {f"p{index}": {"$ref": "#"} for index in range(50)}}
    with pytest.raises(RequestError, match="limit"):
        FAMILIES["gemma4"].format.for_request("", ToolOptions([Tool("f", node)], "required"))
