"""Tokenizes a pooling model's texts and pairs, many at a time, and cuts them to length as transformers does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aserve.errors import RequestError
from aserve.tokenization.cancellation import raise_if_cancelled
from aserve.tokenization.tokenizer import Tokenizer

Text = str | tuple[str, str]

_BATCH = 64  # Enough to occupy the tokenizer's threads, and few enough to bound the memory of its encodings.
_CHARS_PER_TOKEN = 8  # Few texts average more.
_MAX_CHARS_PER_TOKEN = 256
_CUT_MARGIN = 64  # Cutting a text short changes at most its last few tokens.


class Encoded(NamedTuple):
    ids: list[int]
    second_segment: int | None = None  # Where the tokens of type 1 begin.


class InputEncoder:
    """An input above `limit` tokens is cut to that if `truncates`, and otherwise comes back longer than the limit."""

    def __init__(
        self, tokenizer: Tokenizer, limit: int, truncates: bool, cuts_start: bool, add_special_tokens: bool
    ) -> None:
        self._backend = tokenizer.hf.backend_tokenizer
        self._has_types = "token_type_ids" in tokenizer.hf.model_input_names
        self._limit, self._truncates, self._add_special_tokens = limit, truncates, add_special_tokens
        self._cuts_start = cuts_start
        self._shortened: dict[str, str] = {}  # A query is in many pairs.

    def encode(self, inputs: Sequence[Text]) -> Iterator[Encoded]:
        for first in range(0, len(inputs), _BATCH):
            batch = [
                self._shorten(text) if isinstance(text, str) else (self._shorten(text[0]), self._shorten(text[1]))
                for text in inputs[first : first + _BATCH]
            ]
            for text, encoding in zip(batch, self._run(batch, self._add_special_tokens), strict=True):
                if self._truncates and len(encoding) > self._limit:
                    encoding = self._truncated(text, len(encoding))
                types = encoding.type_ids if self._has_types and not isinstance(text, str) else ()
                yield Encoded(encoding.ids, types.index(1) if 1 in types else None)

    def encode_rendered(self, render: Callable[[str], str], text: str) -> Encoded:
        """For a text within a template. Only the text is cut, since the model answers at the template's end."""
        text = self._shorten(text)
        while True:
            (encoding,) = self._run([render(text)], False)
            if not (self._truncates and text and (excess := len(encoding) - self._limit) > 0):
                return Encoded(encoding.ids)
            offsets = self._backend.encode_batch([text], add_special_tokens=False)[0].offsets
            if excess >= len(offsets):
                text = ""
            elif self._cuts_start:
                text = text[max(offsets[excess][0], 1) :]
            else:
                text = text[: min(offsets[-excess][0], len(text) - 1)]

    def _run(self, batch: Sequence[Text], add_special_tokens: bool) -> list[Any]:
        raise_if_cancelled()
        return self._backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)  # It releases the GIL.

    def _shorten(self, text: str) -> str:
        """The text, or of a very long one a part that is still too long, so that the work is bounded by the limit."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate, which is not a character.") from None
        enough = self._limit + _CUT_MARGIN
        chars = enough * _CHARS_PER_TOKEN
        while chars < len(text) and text not in self._shortened:
            if chars > enough * _MAX_CHARS_PER_TOKEN:
                raise RequestError(f"A text of {len(text)} characters has hardly any tokens in {chars // 2} of them.")
            part = text[-chars:] if self._cuts_start else text[:chars]
            if len(self._run([part], False)[0]) > enough:
                self._shortened[text] = part
            chars *= 2
        return self._shortened.get(text, text)

    def _truncated(self, text: Text, length: int) -> Any:
        """Special tokens stay. Of a pair, the longer text is cut first."""
        parts = self._run([text] if isinstance(text, str) else text, False)
        room = self._limit - (length - sum(map(len, parts)))
        if room < len(parts):
            raise RequestError(f"{self._limit} tokens leave no room for any text beside the special tokens.")
        for index, part in enumerate(sorted(parts, key=len)):
            part.truncate(room // (len(parts) - index), direction="left" if self._cuts_start else "right")
            room -= len(part)
        return self._backend.post_process(*parts, add_special_tokens=self._add_special_tokens)
