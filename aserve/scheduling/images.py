"""Which image features a step needs, and which of them the runner has in its cache."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from aserve.messages import ImageSpan, ProcessedImage
from aserve.scheduling.step import ImageSlice, MRopeOffsets, Step


class ImageScheduler:
    """Keeps the books of every rank's feature cache, so that pixels travel only with a step that must encode them.

    A runner copies each slice before it turns to the next, so one step may use more images than the cache holds.
    """

    def __init__(self, cache_tokens: int, *, is_bidirectional: bool, has_mrope: bool) -> None:
        self._free_tokens = cache_tokens
        self._is_bidirectional = is_bidirectional
        self._has_mrope = has_mrope
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # Each image's tokens, least recently used first.
        self._evicted: list[bytes] = []  # The runners have yet to hear of these.

    def clear_cache(self) -> None:
        while self._cached:
            self._evict_oldest()

    def rope_offset(self, spans: Sequence[ImageSpan]) -> int:
        return -sum(map(_positions_saved, spans)) if self._has_mrope else 0

    def chunk_end(self, spans: Sequence[ImageSpan], start: int, end: int, may_grow: bool) -> int:
        """Moves the end of a chunk out of a span whose tokens all attend to one another.

        A chunk may begin inside such a span, after a cache hit: the cached KV was computed with the whole span in view.
        """
        for span in spans if self._is_bidirectional else ():
            if span.start < end < span.end:
                return span.end if may_grow and span.start <= start else max(span.start, start)
        return end

    def add_chunk(self, step: Step, spans: Sequence[ImageSpan], start: int, end: int) -> None:
        """Call it before the chunk's entry joins the step."""
        offset = step.num_tokens
        for span in spans:
            first, last = max(span.start, start), min(span.end, end)
            if first < last:
                is_cached = self._use(span.image)
                image_slice = ImageSlice(
                    key=span.image.key,
                    offset=offset + first - start,
                    first_feature=span.first_feature + first - span.start,
                    count=last - first,
                    span_end=span.end,
                    evicted=self._evicted,
                    to_encode=None if is_cached else span.image,
                )
                step.images += (image_slice,)
                self._evicted = []
        if self._has_mrope and start < spans[-1].end:
            step.mrope_offsets += (MRopeOffsets(offset, _mrope_offsets(spans, start, end)),)

    def _use(self, image: ProcessedImage) -> bool:
        """Returns whether it was in the cache already."""
        if image.key in self._cached:
            self._cached.move_to_end(image.key)
            return True
        while self._cached and self._free_tokens < image.num_tokens:
            self._evict_oldest()
        self._cached[image.key] = image.num_tokens
        self._free_tokens -= image.num_tokens
        return False

    def _evict_oldest(self) -> None:
        key, tokens = self._cached.popitem(last=False)
        self._free_tokens += tokens
        self._evicted.append(key)


def _positions_saved(span: ImageSpan) -> int:
    """Under M-RoPE an image takes only as many rotary positions as its longer side has tokens."""
    return span.image.span_length - max(span.image.grid)


def _mrope_offsets(spans: Sequence[ImageSpan], start: int, end: int) -> bytes:
    """An image that begins at the rotary position p has its tokens at (p, p + row, p + column)."""
    offsets = np.zeros((end - start, 3), np.int32)
    for span in spans:
        # The row's offset counts every image, so the tokens up to this one's end get its share back.
        offsets[: max(span.end - start, 0)] += _positions_saved(span)
        index = np.arange(max(span.start, start), min(span.end, end)) - span.start
        row, column = np.divmod(index, span.image.grid[1])
        offsets[span.start - start + index] += np.stack([-index, row - index, column - index], axis=1)
    return offsets.tobytes()
