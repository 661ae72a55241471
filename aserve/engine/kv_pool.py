"""Where each layer's KV lies in the pool.

The pool is a few buffers with one row for each page. Layers with the same window are dealt into cache groups, and the
layers of a group lie side by side in those buffers. Every group uses the same buffers, so a page has one size, and
whichever group needs one may take it. With five sliding layers to each full one there are six groups.

Recurrent layers form one more group. Each keeps its state in one buffer, in as many of the group's pages as it needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.attention.base import AttentionLayer, CacheSpec, KVCache, StateCache
from aserve.errors import StartError
from aserve.kernels.launch import cdiv
from aserve.scheduling.cache.recurrent import NUM_SLOTS

_MAX_GROUPS = 12  # Each costs a page table, and some host time for every page.


class Place(NamedTuple):
    group: int
    buffer: int
    offset: int  # In elements for each token of a page.


class StatePlace(NamedTuple):
    buffer: int
    pages: range  # Among those of a whole state.
    page_elements: int  # The floats that it uses in each.


@dataclass(frozen=True)
class KVLayout:
    specs: tuple[CacheSpec, ...]  # By cache, in the model's order.
    places: tuple[Place, ...]
    windows: tuple[int | None, ...]  # By cache group, the longest first.
    buffer_sizes: tuple[int, ...]  # In elements for each token of a page.
    state_places: tuple[StatePlace, ...] = ()

    @property
    def state_pages(self) -> int:
        return max((place.pages.stop for place in self.state_places), default=0)

    @property
    def num_groups(self) -> int:
        return len(self.windows) + bool(self.state_places)

    @property
    def state_columns(self) -> int:
        """Of the page table."""
        return NUM_SLOTS * (1 + self.state_pages) if self.state_places else 0

    @property
    def dtype(self) -> torch.dtype:
        return self.specs[0].dtype

    def page_bytes(self, page_size: int) -> int:
        return sum(self.buffer_sizes) * page_size * self.dtype.itemsize

    def token_bytes(self, beyond_windows: bool = False) -> int:
        """Of one token's KV in all layers, or in those that keep it once the windows have passed."""
        sizes = (spec.token_size for spec in self.specs if not (beyond_windows and spec.window))
        return sum(sizes) * self.dtype.itemsize


def distinct_caches(layers: Sequence[AttentionLayer]) -> list[KVCache]:
    return list(dict.fromkeys(layer.cache for layer in layers))


def lay_out(layers: Sequence[AttentionLayer]) -> KVLayout:
    specs = tuple(cache.spec for cache in distinct_caches(layers))
    if not specs:
        return KVLayout((), (), (), ())
    windows = sorted({spec.window for spec in specs}, key=lambda window: -(window or torch.inf))
    # Where groups share buffers, small layers are packed together. Otherwise each layer has a buffer of its own size.
    bin_size = max(spec.token_size for spec in specs) if len(windows) > 1 else 0
    bins_by_window = [_pack(specs, window, bin_size) for window in windows]
    num_buffers = _choose_num_buffers([len(bins) for bins in bins_by_window])

    places: dict[int, Place] = {}
    group_windows: list[int | None] = []
    buffer_sizes = [0] * num_buffers
    for window, bins in zip(windows, bins_by_window, strict=True):
        for number, members in enumerate(bins):
            buffer, offset = number % num_buffers, 0
            if buffer == 0:
                group_windows.append(window)
            for index in members:
                places[index] = Place(len(group_windows) - 1, buffer, offset)
                offset += specs[index].token_size
            buffer_sizes[buffer] = max(buffer_sizes[buffer], offset)
    return KVLayout(specs, tuple(places[i] for i in range(len(specs))), tuple(group_windows), tuple(buffer_sizes))


def with_states(layout: KVLayout, states: Sequence[StateCache], page_size: int) -> KVLayout:
    """Puts each recurrent layer into the buffer where it ends soonest."""
    if not states:
        return layout
    places, ends = [], [0] * len(layout.buffer_sizes)
    floats = [size * page_size * layout.dtype.itemsize // 4 for size in layout.buffer_sizes]
    for state in states:
        options = [
            StatePlace(buffer, range(end, end + cdiv(state.size, usable)), usable)
            for buffer, end in enumerate(ends)
            if (usable := floats[buffer] // state.row_size * state.row_size)
        ]
        if not options:
            raise StartError(f"--page-size {page_size} is too small for this model's recurrent state; raise it.")
        places.append(place := min(options, key=lambda option: option.pages.stop))
        ends[place.buffer] = place.pages.stop
    return replace(layout, state_places=tuple(places))


def _pack(specs: Sequence[CacheSpec], window: int | None, bin_size: int) -> list[list[int]]:
    """The indices of the layers with this window, in runs that together take at most `bin_size`."""
    bins: list[list[int]] = []
    room = 0
    for index, spec in enumerate(specs):
        if spec.window == window:
            if spec.token_size > room:
                bins.append([])
                room = bin_size
            bins[-1].append(index)
            room -= spec.token_size
    return bins


def _choose_num_buffers(bin_counts: list[int]) -> int:
    """The number that leaves the least of any window's last group empty, and among equals makes the fewest groups."""

    def cost(num_buffers: int) -> tuple[bool, float, int]:
        groups = [cdiv(count, num_buffers) for count in bin_counts]
        padding = max(own * num_buffers / count for own, count in zip(groups, bin_counts, strict=True))
        return sum(groups) > _MAX_GROUPS, padding, sum(groups)

    return min(range(1, max(bin_counts) + 1), key=cost)


def allocate_pool(
    layout: KVLayout,
    layers: Sequence[AttentionLayer],
    page_tables: Tensor,
    pages: int,
    page_size: int,
    states: Sequence[StateCache] = (),
) -> None:
    """Points every layer's cache into a new pool of `pages` pages, plus the scratch page."""
    device = page_tables.device
    # Untouched memory costs a CPU nothing. On a GPU, other libraries' kernels may read past a request's last token.
    allocate = torch.zeros if device.type == "cuda" else torch.empty
    shapes = [(pages + 1, size * page_size) for size in layout.buffer_sizes]
    buffers = [allocate(shape, dtype=layout.dtype, device=device) for shape in shapes]
    for cache, (group, number, offset) in zip(distinct_caches(layers), layout.places, strict=True):
        buffer, (parts, kv_heads, _, head_dim) = buffers[number], cache.spec.page_shape(page_size)
        shape = (pages + 1, parts, kv_heads, page_size, head_dim)
        strides = (buffer.shape[1], kv_heads * page_size * head_dim, page_size * head_dim, head_dim, 1)
        cache.storage = buffer.as_strided(shape, strides, offset * page_size)
        cache.group, cache.page_table = group, page_tables[group]
    for state, place in zip(states, layout.state_places, strict=True):
        slot_pages = page_tables[-1, :, NUM_SLOTS : layout.state_columns].unflatten(1, (NUM_SLOTS, -1))
        state.storage = buffers[place.buffer].view(torch.float32)[:, : place.page_elements]
        state.page_table = slot_pages[..., place.pages.start : place.pages.stop]
        state.slot_positions = page_tables[-1, :, :NUM_SLOTS]
