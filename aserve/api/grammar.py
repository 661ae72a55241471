"""Constrained output: every spelling of a grammar, compiled by llguidance into per-request token masks."""

import json
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from aserve.errors import EngineError, RequestError
from aserve.messages import Grammar

MAX_GRAMMAR_CHARACTERS = 1 << 20
_MAX_GBNF_CHARACTERS = 1 << 16  # Its converter is Python, and quadratic in the number of rules.
_CACHED_GRAMMARS = 128
_JSON_OPTIONS = {
    # One space or one indented line break at a time, so that a model cannot pad for ever.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "coerce_one_of": True,
    # Turns what llguidance cannot enforce into warnings, which `_compile` sorts into harmless and not.
    "lenient": True,
}


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """`ebnf` is GBNF or Lark, `choice` a JSON list of strings, and `json_object` needs no text."""

    kind: Literal["json_schema", "json_object", "regex", "ebnf", "choice", "structural_tag", "lark"]
    text: str = ""
    # Both are structural-tag formats as JSON. The output is the prelude, then the grammar or its alternative.
    prelude: str = ""
    alternative: str = ""


class CompiledGrammar:
    def __init__(self, matcher: LLMatcher, vocabulary: "_Vocabulary") -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def start(self) -> Grammar:
        """A position at the start of the grammar, for one sample. The output ends with an EOS token."""
        return _Position(self._matcher.deep_copy(), self._vocabulary)


class GrammarCompiler:
    """Compiles grammars for one model, from any thread. `vocab_size` is the number of the model's logits."""

    def __init__(self, hf_tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._source = (hf_tokenizer, vocab_size, eos_token_ids)
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._cached = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(self, spec: GrammarSpec) -> CompiledGrammar:
        """Blocks, for about a second the first time, so call it off the event loop. Raises RequestError."""
        limit = _MAX_GBNF_CHARACTERS if spec.kind == "ebnf" else MAX_GRAMMAR_CHARACTERS
        if len(spec.text) > limit or len(spec.alternative) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"The {spec.kind} grammar is longer than the limit of {limit} characters.")
        return self._cached(spec)

    def _compile(self, spec: GrammarSpec) -> CompiledGrammar:
        with self._lock:
            vocabulary = self._vocabulary = self._vocabulary or _Vocabulary(*self._source)
        try:
            definition = _Definition(vocabulary).of(spec)
            # The default limits bound the work of compiling and of each mask.
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(vocabulary.tokenizer, definition, log_level=0, limits=limits)
        except KeyError as error:
            raise RequestError(f"The {spec.kind} grammar is invalid: the key {error} is missing.") from None
        except Exception as error:  # The GBNF converter raises bare Exceptions.
            raise RequestError(f"The {spec.kind} grammar is invalid: {_one_line(str(error))}.") from None
        # JSON Schema makes an unknown format a mere annotation. Any other skipped keyword would change the result.
        skipped = [warning for warning in matcher.get_grammar_warnings() if not warning.startswith("Unknown format")]
        matcher.compute_bitmask()  # Some grammars fail only here, and every copy inherits the work.
        if cause := matcher.get_error() or "; ".join(skipped):
            raise RequestError(f"The {spec.kind} grammar cannot be used: {_one_line(cause)}.")
        return CompiledGrammar(matcher, vocabulary)


class _Position:
    def __init__(self, matcher: LLMatcher, vocabulary: "_Vocabulary") -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        known = self._vocabulary.known_to_model
        if known is None:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        else:
            np.bitwise_and(np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(known)), known, out=mask)
            if not mask.any():
                raise EngineError("The grammar needs a token that the model lacks.")
        if self._matcher.is_error():
            raise self._failure()

    def ends_with(self, token: int) -> bool:
        return token in self._vocabulary.eos_ids

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def rollback(self, count: int) -> None:
        if not self._matcher.rollback(count):
            raise self._failure()

    def _failure(self) -> EngineError:
        return EngineError(f"The grammar could not be followed: {_one_line(self._matcher.get_error())}.")


class _Vocabulary:
    """The model's tokens as llguidance sees them."""

    def __init__(self, hf_tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        backend = getattr(hf_tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise RequestError("Constrained output needs a fast tokenizer.")
        self.eos_ids = frozenset(i for i in eos_token_ids if i < vocab_size)
        if not self.eos_ids:
            raise RequestError("Constrained output needs a model with an end-of-sequence token.")
        added = backend.get_added_tokens_decoder()
        size = max(vocab_size, backend.get_vocab_size(), max(added, default=0) + 1)
        try:
            self.tokenizer = LLTokenizer(_describe(backend, self.eos_ids), size, sorted(self.eos_ids))
        except ValueError as error:
            raise RequestError(f"Constrained output cannot use this tokenizer: {_one_line(str(error))}.") from None

        # No text in a grammar matches a special token, so markers have to be named by id.
        self.marker_ids = {token.content: i for i, token in added.items() if self.tokenizer.is_special_token(i)}
        markers = "|".join(map(re.escape, sorted(self.marker_ids, key=len, reverse=True)))
        self.markers = re.compile(f"({markers or '(?!)'})")

        self.known_to_model: NDArray[np.int32] | None = None  # Only if the tokenizer has tokens that the model lacks.
        if size > vocab_size:
            bits = np.arange(-(-vocab_size // 32) * 32) < vocab_size
            self.known_to_model = np.packbits(bits, bitorder="little").view(np.int32)


def _describe(backend: Any, eos_ids: Collection[int]) -> str:
    """The tokenizer's JSON, with its head edited. The vocabulary that follows is too large to parse for that."""
    text: str = backend.to_str()
    start = text.index('"added_tokens":') + len('"added_tokens":')
    listed, end = json.JSONDecoder().raw_decode(text, start)
    added = {token["id"]: token for token in listed}
    for token in listed:
        # llguidance takes every added <tag> for special, yet encodes a grammar's literal "<tag>" as that token and
        # then rejects it. Under another name the literal is spelled out instead.
        content = token["content"]
        if content.startswith("<") and content.endswith(">") and backend.model.token_to_id(content) is None:
            token["content"] = f"<\0{content[1:]}"
    # An EOS id that is ordinary text would otherwise be allowed wherever its text is.
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for i in eos_ids:
        if (content := backend.id_to_token(i)) is not None:
            added.setdefault(i, {"id": i, "content": content, **flags})["special"] = True
    return f'{{"version":"1.0","added_tokens":{json.dumps([added[i] for i in sorted(added)])}{text[end:]}'


class _Definition:
    """Writes llguidance's input: one Lark grammar that arranges markers and free text around sub-grammars."""

    def __init__(self, vocabulary: _Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: list[dict[str, Any]] = []

    def of(self, spec: GrammarSpec) -> str:
        start = self._body(spec)
        if spec.alternative:
            start = f"({start} | {self._format(json.loads(spec.alternative))})"
        if spec.prelude:
            start = f"{self._format(json.loads(spec.prelude))} {start}"
        if len(self._parts) == 1 and start.startswith("@") and " " not in start:
            return json.dumps({"grammars": self._parts}, allow_nan=False)
        outer = {"name": "outer", "lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [outer, *self._parts]}, allow_nan=False)

    def _body(self, spec: GrammarSpec) -> str:
        match spec.kind:
            case "json_schema":
                return self._schema(json.loads(spec.text))
            case "json_object":
                return self._schema({"type": "object"})
            case "regex":
                return self._regex(spec.text)
            case "ebnf":
                return self._part(lark_grammar=any_to_lark(spec.text))
            case "lark":
                return self._part(lark_grammar=spec.text)
            case "choice":
                choices = json.loads(spec.text)
                if not isinstance(choices, list) or not choices or not all(isinstance(c, str) for c in choices):
                    raise ValueError("it must be a list of at least one string")
                return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(_quote, choices))}")
            case "structural_tag":
                return self._format(_as_format(json.loads(spec.text)))

    def _format(self, node: Any) -> str:
        """One element of a structural tag, as a Lark expression."""
        if not isinstance(node, dict):
            raise ValueError("each format must be an object")
        match node.get("type", "tag"):
            case "const_string":
                return self._literal(node["value"])
            case "json_schema":
                return self._schema(node["json_schema"])
            case "regex":
                return self._regex(node["pattern"])
            case "grammar" if len(node["grammar"]) <= _MAX_GBNF_CHARACTERS:
                return self._part(lark_grammar=any_to_lark(node["grammar"]))
            case "any_text" if not node.get("excludes"):
                return "TEXT"
            case "sequence":
                return self._rule(" ".join(map(self._format, node["elements"])))
            case "or":
                return self._either(self._format, node["elements"])
            case "optional":
                return self._rule(f"({self._format(node['content'])})?")
            case "tag":
                return self._tag(node)
            case "tags_with_separator":
                tag = self._either(self._tag, node["tags"])
                more = "" if node.get("stop_after_first") else f"({self._literal(node['separator'])} {tag})*"
                return self._rule(f"({tag} {more}){'' if node.get('at_least_one') else '?'}")
            case "triggered_tags":
                return self._triggered_tags(node)
            case other:
                raise ValueError(f"the format {other!r} is not supported in this form")

    def _tag(self, tag: dict[str, Any], already_read: str = "") -> str:
        begin = self._literal(tag["begin"].removeprefix(already_read))
        ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
        content = self._format(tag["content"])
        if content == "TEXT" and all(ends):
            return self._rule(f"{begin} {self._either(self._text_until, ends)}")
        return self._rule(f"{begin} {content} {self._either(self._literal, ends)}")

    def _triggered_tags(self, node: dict[str, Any]) -> str:
        """Free text, in which a trigger commits the model to one of the tags that begin with it."""
        tags, triggers = node["tags"], node["triggers"]
        if not all(triggers) or not all(tag["begin"].startswith(tuple(triggers)) for tag in tags):
            raise ValueError("every tag must begin with one of the triggers")

        def after_text(trigger: str) -> str:
            matching = [tag for tag in tags if tag["begin"].startswith(trigger)]
            return f"{self._text_until(trigger)} {self._either(lambda tag: self._tag(tag, trigger), matching)}"

        first = self._either(self._tag, tags) if node.get("at_least_one") else ""
        if node.get("stop_after_first"):
            return first or self._rule(f"{self._either(after_text, triggers)} | TEXT")
        return self._rule(f"{first} {self._either(after_text, triggers)}* TEXT")

    def _text_until(self, marker: str) -> str:
        """Any text up to and including a marker, whether the model spells that out or has tokens for it."""
        spelled = self._rule(f"TEXT {_quote(marker)}", "[lazy]")
        lead, *rest = self._vocabulary.markers.split(marker)
        return self._rule(f"{spelled} | TEXT {self._literal(''.join(rest))}") if rest and not lead.strip() else spelled

    def _literal(self, text: str) -> str:
        ids = self._vocabulary.marker_ids
        parts = [f"<[{ids[p]}]>" if p in ids else _quote(p) for p in self._vocabulary.markers.split(text) if p]
        return " ".join(parts) or '""'

    def _schema(self, schema: Any) -> str:
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            raise ValueError("a schema must be an object")
        return self._part(json_schema={**schema, "x-guidance": _JSON_OPTIONS})

    def _regex(self, pattern: str) -> str:
        return self._part(lark_grammar=f"start: /{regex_to_lark(pattern)}/" if pattern else 'start: ""')

    def _either(self, write: Callable[[Any], str], options: list[Any]) -> str:
        if not isinstance(options, list) or not options:
            raise ValueError("a list of tags, triggers or elements is empty")
        return self._rule(" | ".join(map(write, options)))

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _part(self, **grammar: Any) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **grammar})
        return f"@{name}"


def _as_format(tag: Any) -> Any:
    """A structural tag holds either a format, or the older lists of structures and triggers."""
    if not isinstance(tag, dict):
        raise ValueError("it must be an object")
    if "format" in tag:
        return tag["format"]
    tags = [
        {"begin": s["begin"], "content": {"type": "json_schema", "json_schema": s.get("schema", {})}, "end": s["end"]}
        for s in tag["structures"]
    ]
    return {"type": "triggered_tags", "tags": tags, "triggers": tag["triggers"]}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _one_line(message: str) -> str:
    """llguidance's messages quote the grammar over several lines, and end with a dump of state."""
    message = message.split("<non-verbose/>")[0].replace("NoExtensionBias", "no text can satisfy it")
    line = " ".join(message.split()).rstrip(".")
    return line if len(line) <= 300 else f"{line[:200]} ... {line[-100:]}"
