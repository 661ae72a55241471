"""Logits processors: penalties, biases, the minimum length and grammars.

They work from the tokens on the host, so they survive retraction and need no state on the device.
"""

from array import array
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.engine.logprobs import SLICE_ROWS
from aserve.scheduling.sequence import Sequence

_LARGEST_LOGIT = 1e30  # Still finite when divided by the lowest temperature.


class _Row(NamedTuple):
    """A row of logits, for the token after a request's output and the first `depth` of its drafts."""

    sequence: Sequence
    depth: int

    @property
    def num_generated(self) -> int:
        return self.sequence.num_generated + self.depth

    def output(self) -> bytes:
        sequence = self.sequence
        return (sequence.tokens[sequence.prompt_length :] + array("i", sequence.drafts[: self.depth])).tobytes()


def apply_logits_processors(logits: Tensor, sequences: list[Sequence], counts: list[int]) -> dict[int, str]:
    """Each sequence has `counts[i]` adjacent rows of `logits`. Returns the error of each row whose grammar failed."""
    rows = (_Row(sequence, depth) for sequence, count in zip(sequences, counts, strict=True) for depth in range(count))
    live = {index: row for index, row in enumerate(rows) if not row.sequence.finished}
    penalized = {index: row for index, row in live.items() if row.sequence.request.sampling.has_penalties}
    _apply_penalties(logits, {index: row for index, row in penalized.items() if row.num_generated})
    _apply_bias(logits, live)
    return _apply_grammars(logits, {i: row for i, row in live.items() if row.sequence.request.grammar})


def _apply_penalties(logits: Tensor, rows: dict[int, _Row]) -> None:
    if not rows:
        return
    device, flat = logits.device, logits.view(-1)
    outputs = b"".join(row.output() for row in rows.values())
    owners = np.repeat(np.arange(len(rows)), [row.num_generated for row in rows.values()])
    places = np.fromiter(rows, np.int64)[owners] * logits.shape[1] + np.frombuffer(outputs, np.int32)
    params = [row.sequence.request.sampling for row in rows.values()]
    table = upload(
        [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params], flat.dtype, device
    )
    index, owner = upload(np.stack([places, owners]), torch.int64, device)
    repetition, presence, frequency = table[owner].unbind(1)
    repetition = repetition.clamp(min=1 / _LARGEST_LOGIT)
    seen = flat[index]
    # A repeated token is assigned the same value each time, and then pays the frequency penalty each time.
    flat[index] = torch.where(seen > 0, seen / repetition, seen * repetition).clamp(max=_LARGEST_LOGIT) - presence
    flat.index_add_(0, index, frequency, alpha=-1)


def _apply_bias(logits: Tensor, rows: dict[int, _Row]) -> None:
    places, biases = [], []
    for index, row in rows.items():
        sequence, sampling = row.sequence, row.sequence.request.sampling
        if sampling.logit_bias:
            tokens, values = sequence.logit_bias
            places.append(tokens + index * logits.shape[1])
            biases.append(values.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))
        if row.num_generated < sampling.min_new_tokens and not sequence.request.grammar:
            places.append(np.fromiter(sampling.stop_token_ids, np.int64) + index * logits.shape[1])
            biases.append(np.full(len(sampling.stop_token_ids), -np.inf))
    if places:
        index_tensor = upload(np.concatenate(places), torch.int64, logits.device)
        logits.view(-1).index_add_(0, index_tensor, upload(np.concatenate(biases), logits.dtype, logits.device))


def _apply_grammars(logits: Tensor, rows: dict[int, _Row]) -> dict[int, str]:
    if not rows:
        return {}
    device, vocab_size = logits.device, logits.shape[1]
    staged = torch.empty((len(rows), -(-vocab_size // 32)), dtype=torch.int32, pin_memory=logits.is_cuda)
    masks, errors, first = staged.numpy(), {}, 0
    for sequence, own in groupby(rows, key=lambda index: rows[index].sequence):
        indices = list(own)
        try:
            _fill_masks(masks[first : first + len(indices)], sequence)
        except Exception as error:  # A grammar's failure is its request's alone.
            errors[indices[0]] = f"The grammar failed: {error}"
        first += len(indices)
    mask_bytes = staged.to(device, non_blocking=True).view(torch.uint8)
    bits = upload([1 << bit for bit in range(8)], torch.uint8, device)
    places = upload(list(rows), torch.int64, device)
    for first in range(0, len(rows), SLICE_ROWS):  # Each slice is copied, and the warm-up measures no more than one.
        part = slice(first, first + SLICE_ROWS)
        banned = ((mask_bytes[part, :, None] & bits) == 0).flatten(1)[:, :vocab_size]
        logits[places[part]] = logits[places[part]].masked_fill_(banned, -torch.inf)
    return errors


def _fill_masks(masks: NDArray[np.int32], sequence: Sequence) -> None:
    """Walks the grammar along the drafts and back. Rows behind a draft that it forbids, or that ends it, go unused."""
    grammar, sampling = sequence.request.grammar, sequence.request.sampling
    assert grammar is not None
    depth = 0
    for depth, mask in enumerate(masks):
        grammar.fill_mask(mask)
        if sequence.num_generated + depth < sampling.min_new_tokens:
            without_stops = mask.copy()
            for token in sampling.stop_token_ids:
                without_stops.view(np.uint8)[token // 8] &= 255 ^ 1 << token % 8
            if without_stops.any():  # Otherwise the grammar can only end, and it wins.
                mask[:] = without_stops
        if depth == len(masks) - 1:
            break
        draft = sequence.drafts[depth]
        if not mask[draft // 32] >> draft % 32 & 1 or draft in sampling.stop_token_ids:
            break
        grammar.advance(draft)
    if depth:
        grammar.rollback(depth)
