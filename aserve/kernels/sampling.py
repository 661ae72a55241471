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

from aserve.kernels.launch import cdiv, launchable, next_power_of_2, pdl_launch_dependents, pdl_options, pdl_wait

# Each row of logits has a record of int32 fields: row, position, temperature, top_k, top_p, min_p, and the seed's low
# and high halves. The first two change with the step; `encode_settings` gives the rest.
ROW, POSITION, SETTINGS = 0, 1, 2
RECORD = 8
_RECORD = tl.constexpr(RECORD)
_POSITION = tl.constexpr(POSITION)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _SEED_LOW, _SEED_HIGH = map(tl.constexpr, range(SETTINGS, RECORD))
# Blocks of logits. Rejection sampling rereads less of small ones, but top-k compares all pairs of their maxima.
_MIN_BLOCK, _MAX_BLOCKS = 1024, 256


def encode_settings(temperature: float, top_k: int, top_p: float, min_p: float, seed: int) -> NDArray[np.int32]:
    packed = struct.pack("<fiffQ", temperature, top_k, top_p, min_p, seed % (1 << 64))
    return np.frombuffer(packed, np.int32)


def sample(results: Tensor, last_tokens: Tensor, logits: Tensor, records: Tensor) -> None:
    """Writes each token and its logprob's bits into `results` [rows, 2], and the token into its row of `last_tokens`.

    Logits that hold NaN give a logprob of NaN and some token of the vocabulary.
    """
    run = triton_sample if logits.is_cuda else reference_sample
    run(results, last_tokens, logits, records)


def reference_sample(results: Tensor, last_tokens: Tensor, logits: Tensor, records: Tensor) -> None:
    for index, record in enumerate(records.cpu().numpy()):
        fields = struct.unpack("<iIfiffII", record.tobytes())
        row, position, temperature, top_k, top_p, min_p, seed_low, seed_high = fields
        scaled = logits[index] / (temperature or 1.0)
        logprobs = scaled.log_softmax(-1)
        if temperature:
            scaled = scaled + _reference_noise(seed_low, seed_high, position, len(scaled)).to(logits.device)
        if temperature and (top_k or top_p < 1 or min_p):
            order = logits[index].argsort(descending=True, stable=True)
            probs = logprobs[order].exp()
            allowed = probs >= min_p * probs[0]
            if top_p < 1:
                allowed &= probs.cumsum(0) - probs < top_p
            allowed[top_k or len(probs) :] = False
            scaled[order[1:][~allowed[1:]]] = -torch.inf
        token = scaled.argmax()
        results[index, 0] = last_tokens[row] = token
        results[index, 1] = logprobs[token].view(torch.int32)


def _reference_noise(seed_low: int, seed_high: int, position: int, size: int) -> Tensor:
    def mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        return np.bitwise_xor(bits, bits >> 16)

    first = mix(mix(np.array([seed_low], np.uint32)) + np.uint32(position))
    second = mix(mix(first) + np.uint32(seed_high) + np.uint32(seed_low))
    bits = mix(mix(np.arange(size, dtype=np.uint32) ^ first) + second)
    uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).float()


def triton_sample(results: Tensor, last_tokens: Tensor, logits: Tensor, records: Tensor) -> None:
    num_rows, vocab_size = logits.shape
    block = max(next_power_of_2(cdiv(vocab_size, _MAX_BLOCKS)), _MIN_BLOCK)
    num_blocks = cdiv(vocab_size, block)
    block_stats = logits.new_empty((num_rows, 4, num_blocks))
    _sample_blocks[(num_blocks, num_rows)](
        block_stats=block_stats,
        logits=logits,
        records=records,
        VOCAB_SIZE=vocab_size,
        BLOCK=block,
        num_warps=min(block // 512, 8),
        **pdl_options(logits.device),
    )
    _sample_rows[(num_rows,)](
        results=results,
        last_tokens=last_tokens,
        block_stats=block_stats,
        logits=logits,
        records=records,
        VOCAB_SIZE=vocab_size,
        BLOCK=block,
        PADDED_NUM_BLOCKS=next_power_of_2(num_blocks),
        num_warps=16,
        **pdl_options(logits.device),
    )


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(record: tl.tensor, token: tl.tensor) -> tl.tensor:
    seed_low = tl.load(record + _SEED_LOW).to(tl.uint32, bitcast=True)
    first = _mix(_mix(seed_low) + tl.load(record + _POSITION).to(tl.uint32, bitcast=True))
    second = _mix(_mix(first) + tl.load(record + _SEED_HIGH).to(tl.uint32, bitcast=True) + seed_low)
    bits = _mix(_mix(token.to(tl.uint32) ^ first) + second)
    # The constants are 2**-32 and the largest float32 below 1.
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Winners come from tiny uniforms, for which 1 - uniform would round to 1, so -log1p(-uniform) takes its series.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.02, series, -tl.log(1.0 - uniform)))


@triton.jit
def _load_float(record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(record + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _argmax(scores: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The highest score, and the lowest token id that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF))


@launchable
@triton.jit
def _sample_blocks(
    block_stats: tl.tensor,
    logits: tl.tensor,
    records: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Reduces one block of one row of logits to four numbers of `block_stats` [rows, 4, blocks].

    They are the largest logit, the sum of exponentials relative to it, the best noisy score, and that score's token.
    """
    pdl_launch_dependents(PDL)
    block, num_blocks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    record = records + row * _RECORD
    temperature = _load_float(record, _TEMPERATURE)
    inv_temperature = 1.0 / tl.where(temperature > 0, temperature, 1.0)
    token = block * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    logit = tl.load(logits + row.to(tl.int64) * VOCAB_SIZE + token, token < VOCAB_SIZE, float("-inf"))
    max_logit = tl.maximum(tl.max(logit), -1e32)
    scores = logit
    if temperature > 0:
        scores = logit * inv_temperature + _gumbel_noise(record, token)
    score, winner = _argmax(scores, token)
    stats = block_stats + row * 4 * num_blocks + block
    tl.store(stats, max_logit)
    tl.store(stats + num_blocks, tl.sum(tl.exp((logit - max_logit) * inv_temperature)))
    tl.store(stats + 2 * num_blocks, score)
    tl.store(stats + 3 * num_blocks, tl.minimum(winner, VOCAB_SIZE - 1).to(tl.float32))


@launchable
@triton.jit
def _sample_rows(
    results: tl.tensor,
    last_tokens: tl.tensor,
    block_stats: tl.tensor,
    logits: tl.tensor,
    records: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_NUM_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges one row's `block_stats` into a winner, and replaces it for as long as the filters reject it."""
    row = tl.program_id(0)
    record = records + row * _RECORD
    temperature = _load_float(record, _TEMPERATURE)
    top_k = tl.load(record + _TOP_K)
    top_p = _load_float(record, _TOP_P)
    min_p = _load_float(record, _MIN_P)
    inv_temperature = 1.0 / tl.where(temperature > 0, temperature, 1.0)
    logits += row.to(tl.int64) * VOCAB_SIZE
    num_blocks = (VOCAB_SIZE + BLOCK - 1) // BLOCK
    block = tl.arange(0, PADDED_NUM_BLOCKS)
    stats = block_stats + row * 4 * num_blocks + block

    pdl_wait(PDL)
    block_maxes = tl.load(stats, block < num_blocks, -1e32)
    max_logit = tl.max(block_maxes)
    block_sums = tl.load(stats + num_blocks, block < num_blocks, 0.0)
    sum_exp = tl.sum(block_sums * tl.exp((block_maxes - max_logit) * inv_temperature))
    winners = tl.load(stats + 3 * num_blocks, block < num_blocks, 0.0).to(tl.int32)
    _, winner = _argmax(tl.load(stats + 2 * num_blocks, block < num_blocks, float("-inf")), winners)
    winner = tl.minimum(winner, VOCAB_SIZE - 1)
    winner_logit = tl.load(logits + winner)

    may_reject = (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)) & (sum_exp > 0)
    if may_reject & (top_k > 0) & (top_k <= num_blocks):
        # At least top_k tokens reach the top_k-th largest of the blocks' maxima, so the search may start from there.
        reached_by = tl.sum((block_maxes[None, :] >= block_maxes[:, None]).to(tl.int32), 1)
        floor = tl.max(tl.where(reached_by >= top_k, block_maxes, -1e32))
        if winner_logit < floor:
            winner, winner_logit = tl.full((), VOCAB_SIZE, tl.int32), floor
    while may_reject:
        count_ahead = tl.zeros((BLOCK,), tl.int32)
        mass_ahead = tl.zeros((BLOCK,), tl.float32)
        best_scores = tl.full((BLOCK,), float("-inf"), tl.float32)
        best_tokens = tl.zeros((BLOCK,), tl.int32)
        index = tl.min(tl.where(block_maxes >= winner_logit, block, PADDED_NUM_BLOCKS))
        # Only blocks that reach the winner's logit hold tokens ahead of it. For a real model they are few.
        while index < num_blocks:
            token = index * BLOCK + tl.arange(0, BLOCK)
            logit = tl.load(logits + token, token < VOCAB_SIZE, float("-inf"))
            index = tl.min(tl.where((block_maxes >= winner_logit) & (block > index), block, PADDED_NUM_BLOCKS))
            ahead = (logit > winner_logit) | ((logit == winner_logit) & (token < winner))
            count_ahead += ahead.to(tl.int32)
            mass_ahead += tl.where(ahead, tl.exp((logit - max_logit) * inv_temperature), 0.0)
            scores = tl.where(ahead, logit * inv_temperature + _gumbel_noise(record, token), float("-inf"))
            best_tokens = tl.where(scores > best_scores, token, best_tokens)
            best_scores = tl.maximum(scores, best_scores)
        rank = tl.sum(count_ahead)
        may_reject = ((top_k > 0) & (rank >= top_k)) | ((top_p < 1) & (tl.sum(mass_ahead) >= top_p * sum_exp))
        may_reject = (may_reject | (tl.exp((winner_logit - max_logit) * inv_temperature) < min_p)) & (rank > 0)
        if may_reject:
            _, winner = _argmax(best_scores, best_tokens)
            winner_logit = tl.load(logits + winner)

    tl.store(results + 2 * row, winner)
    logprob_ptr = results + 2 * row + 1
    logprob = (winner_logit - max_logit) * inv_temperature - tl.log(sum_exp)
    tl.store(logprob_ptr, logprob.to(tl.int32, bitcast=True))
    tl.store(last_tokens + tl.load(record), winner)
