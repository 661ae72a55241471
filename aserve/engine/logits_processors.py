"""Changes to logits before sampling: penalties, biases, the minimum length and grammars.

They are made from the tokens on the host, so they survive retraction and need no state on the device.
"""

from array import array
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.engine.logprobs import SLICE_ROWS, wants_alternatives
from aserve.messages import Request
from aserve.scheduling.sequence import Sequence

_LARGEST_LOGIT = 1e30  # Still finite when divided by the lowest temperature.


def samples_late(request: Request) -> bool:
    """Whether it needs more than the captured sampler does."""
    return needs_adjustment(request) or wants_alternatives(request.logprob_params)


def needs_adjustment(request: Request) -> bool:
    chosen = request.sampling
    return bool(request.grammar or chosen.logit_bias or chosen.min_new_tokens or _is_penalized(request))


def _is_penalized(request: Request) -> bool:
    chosen = request.sampling
    return bool(chosen.frequency_penalty or chosen.presence_penalty or chosen.repetition_penalty != 1.0)


class _Row(NamedTuple):
    """A row of logits, for the token after a request's output and the first `depth` of its drafts."""

    sequence: Sequence
    depth: int

    @property
    def generated(self) -> int:
        return self.sequence.generated + self.depth

    def output(self) -> bytes:
        sequence = self.sequence
        return (sequence.tokens[sequence.prompt_length :] + array("i", sequence.drafts[: self.depth])).tobytes()


def adjust_logits(logits: Tensor, sequences: list[Sequence], counts: list[int]) -> dict[int, str]:
    """Each sequence has `counts[i]` adjacent rows of `logits`. Returns the error of each row whose grammar failed."""
    rows = (_Row(sequence, depth) for sequence, count in zip(sequences, counts, strict=True) for depth in range(count))
    live = {index: row for index, row in enumerate(rows) if not row.sequence.finished}
    _penalize(logits, {i: row for i, row in live.items() if _is_penalized(row.sequence.request) and row.generated})
    _bias(logits, live)
    return _constrain(logits, {i: row for i, row in live.items() if row.sequence.request.grammar})


def _penalize(logits: Tensor, rows: dict[int, _Row]) -> None:
    if not rows:
        return
    device, flat = logits.device, logits.view(-1)
    outputs = b"".join(row.output() for row in rows.values())
    owners = np.repeat(np.arange(len(rows)), [row.generated for row in rows.values()])
    places = np.fromiter(rows, np.int64)[owners] * logits.shape[1] + np.frombuffer(outputs, np.int32)
    chosen = [row.sequence.request.sampling for row in rows.values()]
    table = upload(
        [(c.repetition_penalty, c.presence_penalty, c.frequency_penalty) for c in chosen], flat.dtype, device
    )
    index, owner = upload(np.stack([places, owners]), torch.int64, device)
    repetition, presence, frequency = table[owner].unbind(1)
    repetition = repetition.clamp(min=1 / _LARGEST_LOGIT)
    seen = flat[index]
    # A repeated token is assigned the same value each time, and then pays the frequency penalty each time.
    flat[index] = torch.where(seen > 0, seen / repetition, seen * repetition).clamp(max=_LARGEST_LOGIT) - presence
    flat.index_add_(0, index, frequency, alpha=-1)


def _bias(logits: Tensor, rows: dict[int, _Row]) -> None:
    places, biases = [], []
    for index, row in rows.items():
        sequence, chosen = row.sequence, row.sequence.request.sampling
        if chosen.logit_bias:
            tokens, values = sequence.logit_bias
            places.append(tokens + index * logits.shape[1])
            biases.append(values.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))
        if row.generated < chosen.min_new_tokens and not sequence.request.grammar:
            places.append(np.fromiter(chosen.stop_token_ids, np.int64) + index * logits.shape[1])
            biases.append(np.full(len(chosen.stop_token_ids), -np.inf))
    if places:
        index_tensor = upload(np.concatenate(places), torch.int64, logits.device)
        logits.view(-1).index_add_(0, index_tensor, upload(np.concatenate(biases), logits.dtype, logits.device))


def _constrain(logits: Tensor, rows: dict[int, _Row]) -> dict[int, str]:
    if not rows:
        return {}
    device, vocabulary = logits.device, logits.shape[1]
    staged = torch.empty((len(rows), -(-vocabulary // 32)), dtype=torch.int32, pin_memory=logits.is_cuda)
    masks, errors, first = staged.numpy(), {}, 0
    for sequence, own in groupby(rows, key=lambda index: rows[index].sequence):
        indices = list(own)
        try:
            _fill_masks(masks[first : first + len(indices)], sequence)
        except Exception as error:  # A grammar's failure is its request's alone.
            errors[indices[0]] = f"The grammar failed: {error}"
        first += len(indices)
    octets = staged.to(device, non_blocking=True).view(torch.uint8)
    bits = upload([1 << bit for bit in range(8)], torch.uint8, device)
    places = upload(list(rows), torch.int64, device)
    for first in range(0, len(rows), SLICE_ROWS):  # Each slice is copied, and the warm-up measures no more than one.
        part = slice(first, first + SLICE_ROWS)
        banned = ((octets[part, :, None] & bits) == 0).flatten(1)[:, :vocabulary]
        logits[places[part]] = logits[places[part]].masked_fill_(banned, -torch.inf)
    return errors


def _fill_masks(masks: NDArray[np.int32], sequence: Sequence) -> None:
    """Walks the grammar along the drafts and back. Rows behind a draft that it forbids, or that ends it, go unused."""
    grammar, chosen = sequence.request.grammar, sequence.request.sampling
    assert grammar is not None
    depth = 0
    for depth, mask in enumerate(masks):
        grammar.fill_mask(mask)
        if sequence.generated + depth < chosen.min_new_tokens:
            without_stops = mask.copy()
            for token in chosen.stop_token_ids:
                without_stops.view(np.uint8)[token // 8] &= 255 ^ 1 << token % 8
            if without_stops.any():  # Otherwise the grammar can only end, and it wins.
                mask[:] = without_stops
        if depth == len(masks) - 1:
            break
        draft = sequence.drafts[depth]
        if not mask[draft // 32] >> draft % 32 & 1 or draft in chosen.stop_token_ids:
            break
        grammar.advance(draft)
    if depth:
        grammar.rollback(depth)
