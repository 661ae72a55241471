"""Compiles and caches grammars, and follows a sample's position in one."""

import threading
from collections.abc import Collection
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from aserve.api.grammar.deep_stack import run_on_deep_stack
from aserve.api.grammar.spec import MAX_GRAMMAR_CHARACTERS, GrammarSpec
from aserve.api.grammar.translator import GrammarTranslator
from aserve.api.grammar.vocabulary import Vocabulary
from aserve.errors import EngineError, RequestError
from aserve.messages import Grammar

_CACHED_GRAMMARS = 128

CANNOT_FOLLOW = "The grammar could not be followed"
"""Opens the error of a grammar that proves too complex, or leads nowhere, only in mid-generation."""


class CompiledGrammar:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def start(self) -> Grammar:
        """A position at the start of the grammar, for one sample. The output ends with an EOS token."""
        return _GrammarMatcher(self._matcher.deep_copy(), self._vocabulary)


class GrammarCompiler:
    """Compiles grammars for one model, from any thread. `vocab_size` is the number of the model's logits."""

    def __init__(self, hf_tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._source = (hf_tokenizer, vocab_size, eos_token_ids)
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._cached = lru_cache(_CACHED_GRAMMARS)(lambda spec: run_on_deep_stack(lambda: self._compile(spec)))
        self._kept: WeakValueDictionary[GrammarSpec, CompiledGrammar] = WeakValueDictionary()

    def is_cached(self, spec: GrammarSpec) -> bool:
        return spec in self._kept

    def compile(self, spec: GrammarSpec) -> CompiledGrammar:
        """Blocks, for about a second the first time, so call it off the event loop. Raises RequestError."""
        if max(len(spec.text), len(spec.alternative)) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"The {spec.kind} grammar exceeds the limit of {MAX_GRAMMAR_CHARACTERS} characters.")
        compiled = self._kept[spec] = self._cached(spec)
        return compiled

    def _compile(self, spec: GrammarSpec) -> CompiledGrammar:
        vocabulary = self._load_vocabulary()
        try:
            definition = GrammarTranslator(vocabulary).translate(spec)
            # The default limits bound the work of compiling and of each mask.
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(vocabulary.tokenizer, definition, log_level=0, limits=limits)
        except KeyError as error:
            raise RequestError(f"The {spec.kind} grammar is invalid: the key {error} is missing.") from None
        except Exception as error:  # The GBNF converter raises bare Exceptions.
            raise RequestError(f"The {spec.kind} grammar is invalid: {_one_line(str(error))}.") from None
        # JSON Schema makes an unknown format a mere annotation. Any other skipped keyword would change the result.
        skipped = [warning for warning in matcher.get_grammar_warnings() if not warning.startswith("Unknown format")]
        matcher.compute_bitmask()  # Some grammars fail only at their first mask, and copies reuse this one.
        if cause := matcher.get_error() or "; ".join(skipped):
            raise RequestError(f"The {spec.kind} grammar cannot be used: {_one_line(cause)}.")
        return CompiledGrammar(matcher, vocabulary)

    def _load_vocabulary(self) -> Vocabulary:
        with self._lock:
            try:
                self._vocabulary = self._vocabulary or Vocabulary(*self._source)
            except ValueError as error:
                raise RequestError(f"Constrained output cannot use this tokenizer: {_one_line(str(error))}.") from None
            return self._vocabulary


class _GrammarMatcher:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        known = self._vocabulary.known_to_model
        if known is None:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        else:
            np.bitwise_and(np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(known)), known, out=mask)
            if not mask.any():
                raise EngineError(f"{CANNOT_FOLLOW}: it needs a token that the model lacks.")
        if self._matcher.is_error():
            raise self._failure()

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def rollback(self, count: int) -> None:
        if not self._matcher.rollback(count):
            raise self._failure()

    def _failure(self) -> EngineError:
        return EngineError(f"{CANNOT_FOLLOW}: {_one_line(self._matcher.get_error())}.")


def _one_line(message: str) -> str:
    """llguidance's messages quote the grammar over several lines, and end with a dump of state."""
    message = message.split("<non-verbose/>")[0].replace("NoExtensionBias", "no text can satisfy it")
    line = " ".join(message.split()).rstrip(".")
    return line if len(line) <= 300 else f"{line[:200]} ... {line[-100:]}"
