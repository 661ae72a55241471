"""Masks the logits of requests that have a grammar. Grammars live on the host, and so need the previous token there."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.engine.input_buffers import upload
from aserve.engine.logprobs import SLICE_ROWS
from aserve.kernels.launch import cdiv
from aserve.kernels.penalties import unpack_bitmask
from aserve.scheduling.sequence import Sequence


def apply_grammar_masks(logits: Tensor, sequences: list[Sequence], counts: list[int]) -> dict[int, str]:
    """Each sequence has `counts[i]` adjacent rows of `logits`. Returns the error of each row whose grammar failed."""
    rows_of = {
        sequence: range(end - count, end)
        for sequence, count, end in zip(sequences, counts, accumulate(counts), strict=True)
        if sequence.request.grammar and not sequence.finished
    }
    rows = [row for own in rows_of.values() for row in own]
    if not rows:
        return {}
    device, vocab_size = logits.device, logits.shape[1]
    staged = torch.empty((len(rows), cdiv(vocab_size, 32)), dtype=torch.int32, pin_memory=logits.is_cuda)
    masks, errors, first = staged.numpy(), {}, 0
    for sequence, own in rows_of.items():
        try:
            _fill_masks(masks[first : first + len(own)], sequence)
        except Exception as error:  # A grammar's failure is its request's alone.
            errors[own[0]] = f"The grammar failed: {error}"
        first += len(own)
    bitmasks, places = staged.to(device, non_blocking=True).view(torch.uint8), upload(rows, torch.int64, device)
    for first in range(0, len(rows), SLICE_ROWS):  # Each slice is copied, and the warm-up measures no more than one.
        part = slice(first, first + SLICE_ROWS)
        banned = unpack_bitmask(~bitmasks[part], vocab_size)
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
