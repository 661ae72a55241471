"""Changes to logits before sampling: penalties, biases, the minimum length and grammars.

They are made from the tokens on the host, so they survive retraction and need no state on the device.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aserve.engine.staging import upload
from aserve.messages import Request
from aserve.scheduling.sequence import Sequence

_LARGEST_LOGIT = 1e30  # Still finite when divided by the lowest temperature.


def needs_adjustment(request: Request) -> bool:
    chosen = request.sampling
    return bool(request.grammar or chosen.logit_bias or chosen.min_new_tokens or _is_penalized(request))


def _is_penalized(request: Request) -> bool:
    chosen = request.sampling
    return bool(chosen.frequency_penalty or chosen.presence_penalty or chosen.repetition_penalty != 1.0)


def adjust_logits(logits: Tensor, sequences: list[Sequence]) -> dict[int, str]:
    """Row i of `logits` belongs to `sequences[i]`. Returns the error of each row whose grammar failed."""
    live = {index: sequence for index, sequence in enumerate(sequences) if not sequence.finished}
    _penalize(logits, {i: s for i, s in live.items() if _is_penalized(s.request) and s.generated})
    _bias(logits, live)
    return _constrain(logits, {i: s for i, s in live.items() if s.request.grammar})


def _penalize(logits: Tensor, sequences: dict[int, Sequence]) -> None:
    if not sequences:
        return
    device, flat = logits.device, logits.view(-1)
    outputs = b"".join(sequence.tokens[sequence.prompt_length :].tobytes() for sequence in sequences.values())
    owners = np.repeat(np.arange(len(sequences)), [sequence.generated for sequence in sequences.values()])
    places = np.fromiter(sequences, np.int64)[owners] * logits.shape[1] + np.frombuffer(outputs, np.int32)
    chosen = [sequence.request.sampling for sequence in sequences.values()]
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


def _bias(logits: Tensor, sequences: dict[int, Sequence]) -> None:
    biases: dict[int, float] = {}
    for index, sequence in sequences.items():
        chosen, origin = sequence.request.sampling, index * logits.shape[1]
        for token, bias in chosen.logit_bias:
            biases[origin + token] = min(max(bias, -_LARGEST_LOGIT), _LARGEST_LOGIT)
        if sequence.generated < chosen.min_new_tokens and not sequence.request.grammar:
            biases.update((origin + token, -np.inf) for token in chosen.stop_token_ids)
    if biases:
        places = upload(list(biases), torch.int64, logits.device)
        logits.view(-1).index_add_(0, places, upload(list(biases.values()), logits.dtype, logits.device))


def _constrain(logits: Tensor, sequences: dict[int, Sequence]) -> dict[int, str]:
    if not sequences:
        return {}
    device, vocabulary = logits.device, logits.shape[1]
    staged = torch.empty((len(sequences), -(-vocabulary // 32)), dtype=torch.int32, pin_memory=logits.is_cuda)
    errors = {}
    for mask, (index, sequence) in zip(staged.numpy(), sequences.items(), strict=True):
        try:
            _fill_mask(mask, sequence)
        except Exception as error:  # A grammar's failure is its request's alone.
            errors[index] = f"The grammar failed: {error}"
            mask[:] = -1
    octets = staged.to(device, non_blocking=True).view(torch.uint8)
    banned = (octets[:, :, None] & upload([1 << bit for bit in range(8)], torch.uint8, device)) == 0
    rows = upload(list(sequences), torch.int64, device)
    logits[rows] = logits[rows].masked_fill_(banned.flatten(1)[:, :vocabulary], -torch.inf)
    return errors


def _fill_mask(mask: NDArray[np.int32], sequence: Sequence) -> None:
    grammar, chosen = sequence.request.grammar, sequence.request.sampling
    assert grammar is not None
    grammar.fill_mask(mask)
    if sequence.generated < chosen.min_new_tokens:
        without_stops = mask.copy()
        for token in chosen.stop_token_ids:
            without_stops.view(np.uint8)[token // 8] &= 255 ^ 1 << token % 8
        if without_stops.any():  # Otherwise the grammar can only end, and it wins.
            mask[:] = without_stops
