"""Encodes a long text in overlapping windows, because the tokenizers library takes up to 330 bytes for each byte."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from aserve.errors import RequestError

WINDOW_CHARS = 1 << 17
_MAX_WINDOW_CHARS = 1 << 20
_MARGIN_CHARS = 1 << 12  # Tokens this near to a window's edge may differ from those of the whole text.
_SEAM_TOKENS = 8


class _Window:
    def __init__(self, backend: Any, text: str, start: int, size: int) -> None:
        self.start, self.end = start, min(start + size, len(text))
        self._encoding = backend.encode_batch([text[start : self.end]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def token_start(self, index: int) -> int:
        """The position in the whole text of the token's first character."""
        return self.start + self._encoding.token_to_chars(index)[0] if index < len(self.ids) else self.end

    def first_token_from(self, position: int) -> int:
        return bisect_left(range(len(self.ids)), position, key=self.token_start)

    def tokens_from(self, position: int) -> list[tuple[int, int]]:
        """The ids and starts of a few tokens, by which two windows are compared."""
        first = self.first_token_from(position)
        return [(token, self.token_start(first + i)) for i, token in enumerate(self.ids[first : first + _SEAM_TOKENS])]


def encode_in_windows(backend: Any, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
    """The text's ids in parts. Two windows are joined only at a place where both give the same tokens."""
    probe = backend.encode("a", add_special_tokens=add_special_tokens)
    own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    yield probe.ids[: own[0]]

    window, done = _Window(backend, text, 0, WINDOW_CHARS), 0
    while window.end < len(text):
        seam = window.end - _MARGIN_CHARS
        restart = window.token_start(window.first_token_from(seam - _MARGIN_CHARS))
        following = _Window(backend, text, restart, WINDOW_CHARS)
        if restart < seam and window.tokens_from(seam) == following.tokens_from(seam):
            yield window.ids[window.first_token_from(done) : window.first_token_from(seam)]
            window, done = following, seam
        elif (size := 2 * (window.end - window.start)) <= _MAX_WINDOW_CHARS:  # The seam fell into a long repetition.
            window = _Window(backend, text, window.start, size)
        else:
            raise RequestError(
                f"The text repeats itself for over {_MAX_WINDOW_CHARS} characters, too long to tokenize."
            )
    yield window.ids[window.first_token_from(done) :]
    yield probe.ids[own[-1] + 1 :]
