"""Cuts one sample's text at the first stop string or match of a `stop_regex`."""

import time
from dataclasses import dataclass, replace

import regex

from aserve.errors import RequestError
from aserve.tokenization.detokenize import DetokenizeParams, ThinkingBlock

_LOOKBEHIND_CHARS = 64
# Searches run on the event loop. A request starts with this many seconds for them, and earns some back for each token.
_SEARCH_SECONDS = 0.25
_SEARCH_SECONDS_PER_TOKEN = 0.0002


@dataclass(slots=True)
class RegexTimeBudget:
    """The CPU time that a request's `stop_regex` searches may still take. All its samples share it."""

    seconds: float = _SEARCH_SECONDS


class StopChecker:
    """Holds back the text that may yet become a stop."""

    def __init__(self, params: DetokenizeParams, budget: RegexTimeBudget) -> None:
        self._params = params
        self._first_chars = {stop[0] for stop in params.stop_strings}
        self._budget = budget
        self._released = ""  # The end of what went out, for anchors and lookbehinds.
        self.held = ""
        self.matched: str | None = None

    def feed(self, piece: str, is_last: bool = False) -> str:
        """The text that is now safe to send. Once `matched` is set, the sample must end."""
        text = self.held + piece
        spans, hold = self._find_strings(text)  # The text from `hold` on may still become a stop.
        if self._params.stop_regexes:
            hold = min(hold, self._find_regexes(text, spans, is_last))
            # A stop ends the output here, so a regex that awaited the next character matches too, perhaps earlier.
            if spans and not is_last:
                self._find_regexes(text, spans, is_last=True)
            self._released = (self._released + text[:hold])[-_LOOKBEHIND_CHARS:]
        if spans:
            start, end = min(spans)
            self.held, self.matched = "", text[start:end]
            return text[: end if self._params.no_stop_trim else start]
        self.held = text[hold:]
        return text[:hold]

    def finish(self, piece: str) -> str:
        """Feed the output's last text, and release all that was held back unless it completes a stop."""
        if self.matched is not None:
            return ""
        released = self.feed(piece, is_last=True)
        return released + self.held

    def _find_strings(self, text: str) -> tuple[list[tuple[int, int]], int]:
        """The matches, and where the first possible one starts."""
        if self._first_chars.isdisjoint(text):
            return [], len(text)
        stops = self._params.stop_strings
        spans = [(start, start + len(stop)) for stop in stops if (start := text.find(stop)) >= 0]
        for start, char in enumerate(text):
            if char in self._first_chars and any(stop.startswith(text[start:]) for stop in stops):
                return spans, start
        return spans, len(text)

    def _find_regexes(self, text: str, spans: list[tuple[int, int]], is_last: bool) -> int:
        """Add the matches to `spans`, and say where the first possible one starts."""
        offset, hold, began = len(self._released), len(text), time.thread_time()
        try:
            for pattern in self._params.stop_regexes:
                match = pattern.search(self._released + text, offset, partial=True, timeout=_SEARCH_SECONDS)
                if match and (match.partial or (not is_last and _awaits_next_character(match))):
                    hold = min(hold, max(match.start() - offset, 0))
                elif match:
                    spans.append((max(match.start() - offset, 0), match.end() - offset))
                if time.thread_time() - began > self._budget.seconds:
                    raise TimeoutError
        except TimeoutError:
            raise RequestError("The stop_regex takes too long to match.") from None
        spent = time.thread_time() - began
        self._budget.seconds = min(self._budget.seconds - spent + _SEARCH_SECONDS_PER_TOKEN, _SEARCH_SECONDS)
        return hold


class AnswerStopChecker:
    """Lets a chat's reasoning pass, so that a stop which is meant for the answer does not leave that empty."""

    def __init__(self, params: DetokenizeParams, budget: RegexTimeBudget, block: ThinkingBlock) -> None:
        strings = tuple(stop for stop in params.stop_strings if block.end in stop)
        regexes = tuple(stop for stop in params.stop_regexes if block.end in stop.pattern)
        self._whole = StopChecker(replace(params, stop_strings=strings, stop_regexes=regexes), budget)
        self._answer = StopChecker(params, budget)
        self._block = block
        self._phase = "undecided" if block.start else "thinking"  # Later "between", and then "answering".
        self._seen = ""  # While undecided, the text that is held back. While thinking, the end of what went out.

    @property
    def matched(self) -> str | None:
        return self._answer.matched or self._whole.matched

    def feed(self, piece: str) -> str:
        reasoning, answer = self._split(self._whole.feed(piece))
        released = reasoning + self._answer.feed(answer)
        return released + self._release() if self._whole.matched is not None else released

    def finish(self, piece: str) -> str:
        if self.matched is not None:
            return ""
        reasoning, answer = self._split(self._whole.finish(piece))
        return reasoning + self._answer.feed(answer) + self._release()

    def _release(self) -> str:
        return self._answer.finish(self._seen if self._phase == "undecided" else "")

    def _split(self, text: str) -> tuple[str, str]:
        """The part of the text that is not yet the answer, and the part that is."""
        start, end = self._block
        if self._phase == "undecided":
            text = self._seen + text
            if start.startswith(text.lstrip()) and start != text.lstrip():
                self._seen = text
                return "", ""
            self._phase, self._seen = "thinking" if text.lstrip().startswith(start) else "answering", ""
        rest = text
        if self._phase == "thinking":
            _, found, rest = (self._seen + text).partition(end)
            self._phase, self._seen = "between" if found else "thinking", (self._seen + text)[-len(end) :]
        if self._phase == "between" and (rest := rest.lstrip()):
            self._phase = "answering"
        return text[: len(text) - len(rest)], rest


def make_stop_checker(params: DetokenizeParams, budget: RegexTimeBudget) -> StopChecker | AnswerStopChecker | None:
    if not (params.stop_strings or params.stop_regexes):
        return None
    block = params.thinking_block
    return AnswerStopChecker(params, budget, block) if block else StopChecker(params, budget)


def _awaits_next_character(match: regex.Match[str]) -> bool:
    """A word boundary or a negative lookahead holds at the end of any text, and what follows may undo that."""
    return match.end() == len(match.string) and any(mark in match.re.pattern for mark in (r"\b", r"\B", "(?!"))
