"""Logprobs beyond the sampled token's: alternatives, chosen ids, and the prompt's own tokens."""

import torch
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.messages import LOWEST_LOGPROB, LogprobParams, TokenLogprobs

SLICE_ROWS = 128
"""Rows of logits that are scored at once, which bounds the memory for it."""


def wants_alternatives(logprob_params: LogprobParams | None) -> bool:
    return logprob_params is not None and bool(logprob_params.top or logprob_params.token_ids)


class PendingLogprobs:
    """Started on the device; `read` is valid once the step has finished.

    A token's logprob and its alternatives' come from one tensor, since clients compare them for equality.
    """

    def __init__(self, logits: Tensor, tokens: Tensor, logprob_params_by_row: list[LogprobParams]) -> None:
        self._params_by_row = logprob_params_by_row
        logprobs = logits.log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
        self._top = min(max(logprob_params.top for logprob_params in logprob_params_by_row), logits.shape[1])
        columns = [tokens.long()[:, None], logprobs.topk(self._top).indices]
        if most := max(len(logprob_params.token_ids) for logprob_params in logprob_params_by_row):
            padded = [
                logprob_params.token_ids + (0,) * (most - len(logprob_params.token_ids))
                for logprob_params in logprob_params_by_row
            ]
            columns.append(upload(padded, torch.int64, logits.device))
        ids = torch.cat(columns, dim=1)
        self._ids = ids.to("cpu", non_blocking=True)
        self._logprobs = logprobs.gather(1, ids).to("cpu", non_blocking=True)

    def read(self) -> list[TokenLogprobs]:
        scores = []
        for logprob_params, ids, logprobs in zip(
            self._params_by_row, self._ids.tolist(), self._logprobs.tolist(), strict=True
        ):
            (token, logprob), *pairs = zip(ids, logprobs, strict=True)
            top, requested = (
                pairs[: self._top][: logprob_params.top],
                pairs[self._top :][: len(logprob_params.token_ids)],
            )
            scores.append(TokenLogprobs(token, logprob, tuple(top), tuple(requested)))
        return scores
