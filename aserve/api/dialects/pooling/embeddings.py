"""OpenAI's /v1/embeddings, SGLang's /encode, and /v1/classify: one result for each input."""

import base64
import time

from aserve.api.dialects.openai import read_model
from aserve.api.dialects.pooling.base import PoolingRequest, Vectors, normalized, sigmoid, softmax
from aserve.api.parsing.fields import Fields
from aserve.api.parsing.sampling_params import read_prompts
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta
from aserve.errors import RequestError


class _VectorRequest(PoolingRequest):
    def __init__(self, body: Fields, served: ServedModel, max_tokens: int, task: str | None, field: str) -> None:
        super().__init__(body, served, max_tokens, task)
        body.require(field)
        self.model = read_model(body, served)
        if self.pooling.normalizes and not body.flag("normalize", True):
            raise RequestError("normalize cannot be false, because normalizing is a stage of this model.")
        self._normalizes = body.flag("normalize", self.pooling.normalizes and self._dimensions is not None)
        if self._normalizes and self.pooling.task != "embed":
            raise RequestError("normalize is refused, because this model gives scores and no embeddings.")
        body.refuse(dict.fromkeys(("instruction", "instruct"), "an instruction here (put it before the text)"))
        prompts, self.is_batch = read_prompts(body, field, served)
        self.set_inputs(field, prompts)

    def vectors(self, deltas: list[Delta]) -> Vectors:
        vectors = super().vectors(deltas)
        return normalized(vectors) if self._normalizes else vectors


class EmbeddingRequest(_VectorRequest):
    def __init__(self, body: Fields, served: ServedModel, max_tokens: int) -> None:
        self._is_base64 = body.choice("encoding_format", ["float", "base64"], "float") == "base64"
        super().__init__(body, served, max_tokens, "embed", "input")

    def serialize_response(self, deltas: list[Delta]) -> object:
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._is_base64 else vector,
            }
            for index, vector in enumerate(self.vectors(deltas))
        ]
        return {"object": "list", "model": self.model, "data": data, "usage": self.usage}


class EncodeRequest(_VectorRequest):
    """Of a classifier or a reward model, the `embedding` is the logits."""

    def __init__(self, body: Fields, served: ServedModel, max_tokens: int) -> None:
        if body.get("text") is not None and body.get("input_ids") is not None:
            raise RequestError("The request has both text and input_ids; send one of them.")
        super().__init__(body, served, max_tokens, None, body.resolve_alias("text", "input_ids"))

    def serialize_response(self, deltas: list[Delta]) -> object:
        replies = [
            {
                "embedding": vector,
                "meta_info": {
                    "id": delta.sample.rid,
                    "prompt_tokens": len(delta.sample.prompt),
                    "cached_tokens": delta.sample.prefill.cached_tokens,
                    "e2e_latency": delta.finish and delta.finish.e2e_latency,
                },
            }
            for delta, vector in zip(deltas, self.vectors(deltas), strict=True)
        ]
        return replies if self.is_batch else replies[0]


class ClassifyRequest(_VectorRequest):
    def __init__(self, body: Fields, served: ServedModel, max_tokens: int) -> None:
        self._use_activation = body.flag("use_activation", True)
        super().__init__(body, served, max_tokens, "classify", "input")

    def serialize_response(self, deltas: list[Delta]) -> object:
        config, size, logits = self.served.checkpoint.config, self.pooling.size, self.vectors(deltas)
        if not self._use_activation:
            probs = logits
        elif self.pooling.applies_sigmoid or config.problem_type == "multi_label_classification":
            probs = sigmoid(logits)
        else:
            probs = logits if size == 1 or config.problem_type == "regression" else softmax(logits)
        data = [
            {"index": index, "label": config.id2label.get(best, f"LABEL_{best}"), "probs": row, "num_classes": size}
            for index, (row, best) in enumerate(zip(probs, logits.argmax(axis=1).tolist(), strict=True))
        ]
        envelope = {"id": self.rid, "object": "list", "created": int(time.time()), "model": self.model}
        return {**envelope, "data": data, "usage": self.usage}
