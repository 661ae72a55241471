"""Logprobs beyond the sampled token's: the top alternatives, requested ids, and the prompt's own tokens."""

import numpy as np
import torch
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.messages import LOWEST_LOGPROB, LogprobParams, TokenLogprobs

SLICE_ROWS = 128
"""Rows of logits that go through `log_softmax` at once, which bounds the memory for it."""


def wants_top_logprobs(params: LogprobParams | None) -> bool:
    return params is not None and bool(params.top or params.token_ids)


class PendingLogprobs:
    """Started on the device; `read` is valid once the step has finished.

    A token's logprob and its alternatives' come from one tensor, since clients compare them for equality.
    """

    def __init__(self, logits: Tensor, tokens: Tensor, params_by_row: list[LogprobParams]) -> None:
        self._params_by_row = params_by_row
        logprobs = logits.log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
        self._num_top = min(max(params.top for params in params_by_row), logits.shape[1])
        columns = [tokens.long()[:, None], logprobs.topk(self._num_top).indices]
        if most := max(len(params.token_ids) for params in params_by_row):
            padded = [params.token_ids + (0,) * (most - len(params.token_ids)) for params in params_by_row]
            columns.append(upload(padded, torch.int64, logits.device))
        ids = torch.cat(columns, dim=1)
        self._ids = ids.to("cpu", non_blocking=True)
        self._logprobs = logprobs.gather(1, ids).to("cpu", non_blocking=True)

    def read(self) -> list[TokenLogprobs]:
        ids, logprobs = self._ids.int().numpy(), self._logprobs.float().numpy()
        pairs = np.stack((ids, logprobs.view(np.int32)), axis=-1)[:, 1:]  # [rows, columns, 2]
        tops, requested = pairs[:, : self._num_top], pairs[:, self._num_top :]
        own = zip(self._params_by_row, ids[:, 0].tolist(), logprobs[:, 0].tolist(), tops, requested, strict=True)
        return [
            TokenLogprobs(token, logprob, top[: params.top].tobytes(), asked[: len(params.token_ids)].tobytes())
            for params, token, logprob, top, asked in own
        ]
