"""Reranking, in SGLang's shape and in Cohere's, and from Python."""

from dataclasses import dataclass

from aserve.api.budgets import MAX_ENTRIES
from aserve.api.dialects.openai import read_model
from aserve.api.dialects.pooling.base import PoolingRequest
from aserve.api.parsing.fields import Fields
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int  # Among the documents as they were given.
    score: float
    document: str


class RerankRequest(PoolingRequest):
    """SGLang's, whose reply is a bare list."""

    def __init__(self, body: Fields, served: ServedModel, max_tokens: int) -> None:
        super().__init__(body, served, max_tokens)
        body.require("query", "documents")
        self.model = read_model(body, served)
        query, given = body.string("query"), body.items("documents", MAX_ENTRIES)
        texts = [document.get("text") if isinstance(document, dict) else document for document in given]
        self._documents = [text for text in texts if isinstance(text, str)]
        if not given or len(self._documents) < len(given):
            raise body.invalid("documents", "a list of one or more strings, or of objects with a text")
        self._top_n = body.integer("top_n", 0, low=0) or None  # vLLM's 0 is all.
        self.returns_documents = body.flag("return_documents", True)
        self._use_activation = body.flag("use_activation", True)
        self.set_pairs(body, ("query", "documents"), [query], self._documents)

    def ranking(self, deltas: list[Delta]) -> list[RankedDocument]:
        scores = self.pair_scores(deltas, self._use_activation)
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top_n]
        return [RankedDocument(index=index, score=scores[index], document=self._documents[index]) for index in best]

    def serialize_response(self, deltas: list[Delta]) -> object:
        return [
            {"score": one.score, "index": one.index, **({"document": one.document} if self.returns_documents else {})}
            for one in self.ranking(deltas)
        ]


class CohereRerankRequest(RerankRequest):
    def serialize_response(self, deltas: list[Delta]) -> object:
        results = [
            {
                "index": one.index,
                "relevance_score": one.score,
                **({"document": {"text": one.document}} if self.returns_documents else {}),
            }
            for one in self.ranking(deltas)
        ]
        return {"id": self.rid, "model": self.model, "results": results, "usage": self.usage}
