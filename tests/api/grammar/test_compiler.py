import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from aserve.api.grammar import MAX_GRAMMAR_CHARACTERS, GrammarCompiler, GrammarSpec
from aserve.api.grammar.deep_stack import run_on_deep_stack
from aserve.errors import EngineError, RequestError
from tests.api.grammar.vocabulary import Vocabulary

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
LONG_EBNF = {"type": "grammar", "grammar": 'root ::= "a" #' + "-" * 40_000}


def schema(value):
    return GrammarSpec("json_schema", json.dumps(value))


def structural(**fields):
    return GrammarSpec("structural_tag", json.dumps({"type": "structural_tag", **fields}))


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary()


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        (schema(POINT), ['{"x":1}', '{"x": -20}', '{\n  "x": 1\n}'], ["{}", '{"x":"1"}', '{"x":1', '{"x":1} ']),
        (schema({"$defs": {"p": POINT}, "type": "array", "items": {"$ref": "#/$defs/p"}}), ['[{"x":1}]'], ["[1]"]),
        (schema({"type": "string", "format": "password"}), ['"é😀"'], ["1"]),
        (schema({"enum": ["<|eot|>"]}), ['"<|eot|>"'], ['""']),
        (schema(True), ["1", "[]"], ["x"]),
        (GrammarSpec("json_object"), ["{}", '{"a": [1, {"b": null}]}'], ["[]", "1", ""]),
        (GrammarSpec("regex", r"^\d{2}/[a-c]+$"), ["12/abc"], ["1/a", "12/"]),
        (GrammarSpec("regex", "<think>a</think>"), ["<think>a</think>"], ["a"]),
        (GrammarSpec("ebnf", 'root ::= "(" root ")" | word\nword ::= [a-z]+'), ["((ab))", "a"], ["(a", ""]),
        (GrammarSpec("ebnf", 'start: "a" NUMBER\nNUMBER: /[0-9]+/'), ["a12"], ["a"]),
        (GrammarSpec("lark", 'start: "a"+'), ["aa"], ["b"]),
        (GrammarSpec("choice", json.dumps(["no", "not", 'é"😀\n', ""])), ["no", "not", 'é"😀\n', ""], ["n", "nono"]),
        (
            structural(structures=[{"begin": "<f=p>", "schema": POINT, "end": "</f>"}], triggers=["<f="]),
            ["text", 'a <f=p>{"x":1}</f> b <f=p>{"x":2}</f>'],
            ["a <f=q>", "<f=p>{}</f>", '<f=p>{"x":1}'],
        ),
        (
            structural(
                structures=[{"begin": "<tool_call>\n", "schema": POINT, "end": "\n</tool_call>"}],
                triggers=["<tool_call>"],
            ),
            ['a<tool_call>\n{"x":1}\n</tool_call>b'],
            ["a<tool_call>b"],
        ),
        (
            structural(
                format={
                    "type": "sequence",
                    "elements": [
                        {"type": "tag", "begin": "<a>", "content": {"type": "any_text"}, "end": "</a>"},
                        {
                            "type": "or",
                            "elements": [
                                {"type": "const_string", "value": "yes"},
                                {"type": "grammar", "grammar": "root ::= [0-9]"},
                            ],
                        },
                    ],
                }
            ),
            ["<a>b\nc</a>yes", "<a></a>1"],
            ["<a>b", "<a></a>no", "<a></a>b</a>yes"],
        ),
    ],
)
def test_each_kind_admits_its_language_only(vocabulary, spec, good, bad):
    assert [text for text in good + bad if vocabulary.accepts(spec, text)] == good


def test_random_walks_give_valid_json(vocabulary):
    rng = random.Random(0)
    for _ in range(20):
        assert isinstance(json.loads(vocabulary.sample(GrammarSpec("json_object"), rng)), dict)


@pytest.mark.parametrize("padding", [" ", "\n", "\t", "\n "])
def test_json_whitespace_is_bounded(vocabulary, padding):
    padded = {**POINT, "x-guidance": {"whitespace_pattern": r"\s+"}}
    assert not vocabulary.accepts(schema(padded), "{" + padding * 40 + '"x":1}')


@pytest.mark.parametrize("eos", [("</s>", "<|eot|>"), ("</s>", "ab")])
def test_every_eos_waits_for_the_end(eos):
    vocabulary = Vocabulary(eos=eos)
    compiled = vocabulary.compiler.compile(GrammarSpec("regex", "[a-z]{3,}"))
    position = compiled.start()
    for token in vocabulary.encode("xyz"):
        assert not vocabulary.allowed(position) & vocabulary.eos
        position.advance(token)
    assert vocabulary.allowed(position) >= vocabulary.eos


def test_a_finished_grammar_allows_only_eos(vocabulary):
    position = vocabulary.compiler.compile(GrammarSpec("regex", "x")).start()
    position.advance(*vocabulary.encode("x"))
    assert vocabulary.allowed(position) == vocabulary.eos


@pytest.mark.parametrize("spare_rows", [-1, 0, 100])
def test_masks_cover_only_tokens_that_model_and_tokenizer_share(spare_rows):
    vocabulary = Vocabulary(spare_rows=spare_rows)
    allowed = vocabulary.allowed(vocabulary.compiler.compile(GrammarSpec("regex", ".*")).start())
    last = vocabulary.backend.token_to_id("[last]")
    assert set(vocabulary.encode("az")) <= allowed
    assert max(allowed) <= last
    assert (last in allowed) == (spare_rows >= 0)


def test_a_forbidden_token_fails_that_position_alone(vocabulary):
    compiled = vocabulary.compiler.compile(GrammarSpec("regex", "[0-9]"))
    with pytest.raises(EngineError, match="grammar"):
        compiled.start().advance(*vocabulary.encode("x"))
    assert vocabulary.allowed(compiled.start()) == set(vocabulary.encode("0123456789"))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (GrammarSpec("json_schema", "{"), "Expecting"),
        (GrammarSpec("json_schema", "[" * 100_000), "recursion|Expecting"),
        (GrammarSpec("json_schema", '{"minimum": NaN}'), "Out of range"),
        (GrammarSpec("json_schema", '{"const": "\\ud800"}'), "escape"),
        (schema([]), "must be an object"),
        (schema({"type": "colour"}), "colour"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (schema({"$ref": "#/$defs/absent"}), "absent"),
        (GrammarSpec("regex", "(a"), "unclosed group"),
        (GrammarSpec("regex", "(?=a)"), "look-around"),
        (GrammarSpec("regex", "a" * (MAX_GRAMMAR_CHARACTERS + 1)), "limit"),
        (GrammarSpec("ebnf", "root ::= absent"), "absent"),
        (GrammarSpec("ebnf", LONG_EBNF["grammar"] * 2), "limit"),
        (structural(format={"type": "or", "elements": [LONG_EBNF] * 2}), "limit"),
        (GrammarSpec("lark", 'start: start "a"'), "no text can satisfy"),
        (GrammarSpec("choice", "[]"), "at least one string"),
        (GrammarSpec("choice", "[1]"), "at least one string"),
        (structural(), "structures"),
        (structural(format={"type": "colour"}), "colour"),
        (structural(structures=[{"begin": "a", "end": "b"}], triggers=["c"]), "triggers"),
    ],
)
def test_bad_grammars_are_refused_by_cause(vocabulary, spec, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        vocabulary.compiler.compile(spec)
    assert "\n" not in str(refusal.value)


def test_long_chains_of_references_do_not_overflow_the_stack(vocabulary):
    rules = "".join(f"r{index}: r{index + 1}\n" for index in range(4000))
    assert vocabulary.accepts(GrammarSpec("ebnf", f'start: r0\n{rules}r4000: "a"'), "a")
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(20_000)}
    with pytest.raises(EngineError, match="could not be followed"):  # The parser has limits of its own.
        vocabulary.accepts(schema({"$ref": "#/$defs/0", "$defs": {**links, "20000": POINT}}), '{"x":1}')


def test_a_slow_tokenizer_is_refused_only_when_a_grammar_needs_it():
    compiler = GrammarCompiler(object(), 10, [1])
    with pytest.raises(RequestError, match="fast tokenizer"):
        compiler.compile(GrammarSpec("json_object"))


def test_threads_share_a_bounded_cache():
    vocabulary = Vocabulary()
    specs = [GrammarSpec("regex", f"a{i}") for i in range(300)]
    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(vocabulary.compiler.compile, specs))
    assert vocabulary.compiler.compile(specs[-1]) is compiled[-1]
    assert vocabulary.compiler.compile(specs[0]) is not compiled[0]
    assert vocabulary.accepts(specs[7], "a7")


def test_compiling_never_changes_the_stack_size_of_other_threads(monkeypatch):
    monkeypatch.delattr("threading.stack_size")
    assert run_on_deep_stack(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        run_on_deep_stack(lambda: 1 / 0)
