"""Closes a thinking block once it has spent its budget of tokens. To the engine this is one more grammar."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aserve.messages import Grammar
from aserve.tokenization.tokenizer import Tokenizer


class _State(NamedTuple):
    phase: Literal["undecided", "thinking", "answering"]
    text: bytes = b""  # The end of the output, in which a marker may be under way.
    spent: int = 0
    closing: tuple[int, ...] = ()  # The tokens that have been forced so far.


class ThinkingBudget:
    def __init__(self, tokenizer: Tokenizer, tokens: int, start: str, end: str, closings: Sequence[str]) -> None:
        """`start` is empty if the prompt has opened the block. Each closing begins with `end`."""
        self._tokenizer = tokenizer
        self._tokens = tokens
        self._start, self._end = start.encode(), end.encode()
        self._closings = [tuple(tokenizer.encode(closing, add_special_tokens=False)) for closing in closings]

    def start(self, grammar: Grammar | None) -> Grammar:
        """The position of one sample, which also follows its own grammar if it has one."""
        return _BudgetedGrammar(self, _State("undecided" if self._start else "thinking"), grammar)

    def forced_tokens(self, state: _State) -> set[int]:
        """Empty while the model is free."""
        if state.phase != "thinking" or state.spent < self._tokens:
            return set()
        done = len(state.closing)
        return {closing[done] for closing in self._closings if closing[:done] == state.closing}

    def after(self, state: _State, token: int) -> _State:
        if state.phase == "answering":
            return state
        if token in self.forced_tokens(state):
            closing = (*state.closing, token)
            return _State("answering") if closing in self._closings else state._replace(closing=closing)
        text = state.text + self._tokenizer.token_bytes(token)
        if state.phase == "thinking":
            is_closed = self._end in text
            return _State("answering") if is_closed else _State("thinking", text[-len(self._end) :], state.spent + 1)
        text = text.lstrip()
        if text.startswith(self._start):
            return _State("answering" if self._end in text else "thinking", text[-len(self._end) :])
        return _State("undecided" if self._start.startswith(text) else "answering", text)


class _BudgetedGrammar:
    def __init__(self, budget: ThinkingBudget, first: _State, grammar: Grammar | None) -> None:
        self._budget = budget
        self._grammar = grammar
        self._states = [first]  # One more for each token, since speculation takes tokens back.

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        if self._grammar:
            self._grammar.fill_mask(mask)
        else:
            mask.fill(-1)
        bits, forced = mask.view(np.uint8), self._budget.forced_tokens(self._states[-1])
        # The sample's own grammar may first need another token, such as the rest of a character.
        if allowed := [token for token in forced if token // 8 < len(bits) and bits[token // 8] >> token % 8 & 1]:
            bits.fill(0)
            for token in allowed:
                bits[token // 8] |= 1 << token % 8

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)
        self._states.append(self._budget.after(self._states[-1], token))

    def rollback(self, count: int) -> None:
        if self._grammar:
            self._grammar.rollback(count)
        del self._states[len(self._states) - count :]
