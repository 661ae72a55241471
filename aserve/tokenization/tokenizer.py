"""The checkpoint's tokenizer: text to ids, and each id to its bytes."""

import re
from array import array
from codecs import charmap_encode
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import normalizers
from tokenizers.decoders import ByteLevel

from aserve.errors import RequestError, StartError
from aserve.tokenization.cancellation import raise_if_cancelled
from aserve.tokenization.windowed_encoding import WINDOW_CHARS, encode_in_windows

MAX_TOKENIZED = 1 << 23
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TYPICAL_TOKEN_CHARS = 8  # Few texts average more, so most are encoded in one pass.
_CUT_MARGIN = 64  # Cutting a text short changes at most its last few tokens.

# Byte-level vocabularies spell printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {byte: byte for byte in _PRINTABLE} | {
    0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self._backend: Any = getattr(hf, "backend_tokenizer", None)
        if self._backend is not None:  # tokenizer.json may hold settings left over from training.
            self._backend.no_truncation()
            self._backend.no_padding()
        self._special = {added.content: token for token, added in hf.added_tokens_decoder.items() if added.special}
        self.special_ids = frozenset([*self._special.values(), *hf.all_special_ids])
        self._size = max(len(hf), max(hf.added_tokens_decoder, default=0) + 1)
        self._added = frozenset(hf.added_tokens_decoder)
        self._is_byte_level = isinstance(getattr(self._backend, "decoder", None), ByteLevel)
        self.texts: dict[int, str] = {}  # The ordinary tokens seen so far that hold only whole characters.
        # Decoders strip a text's leading space, so a single token is decoded behind this one, which is then cut off.
        self._anchor = self._encode("a", False)[-1:]
        self._anchor_chars = len(self.decode(self._anchor, False))

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool) -> "Tokenizer":
        from aserve.tokenization.loading import (  # It imports transformers.
            adopt_processor_template,
            honour_special_token_flags,
            load_tokenizer,
        )

        try:
            hf = load_tokenizer(folder, trust_remote_code)
            honour_special_token_flags(hf, folder)
            adopt_processor_template(hf, folder)
            tokenizer = cls(hf)
            if tokenizer._size <= len(hf.added_tokens_decoder) + 1:  # Some classes load from no files at all.
                raise ValueError("it holds no vocabulary")
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # transformers raises errors of many types, and a panic in Rust is no Exception.
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
            remedy = "--trust-remote-code" if "trust_remote_code" in str(error) else "--tokenizer-path"
            raise StartError(
                f"No tokenizer loads from {folder} ({cause}); pass {remedy} or --skip-tokenizer-init."
            ) from error
        return tokenizer

    def lowercase_inputs(self) -> None:
        """In the normalizer, which special tokens do not pass through."""
        own = self._backend.normalizer
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([] if own is None else [own])])

    def encode(self, text: str, add_special_tokens: bool, limit: int = MAX_TOKENIZED) -> "array[int]":
        """The text's ids. For a text far above `limit` tokens, only a prefix of them that exceeds the limit."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate, which is not a character.") from None
        max_chars = len(text) if self._backend is None else min(len(text), WINDOW_CHARS)
        chars = min((limit + _CUT_MARGIN) * _TYPICAL_TOKEN_CHARS, WINDOW_CHARS)
        while chars < max_chars:
            if len(start := self._encode(text[:chars], add_special_tokens)) > limit + _CUT_MARGIN:
                return array("i", start[:-_CUT_MARGIN])
            chars *= 2
        if len(text) == max_chars:
            return array("i", self._encode(text, add_special_tokens))
        ids = array("i")
        for part in encode_in_windows(self._backend, text, add_special_tokens):
            raise_if_cancelled()
            ids.fromlist(part)
            if len(ids) > limit:
                break
        return ids

    def encode_whole(self, texts: Iterable[str], add_special_tokens: bool) -> list["array[int]"]:
        """For a request that counts or returns tokens, and so is not bounded by the model's context."""
        encoded, room = [], MAX_TOKENIZED
        for text in texts:
            encoded.append(self.encode(text, add_special_tokens, room))
            room -= len(encoded[-1])
            if room < 0:
                raise RequestError(f"The text has more than {MAX_TOKENIZED} tokens, the most that one request may.")
        return encoded

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        raise_if_cancelled()
        if self._backend is None:
            return self.hf.encode(text, add_special_tokens=add_special_tokens)
        # Unlike `encode`, this releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if self._backend is not None:
            return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        known = [token for token in ids if token < self._size]  # An embedding may have spare rows.
        return self.hf.decode(
            known,
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
            spaces_between_special_tokens=False,
        )

    def special_ids_of(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(self._special[marker] for marker in markers if marker in self._special)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text that is under way, leading space included."""
        if (text := self.texts.get(token)) is not None:
            return text.encode()
        if self._is_byte_level and token not in self._added:  # Several times faster than asking the decoder.
            data = _from_byte_level(self._backend.id_to_token(token) or "")
        else:
            text = self.decode([*self._anchor, token], False)[self._anchor_chars :]
            data = ("\ufffd" in text and self._partial_bytes(token)) or text.encode()
        text = data.decode(errors="replace")
        if "\ufffd" not in text and token not in self.special_ids:
            self.texts[token] = text
        return data

    def token_text(self, token: int) -> str:
        return self.texts.get(token) or self.token_bytes(token).decode(errors="replace")

    def _partial_bytes(self, token: int) -> bytes:
        """The bytes of a token that holds part of a character, read from its spelling in the vocabulary."""
        spelling = self.hf.convert_ids_to_tokens(token)
        if isinstance(spelling, bytes):
            return spelling
        match = _BYTE_TOKEN.fullmatch(spelling)
        return bytes.fromhex(match[1]) if match else _from_byte_level(spelling)


def _from_byte_level(spelling: str) -> bytes:
    try:
        return charmap_encode(spelling, "strict", _BYTE_OF_CHAR)[0]
    except UnicodeEncodeError:  # It is spelled as plain text.
        return spelling.encode()
