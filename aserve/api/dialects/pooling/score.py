"""/v1/score, which is two routes under one name: vLLM's scores pairs of texts, and SGLang's scores labels."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aserve.api.adapters import read_adapter_name
from aserve.api.budgets import MAX_ENTRIES
from aserve.api.dialects.openai import read_model
from aserve.api.dialects.pooling.base import PoolingRequest, Vectors, prompt_only_options, softmax
from aserve.api.parsing.fields import Fields, pack_ids
from aserve.api.parsing.sampling_params import UNSUPPORTED, read_prompts, read_rid
from aserve.api.served_model import ServedModel
from aserve.api.types import ApiRequest, Delta, GenerateInput
from aserve.errors import RequestError
from aserve.messages import LogprobParams
from aserve.tokenization.tokenizer import MAX_TOKENIZED


def score_request(body: Fields, served: ServedModel, max_tokens: int) -> ApiRequest:
    if body.get("query") is None:
        return _PairScoreRequest(body, served, max_tokens)
    return (
        _ClassScoreRequest(body, served, max_tokens) if served.checkpoint.pooling else _TokenScoreRequest(body, served)
    )


class _PairScoreRequest(PoolingRequest):
    def __init__(self, body: Fields, served: ServedModel, max_tokens: int) -> None:
        super().__init__(body, served, max_tokens)
        names = body.resolve_alias("text_1", "queries", "data_1"), body.resolve_alias("text_2", "documents", "data_2")
        body.require(*names)
        queries, documents = (body.strings(name, MAX_ENTRIES) for name in names)
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(f"{names[0]} must hold one text, or as many as {names[1]}, which must not be empty.")
        self._model, self._use_activation = read_model(body, served), body.flag("use_activation", True)
        self.set_pairs(body, names, queries, documents)

    def serialize_response(self, deltas: list[Delta]) -> object:
        scores = self.pair_scores(deltas, self._use_activation)
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        envelope = {"id": self.rid, "object": "list", "created": int(time.time()), "model": self._model}
        return {**envelope, "data": data, "usage": self.usage}


class _ClassScoreRequest(PoolingRequest):
    """A classifier's logits for each item."""

    def __init__(self, body: Fields, served: ServedModel, max_tokens: int) -> None:
        super().__init__(body, served, max_tokens, "classify")
        body.refuse({"label_token_ids": "choosing the labels of a classifier"})
        self._model, self._applies_softmax = read_model(body, served), body.flag("apply_softmax")
        self.set_inputs("query with items", _read_joined(body, served))

    def serialize_response(self, deltas: list[Delta]) -> object:
        logits = self.vectors(deltas)
        return _scoring_reply(self._model, softmax(logits) if self._applies_softmax else logits, deltas)


class _TokenScoreRequest(ApiRequest):
    """From a generating model, the probability of each label as the next token."""

    def __init__(self, body: Fields, served: ServedModel) -> None:
        body.refuse(UNSUPPORTED | {"stream": "streaming here"})
        labels = body.ids("label_token_ids", served.vocab_size, MAX_ENTRIES)
        if not labels:
            raise RequestError("label_token_ids is required, since this model generates text.")
        self._model, self._applies_softmax = read_model(body, served), body.flag("apply_softmax")
        rid, options, wanted = read_rid(body), prompt_only_options(body, 1), LogprobParams(token_ids=tuple(labels))
        options = replace(options, adapter=read_adapter_name(body, served.settings))
        prompts = _read_joined(body, served)
        self.inputs = [GenerateInput(f"{rid}_{index}", prompt, options, wanted) for index, prompt in enumerate(prompts)]

    def serialize_response(self, deltas: list[Delta]) -> object:
        if not all(delta.logprobs for delta in deltas):
            raise RequestError("The request was aborted.")
        logprobs = np.array([[logprob for _, logprob in delta.logprobs[0].requested] for delta in deltas], np.float32)
        return _scoring_reply(self._model, softmax(logprobs) if self._applies_softmax else np.exp(logprobs), deltas)


def _read_joined(body: Fields, served: ServedModel) -> list[str | Sequence[int]]:
    """The query before each item, or with `item_first` behind it."""
    body.require("items")
    query, (items, _) = body.get("query"), read_prompts(body, "items", served)
    is_text, is_query_first = isinstance(query, str), not body.flag("item_first")
    if not is_text:
        query = pack_ids("query", query, served.vocab_size)
    if any(isinstance(item, str) != is_text for item in items):
        raise RequestError("query and items must both be text, or both be token ids.")
    if len(query) * len(items) > (most := MAX_TOKENIZED * (4 if is_text else 1)):
        raise RequestError(f"query's length times the number of items exceeds {most}; send fewer items at a time.")
    return [query + item if is_query_first else item + query for item in items]


def _scoring_reply(model: str, scores: Vectors, deltas: list[Delta]) -> object:
    tokens = sum(len(delta.sample.prompt) for delta in deltas)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "scoring", "model": model, "scores": scores, "usage": usage}
