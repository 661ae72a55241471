"""The model's tokens as llguidance sees them."""

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray


class Vocabulary:
    def __init__(self, hf_tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        backend = getattr(hf_tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise ValueError("it is not a fast tokenizer")
        self.eos_ids = frozenset(i for i in eos_token_ids if i < vocab_size)
        if not self.eos_ids:
            raise ValueError("the model has no end-of-sequence token")
        added = backend.get_added_tokens_decoder()
        size = max(vocab_size, backend.get_vocab_size(), max(added, default=0) + 1)
        self.tokenizer = LLTokenizer(_describe(backend, self.eos_ids), size, sorted(self.eos_ids))

        # No text in a grammar matches a special token, so markers have to be named by id.
        self.marker_ids = {token.content: i for i, token in added.items() if self.tokenizer.is_special_token(i)}
        markers = "|".join(map(re.escape, sorted(self.marker_ids, key=len, reverse=True)))
        self.markers = re.compile(f"({markers or '(?!)'})")

        # A bitmask of the model's tokens, needed only if the tokenizer has more.
        self.known_to_model: NDArray[np.int32] | None = None
        if size > vocab_size:
            bits = np.arange(-(-vocab_size // 32) * 32) < vocab_size
            self.known_to_model = np.packbits(bits, bitorder="little").view(np.int32)


def _describe(backend: Any, eos_ids: Collection[int]) -> str:
    """The tokenizer's JSON, with `added_tokens` edited. Only that part is parsed, because the vocabulary is large."""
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
