"""Logprobs beyond the sampled token's: alternatives, chosen ids, and the prompt's own tokens."""

import torch
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.messages import LOWEST_LOGPROB, Scoring, TokenScore

SLICE_ROWS = 128
"""Rows of logits that are scored at once, which bounds the memory for it."""


def wants_alternatives(scoring: Scoring | None) -> bool:
    return scoring is not None and bool(scoring.top or scoring.token_ids)


class Scores:
    """Started on the device; `read` is valid once the step has finished.

    A token's logprob and its alternatives' come from one tensor, since clients compare them for equality.
    """

    def __init__(self, logits: Tensor, tokens: Tensor, scorings: list[Scoring]) -> None:
        self._scorings = scorings
        logprobs = logits.log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
        self._top = min(max(scoring.top for scoring in scorings), logits.shape[1])
        columns = [tokens.long()[:, None], logprobs.topk(self._top).indices]
        if most := max(len(scoring.token_ids) for scoring in scorings):
            padded = [scoring.token_ids + (0,) * (most - len(scoring.token_ids)) for scoring in scorings]
            columns.append(upload(padded, torch.int64, logits.device))
        ids = torch.cat(columns, dim=1)
        self._ids = ids.to("cpu", non_blocking=True)
        self._logprobs = logprobs.gather(1, ids).to("cpu", non_blocking=True)

    def read(self) -> list[TokenScore]:
        scores = []
        for scoring, ids, logprobs in zip(self._scorings, self._ids.tolist(), self._logprobs.tolist(), strict=True):
            (token, logprob), *pairs = zip(ids, logprobs, strict=True)
            top, requested = pairs[: self._top][: scoring.top], pairs[self._top :][: len(scoring.token_ids)]
            scores.append(TokenScore(token, logprob, tuple(top), tuple(requested)))
        return scores
