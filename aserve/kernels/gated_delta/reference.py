"""Gated DeltaNet in plain torch: the CPU path, and what the kernels are compared with."""

from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.activation import reference_act_and_mul
from aserve.kernels.gated_delta.state import (
    L2_EPS,
    LIVE,
    SOURCE,
    GatedDeltaShape,
    GatedDeltaWeights,
    PagedState,
    StepIndices,
)
from aserve.kernels.norm import reference_rms_norm

_BLOCK = 64


class _State:
    """A copy of one slot's state."""

    def __init__(self, shape: GatedDeltaShape, paged: PagedState, row: int, slot: int | None) -> None:
        """A slot of None gives zeros."""
        self._paged, self._row = paged, row
        pages = paged.page_table[row, slot or 0]
        self._pages = paged.storage.new_zeros((len(pages), paged.storage.shape[1]))
        if slot is not None:
            torch.index_select(paged.storage, 0, pages, out=self._pages)
        flat = self._pages.view(-1)
        self.recurrent = flat[: shape.ring_start].view(shape.num_v_heads, shape.head_k_dim, shape.head_v_dim)
        self.ring = flat[shape.ring_start : shape.state_size].view(shape.ring_size, shape.ring_channels)

    def recall(self, first: int, end: int) -> Tensor:
        """The inputs of these positions. Those before position 0 are zeros."""
        positions = torch.arange(first, end, device=self.ring.device)
        return torch.where(positions[:, None] >= 0, self.ring[positions % len(self.ring)], 0.0)

    def remember(self, first: int, inputs: Tensor) -> None:
        positions = torch.arange(first, first + len(inputs), device=self.ring.device)
        self.ring[positions[-len(self.ring) :] % len(self.ring)] = inputs[-len(self.ring) :]

    def store(self, slot: int) -> None:
        self._paged.storage[self._paged.page_table[self._row, slot]] = self._pages


def reference_gated_delta(
    out: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    paged: PagedState,
    step: StepIndices,
    shape: GatedDeltaShape,
    eps: float,
    gate_activation: str,
    commits: bool,
) -> None:
    qkv, z = qkvz.split([shape.conv_channels, qkvz.shape[1] - shape.conv_channels], dim=1)
    inputs, mixed = torch.cat([qkv, ba], dim=1).float(), torch.zeros_like(z, dtype=torch.float32)
    rows, positions, bounds = step.rows.tolist(), step.positions.tolist(), step.chunk_bounds.tolist()
    history = shape.conv_size - 1

    for row, run in groupby(range(bounds[0]), rows.__getitem__):
        tokens = list(run)
        first, start, state = tokens[0], positions[tokens[0]], _State(shape, paged, row, LIVE.value)
        if not row:
            continue
        covered = start if step.state_lengths is None else int(step.state_lengths[first])
        own, replayed = inputs[first : first + len(tokens)], state.recall(covered - history, start)
        window = torch.cat([replayed, own])
        certain = len(replayed) + 1  # The first token is no draft.
        outputs, recurrent = _delta_rule(window[:certain], state.recurrent, weights, shape)
        mixed[first] = outputs[-1]
        mixed[tokens[1:]], _ = _delta_rule(window[certain - history :], recurrent, weights, shape)
        state.remember(start, own)
        if commits:
            state.recurrent.copy_(recurrent)
        state.store(LIVE.value)

    for first, end in pairwise(bounds):
        if first == end:
            break
        row, start = rows[first], positions[first]
        slot_positions = paged.slot_positions[row].tolist()
        source = SOURCE.value if slot_positions[SOURCE.value] == start else LIVE.value
        state, done = _State(shape, paged, row, source if start else None), start
        for slot, stop in enumerate([*slot_positions[: LIVE.value], start + end - first]):
            if start < stop <= start + end - first:
                part = slice(first + done - start, first + stop - start)
                window = torch.cat([state.recall(done - history, done), inputs[part]])
                mixed[part], recurrent = _delta_rule(window, state.recurrent, weights, shape)
                state.recurrent.copy_(recurrent)
                state.remember(done, inputs[part])
                state.store(slot)
                done = stop

    normed = reference_rms_norm(mixed.unflatten(1, (shape.num_v_heads, -1)), weights.norm, eps).flatten(1)
    out.copy_(reference_act_and_mul(z.float(), normed, gate_activation))


def _delta_rule(
    window: Tensor, state: Tensor, weights: GatedDeltaWeights, shape: GatedDeltaShape
) -> tuple[Tensor, Tensor]:
    """`window` is some tokens' inputs after their convolution's history. Returns their outputs, and the new state."""
    count, heads = len(window) - shape.conv_size + 1, shape.num_v_heads
    raw, b, a = window.split([shape.conv_channels, heads, heads], dim=1)
    conv = F.silu(torch.stack([raw[tap : tap + count] * weight for tap, weight in enumerate(weights.conv)]).sum(0))
    key_dim = shape.num_k_heads * shape.head_k_dim
    q, k, v = conv.split([key_dim, key_dim, heads * shape.head_v_dim], dim=1)

    def normalized(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, shape.head_k_dim))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS.value)
        return x.repeat_interleave(heads // shape.num_k_heads, dim=1).transpose(0, 1)

    # From here on, tensors are [heads, tokens, ...].
    q, k, v = (
        normalized(q) * shape.head_k_dim**-0.5,
        normalized(k),
        v.unflatten(1, (heads, shape.head_v_dim)).transpose(0, 1),
    )
    beta = b[len(b) - count :].sigmoid().T[..., None]
    g = (-weights.A_log.exp() * F.softplus(a[len(a) - count :] + weights.dt_bias)).T[..., None]
    out = torch.empty_like(v)
    for first in range(0, count, _BLOCK):
        block = slice(first, first + _BLOCK)
        G, keys = g[:, block].cumsum(1), k[:, block]
        decay = (G - G.mT).tril().exp().tril()
        interactions = (beta[:, block] * keys @ keys.mT * decay).tril(-1)
        errors = beta[:, block] * (v[:, block] - G.exp() * keys @ state)
        u = torch.linalg.solve_triangular(interactions, errors, upper=False, unitriangular=True)
        out[:, block] = G.exp() * q[:, block] @ state + (q[:, block] @ keys.mT * decay) @ u
        state = G[:, -1:].exp() * state + keys.mT @ ((G[:, -1:] - G).exp() * u)
    return out.transpose(0, 1).flatten(1), state
