"""Turns one sample's tokens into text as they come."""

from codecs import utf_8_decode
from dataclasses import dataclass
from typing import NamedTuple

import regex

from aserve.tokenization.tokenizer import Tokenizer


class ThinkingBlock(NamedTuple):
    """The markers of a block at the start of an output."""

    start: str  # Empty if the output begins inside the block.
    end: str


@dataclass(frozen=True, slots=True)
class DetokenizeParams:
    stop_strings: tuple[str, ...] = ()
    stop_regexes: tuple[regex.Pattern[str], ...] = ()
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    kept_tokens: frozenset[int] = frozenset()  # Special tokens that a parser or a stop must see.
    thinking_block: ThinkingBlock | None = None  # Stops apply only behind it, except those that hold its end.


class IncrementalDetokenizer:
    """Each character comes out once, whole, with the token that completes it."""

    __slots__ = ("_params", "_partial", "_texts", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, params: DetokenizeParams) -> None:
        self._tokenizer = tokenizer
        self._texts = tokenizer.texts
        self._params = params
        self._partial = b""  # The first bytes of a character that a later token completes.

    def step(self, token: int) -> str:
        text = self._texts.get(token)
        if text is not None and not self._partial:
            return text
        params = self._params
        if params.skip_special_tokens and token in self._tokenizer.special_ids and token not in params.kept_tokens:
            return ""
        data = self._partial + self._tokenizer.token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def finish(self) -> str:
        return self._partial.decode(errors="replace")
