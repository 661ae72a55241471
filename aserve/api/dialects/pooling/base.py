"""What the pooling routes share: from texts, pairs or ids to the engine's inputs, and from its vectors to scores."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aserve.api.budgets import MAX_ENTRIES
from aserve.api.parsing.fields import Fields, pack_ids
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_rid, read_scheduling
from aserve.api.served_model import ROUTES_OF_TASK, ServedModel
from aserve.api.types import ApiRequest, Delta, GenerateInput, GenerationOptions, SchedulingParams
from aserve.errors import RequestError, first_line
from aserve.messages import PoolingParams, SamplingParams
from aserve.tokenization.detokenize import DetokenizeParams
from aserve.tokenization.pooling_inputs import Encoded, InputEncoder, Text
from aserve.tokenization.tokenizer import MAX_TOKENIZED

Vectors = NDArray[np.float32]

_UNSUPPORTED = {name: feature for name, feature in UNSUPPORTED.items() if name != "truncate_prompt_tokens"} | {
    "lora_path": "LoRA adapters for pooling",
    "stream": "streaming here",
    "messages": "chats as input here (render the chat, and send its text)",
    "max_tokens_per_doc": "this way of truncating (use truncate_prompt_tokens)",
    "max_tokens_per_query": "this way of truncating (use truncate_prompt_tokens)",
    "max_chunks_per_doc": "splitting documents",
    "rank_fields": "documents with fields",
    "embed_dtype": "choosing the vectors' type",
    "endianness": "choosing the byte order",
}
_READS_PAIRS = re.compile(r"""['"]document['"]""")  # A template that knows the roles `query` and `document`.


def prompt_only_options(body: Fields, max_tokens: int = 0) -> GenerationOptions:
    scheduling = read_scheduling(body, SchedulingParams())
    return GenerationOptions(max_tokens, SamplingParams(0), DetokenizeParams(), None, 1, scheduling)


class PoolingRequest(ApiRequest):
    """A subclass reads its fields, and then calls `set_inputs` or `set_pairs`. Those tokenize, and so may be slow."""

    def __init__(self, body: Fields, served: ServedModel, max_tokens: int, task: str | None = None) -> None:
        """`task` is the one that the route needs, if it cannot do with either."""
        pooling = served.checkpoint.pooling
        if pooling is None:
            raise RequestError("This model generates text; to embed with it, start the server with --runner pooling.")
        if task not in (None, pooling.task):
            other = ROUTES_OF_TASK[pooling.task]
            raise RequestError(f"This model's task is to {pooling.task}, not to {task}; use {other}.")
        body.refuse(_UNSUPPORTED)
        self.served, self.pooling, self.rid = served, pooling, read_rid(body)
        self._options = prompt_only_options(body)
        self._add_special_tokens = body.flag("add_special_tokens", True)
        asked = body.integer("truncate_prompt_tokens", low=-1, high=max_tokens)
        if asked == 0:
            raise body.invalid("truncate_prompt_tokens", "positive, or -1 for the model's limit")
        self._limit = max_tokens if asked in (None, -1) else asked
        self._truncates = asked is not None or served.settings.allow_auto_truncate
        own_side = served.tokenizer.hf.truncation_side if served.tokenizer else "right"
        self._cuts_start = body.choice("truncation_side", ["left", "right"], own_side) == "left"
        self._prompt_name = body.string("prompt_name")
        if self._prompt_name and self._prompt_name not in pooling.prompts:
            raise body.invalid("prompt_name", f"empty, or one of this model's prompts, {list(pooling.prompts)}")
        # It goes before each text or query, or is a chat template's system message.
        self._prompt = (
            pooling.default_prompt if self._prompt_name is None else pooling.prompts.get(self._prompt_name, "")
        )
        self._dimensions = body.integer("dimensions", low=1, high=pooling.size)
        if self._dimensions and pooling.task != "embed":
            raise RequestError("dimensions is refused, because this model gives scores and no embeddings.")
        trained = served.checkpoint.stored_config.get("matryoshka_dimensions")
        if trained and self._dimensions not in (None, pooling.size, *trained):
            raise body.invalid("dimensions", f"one of {trained}, for which this model was trained")
        self._pair_indices: list[list[int]] = []

    def set_inputs(
        self, name: str, prompts: Sequence[Text | Sequence[int]], field_of: Callable[[int], str] | None = None
    ) -> None:
        """A tuple is a pair of texts. Errors say `name` with the prompt's index, or what `field_of` makes of that."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str | tuple)]
        if self._prompt_name and len(texts) < len(prompts):
            raise RequestError("prompt_name is refused beside token ids, which are never added to.")
        encoded_texts = self._encode(texts)
        self.inputs = inputs = []
        total = 0
        for index, prompt in enumerate(prompts):
            field = field_of(index) if field_of else _entry(name, index, prompts)
            if isinstance(prompt, str | tuple):
                listed, second_segment = next(encoded_texts)
                ids = pack_ids(f"the tokenized {field}", listed, self.served.vocab_size)
            elif self._truncates:
                ids, second_segment = prompt[-self._limit :] if self._cuts_start else prompt[: self._limit], None
            else:
                ids, second_segment = prompt, None
            self._check_length(field, len(ids))
            if (total := total + len(ids)) > MAX_TOKENIZED:
                raise RequestError(f"{name} has more than {MAX_TOKENIZED} tokens, the most that one request may.")
            rid = f"{self.rid}_{index}" if len(prompts) > 1 else self.rid
            inputs.append(GenerateInput(rid, self._unpadded(ids), self._options, pooling=PoolingParams(second_segment)))

    def set_pairs(self, body: Fields, names: tuple[str, str], queries: list[str], documents: list[str]) -> None:
        """A cross-encoder reads each pair together. An embedder reads each text once, and is scored by cosines.

        There is one query, or one for each document. `names` are the fields of the two.
        """
        pairs = [(queries[index % len(queries)], document) for index, document in enumerate(documents)]
        name = " with ".join(names)
        field = body.resolve_alias("instruction", "instruct")
        if instruction := body.string(field):
            if not (self.pooling.task == "classify" and self._has_pair_template):
                raise RequestError(f"{field} is refused, because this model has no chat template for pairs.")
            if self._prompt_name:
                raise RequestError(f"The request has both {field} and prompt_name; send one of them.")
            self._prompt = instruction
        if self.pooling.task == "embed":
            indices: dict[str, int] = {}
            self._pair_indices = [[indices.setdefault(text, len(indices)) for text in pair] for pair in pairs]
            if len(indices) > MAX_ENTRIES:
                raise RequestError(f"{name} has {len(indices)} distinct texts, and the limit is {MAX_ENTRIES}.")
            fields = {
                text: _entry(own_name, index, texts)
                for own_name, texts in zip(names, (queries, documents), strict=True)
                for index, text in enumerate(texts)
            }
            distinct = list(indices)
            self.set_inputs(name, distinct, lambda index: fields[distinct[index]])
            return
        if self.pooling.size != 1:
            raise RequestError(f"This model has {self.pooling.size} labels, and a score needs one; use /v1/classify.")
        if self.pooling.label_tokens and not self._has_pair_template:
            raise RequestError(
                "This reranker needs a chat template for the roles query and document; start the server with "
                "--chat-template."
            )
        self.set_inputs(name, pairs)

    def vectors(self, deltas: list[Delta]) -> Vectors:
        """[inputs, size]"""
        if any(not delta.sample.prefill.pooled for delta in deltas):
            raise RequestError("The request was aborted.")
        joined = bytearray().join(delta.sample.prefill.pooled for delta in deltas)
        return np.frombuffer(joined, np.float32).reshape(len(deltas), -1)[:, : self._dimensions]

    def pair_scores(self, deltas: list[Delta], use_activation: bool = True) -> list[float]:
        vectors = self.vectors(deltas)
        if self.pooling.task == "embed":
            return normalized(vectors)[self._pair_indices].prod(axis=1).sum(axis=1).tolist()
        return (sigmoid(vectors) if use_activation and self.pooling.applies_sigmoid else vectors)[:, 0].tolist()

    @property
    def usage(self) -> dict[str, int]:
        tokens = sum(len(gen_input.prompt) for gen_input in self.inputs)
        return {"prompt_tokens": tokens, "total_tokens": tokens}

    @property
    def _has_pair_template(self) -> bool:
        template = self.served.template
        return bool(template and template.text and _READS_PAIRS.search(template.text))

    def _encode(self, texts: list[Text]) -> Iterator[Encoded]:
        """All are pairs, or none is."""
        tokenizer = self.served.require_tokenizer("A text")
        encoder = InputEncoder(tokenizer, self._limit, self._truncates, self._cuts_start, self._add_special_tokens)
        renders = self.pooling.uses_chat_template if isinstance(texts[0], str) else self._has_pair_template
        if (prompt := self._prompt) and not renders:
            texts = [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]
        if not renders:
            yield from encoder.encode(texts)
            return
        for text in texts:
            query, last = (None, text) if isinstance(text, str) else text
            yield encoder.encode_rendered(partial(self._render, query), last)

    def _render(self, query: str | None, text: str) -> str:
        """With the roles that sentence-transformers and vLLM give a template."""
        turns = {"system": self._prompt} if self._prompt else {}
        turns |= {"user": text} if query is None else {"query": query, "document": text}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        hf, template = self.served.require_tokenizer("A text").hf, self.served.template
        options: dict[str, Any] = {
            **self.pooling.template_kwargs,
            **(self.served.settings.default_chat_template_kwargs or {}),
        }
        try:
            return hf.apply_chat_template(messages, chat_template=template and template.text, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise RequestError(f"The chat template refuses this input: {first_line(error)}") from None

    def _check_length(self, field: str, length: int) -> None:
        if not length:
            raise RequestError(f"{field} is empty: it has no tokens.")
        if length > self._limit:  # Tokenizing stops soon after the limit, so the true length is unknown.
            remedy = "shorten the query" if self._truncates else "shorten it, or set truncate_prompt_tokens to -1"
            raise RequestError(
                f"This model's maximum context length is {self._limit} tokens, but {field} has at least {length}; "
                f"{remedy}."
            )

    def _unpadded(self, ids: Sequence[int]) -> Sequence[int]:
        """transformers classifies a decoder's last token that is not padding, and the end of a text often pads too."""
        end = len(ids)
        if self.pooling.has_classifier and not self.pooling.is_encoder:
            while end > 1 and ids[end - 1] == self.served.checkpoint.config.pad_token_id:
                end -= 1
        return ids[:end]


def _entry(name: str, index: int, entries: Sequence[object]) -> str:
    return f"{name}[{index}]" if len(entries) > 1 else name


def normalized(vectors: Vectors) -> Vectors:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))


def sigmoid(logits: Vectors) -> Vectors:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Vectors) -> Vectors:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
