"""Draws one token per row of logits, each row with its own settings.

The token is the allowed one with the largest logit / temperature + Gumbel noise. The noise is a hash of seed, position
and token id, so a request's draws do not depend on its neighbours, on batching or on retraction.

A token is allowed if fewer than top_k tokens rank ahead of it, if those hold less than top_p of the probability, and if
it is at least min_p as likely as the best. The kernel never sorts: it takes the winner over all tokens, and while that
one is not allowed, the winner among those ahead of it.
"""

import struct

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from aserve.kernels.launch import cdiv, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait

# A row's record. The first two fields change with the step; `encode_settings` gives the rest.
ROW, POSITION, SETTINGS = 0, 1, 2
RECORD = 8
_RECORD = tl.constexpr(RECORD)
_BLOCK = 4096


def encode_settings(temperature: float, top_k: int, top_p: float, min_p: float, seed: int) -> NDArray[np.int32]:
    packed = struct.pack("<fiffQ", temperature, top_k, top_p, min_p, seed % (1 << 64))
    return np.frombuffer(packed, np.int32)


def sample(results: Tensor, last_tokens: Tensor, logits: Tensor, records: Tensor) -> None:
    """Writes each token and its logprob's bits into `results` [rows, 2], and the token into its row of `last_tokens`.

    Logits that hold NaN give a logprob of NaN and some token of the vocabulary.
    """
    (triton_sample if logits.is_cuda else reference_sample)(results, last_tokens, logits, records)


def reference_sample(results: Tensor, last_tokens: Tensor, logits: Tensor, records: Tensor) -> None:
    for index, record in enumerate(records.cpu().numpy()):
        row, position, temperature, top_k, top_p, min_p, low, high = struct.unpack("<iIfiffII", record.tobytes())
        scaled = logits[index] / (temperature or 1.0)
        logprobs = scaled.log_softmax(-1)
        if temperature:
            scaled = scaled + _reference_noise(low, high, position, len(scaled)).to(logits.device)
        if temperature and (top_k or top_p < 1 or min_p):
            order = logits[index].argsort(descending=True, stable=True)
            shares = logprobs[order].exp()
            allowed = shares >= min_p * shares[0]
            if top_p < 1:
                allowed &= shares.cumsum(0) - shares < top_p
            allowed[top_k or len(shares) :] = False
            scaled[order[1:][~allowed[1:]]] = -torch.inf
        token = scaled.argmax()
        results[index, 0] = last_tokens[row] = token
        results[index, 1] = logprobs[token].view(torch.int32)


def _reference_noise(low: int, high: int, position: int, size: int) -> Tensor:
    def mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        return np.bitwise_xor(bits, bits >> 16)

    first = mix(mix(np.array([low], np.uint32)) + np.uint32(position))
    second = mix(mix(first) + np.uint32(high) + np.uint32(low))
    bits = mix(mix(np.arange(size, dtype=np.uint32) ^ first) + second)
    uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).float()


def triton_sample(results: Tensor, last_tokens: Tensor, logits: Tensor, records: Tensor) -> None:
    rows, vocabulary = logits.shape
    blocks = cdiv(vocabulary, _BLOCK)
    summaries = logits.new_empty((rows, 4, blocks))
    options = pdl_options(logits.device)
    _summarize[(blocks, rows)](summaries, logits, records, vocabulary, _BLOCK, num_warps=8, **options)
    _choose[(rows,)](
        results,
        last_tokens,
        summaries,
        logits,
        records,
        vocabulary,
        _BLOCK,
        next_power_of_2(blocks),
        num_warps=16,
        **options,
    )


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _noise(record: tl.tensor, token: tl.tensor) -> tl.tensor:
    low = tl.load(record + 6).to(tl.uint32, bitcast=True)
    first = _mix(_mix(low) + tl.load(record + 1).to(tl.uint32, bitcast=True))
    second = _mix(_mix(first) + tl.load(record + 7).to(tl.uint32, bitcast=True) + low)
    bits = _mix(_mix(token.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Winners come from tiny uniforms, for which 1 - uniform would round to 1.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.02, series, -tl.log(1.0 - uniform)))


@triton.jit
def _setting(record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(record + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _best(scores: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The best score, and the lowest token that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF))


@triton.jit
def _summarize(
    summaries: tl.tensor,
    logits: tl.tensor,
    records: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    block, blocks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    record = records + row * _RECORD
    temperature = _setting(record, 2)
    sharpness = 1.0 / tl.where(temperature > 0, temperature, 1.0)
    token = block * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    logit = tl.load(logits + row.to(tl.int64) * VOCABULARY + token, token < VOCABULARY, float("-inf"))
    peak = tl.maximum(tl.max(logit), -1e32)
    scores = logit
    if temperature > 0:
        scores = logit * sharpness + _noise(record, token)
    score, winner = _best(scores, token)
    summary = summaries + row * 4 * blocks + block
    tl.store(summary, peak)
    tl.store(summary + blocks, tl.sum(tl.exp((logit - peak) * sharpness)))
    tl.store(summary + 2 * blocks, score)
    tl.store(summary + 3 * blocks, tl.minimum(winner, VOCABULARY - 1).to(tl.float32))


@triton.jit
def _choose(
    results: tl.tensor,
    last_tokens: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    records: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    record = records + row * _RECORD
    temperature, top_k, top_p, min_p = (
        _setting(record, 2),
        tl.load(record + 3),
        _setting(record, 4),
        _setting(record, 5),
    )
    sharpness = 1.0 / tl.where(temperature > 0, temperature, 1.0)
    logits += row.to(tl.int64) * VOCABULARY
    blocks = (VOCABULARY + BLOCK - 1) // BLOCK
    block = tl.arange(0, BLOCKS)
    summary = summaries + row * 4 * blocks + block

    pdl_wait(PDL)
    peaks = tl.load(summary, block < blocks, -1e32)
    peak = tl.max(peaks)
    total = tl.sum(tl.load(summary + blocks, block < blocks, 0.0) * tl.exp((peaks - peak) * sharpness))
    winners = tl.load(summary + 3 * blocks, block < blocks, 0.0).to(tl.int32)
    _, winner = _best(tl.load(summary + 2 * blocks, block < blocks, float("-inf")), winners)
    winner = tl.minimum(winner, VOCABULARY - 1)
    level = tl.load(logits + winner)

    unsure = (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)) & (total > 0)
    while unsure:
        count = tl.zeros((BLOCK,), tl.int32)
        mass = tl.zeros((BLOCK,), tl.float32)
        best_scores = tl.full((BLOCK,), float("-inf"), tl.float32)
        best_tokens = tl.zeros((BLOCK,), tl.int32)
        index = tl.min(tl.where(peaks >= level, block, BLOCKS))
        while index < blocks:  # Only over blocks that reach the winner's logit, which are few for a real model.
            token = index * BLOCK + tl.arange(0, BLOCK)
            logit = tl.load(logits + token, token < VOCABULARY, float("-inf"))
            index = tl.min(tl.where((peaks >= level) & (block > index), block, BLOCKS))
            ahead = (logit > level) | ((logit == level) & (token < winner))
            count += ahead.to(tl.int32)
            mass += tl.where(ahead, tl.exp((logit - peak) * sharpness), 0.0)
            scores = tl.where(ahead, logit * sharpness + _noise(record, token), float("-inf"))
            best_tokens = tl.where(scores > best_scores, token, best_tokens)
            best_scores = tl.maximum(scores, best_scores)
        rank = tl.sum(count)
        unsure = ((top_k > 0) & (rank >= top_k)) | ((top_p < 1) & (tl.sum(mass) >= top_p * total))
        unsure = (unsure | (tl.exp((level - peak) * sharpness) < min_p)) & (rank > 0)
        if unsure:
            _, winner = _best(best_scores, best_tokens)
            level = tl.load(logits + winner)

    tl.store(results + 2 * row, winner)
    tl.store(results + 2 * row + 1, ((level - peak) * sharpness - tl.log(total)).to(tl.int32, bitcast=True))
    tl.store(last_tokens + tl.load(record), winner)
