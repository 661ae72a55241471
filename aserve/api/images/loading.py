"""Fetches, decodes and preprocesses a prompt's images, a few at a time and off the event loop."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from aserve.api.budgets import Lease
from aserve.api.images.decoding import decode
from aserve.api.images.fetching import Fetcher
from aserve.api.images.reading import read_source
from aserve.api.images.sources import ImageProcessor, ImageSource
from aserve.api.workers import Workers
from aserve.errors import RequestError, first_line
from aserve.messages import ProcessedImage
from aserve.settings import Settings

_AT_ONCE = 4  # For one request. So it holds few files, and cannot fill the workers' queue.


class ImageLoader:
    def __init__(self, settings: Settings, processor: ImageProcessor, workers: Workers, max_tokens: int) -> None:
        """`max_tokens` is the longest prompt."""
        self._settings = settings
        self._processor = processor
        self._workers = workers
        self._max_tokens = max_tokens
        self._fetcher = Fetcher(settings)
        self._pillow_lock = threading.Lock()

    async def load(self, prompts: Sequence[Sequence[ImageSource]], lease: Lease) -> list[list[ProcessedImage]]:
        """The images of each prompt. The first failure stops the work on the others."""
        limit = self._settings.max_images_per_prompt
        if (count := max(map(len, prompts))) > limit:
            raise RequestError(f"A prompt has {count} images; the limit is {limit} (--max-images-per-prompt).")
        places = ((prompt, index) for prompt, sources in enumerate(prompts) for index in range(len(sources)))
        loaded: dict[tuple[int, int], ProcessedImage] = {}
        tokens = [0] * len(prompts)

        async def work() -> None:
            for prompt, index in places:
                image = loaded[prompt, index] = await self._load(prompts[prompt][index], lease)
                lease.grow(len(image.pixels), "its images")
                tokens[prompt] += image.num_tokens
                if tokens[prompt] > self._max_tokens:
                    raise RequestError(
                        f"This model's maximum context length is {self._max_tokens} tokens, but a prompt's images "
                        f"alone need at least {tokens[prompt]}."
                    )

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(sum(map(len, prompts)), _AT_ONCE)):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [[loaded[prompt, index] for index in range(len(sources))] for prompt, sources in enumerate(prompts)]

    async def _load(self, source: ImageSource, lease: Lease) -> ProcessedImage:
        field, value = source
        if not (isinstance(value, str) and value[:8].lower().startswith(("http://", "https://"))):
            return await self._workers.run_image(partial(self._process, field, value))
        data = await self._fetcher.fetch(value, field, lease)
        image = await self._workers.run_image(partial(self._process, field, data))
        lease.grow(-len(data), "")
        return image

    def _process(self, field: str, value: object) -> ProcessedImage:
        given = read_source(value, field, self._settings)
        # A Pillow image reads its file on first use, and a caller may give the same one in several prompts.
        with nullcontext() if isinstance(given, bytes) else self._pillow_lock:
            image = decode(given, field, self._settings.max_image_pixels)
        try:
            return self._processor.preprocess(image)
        except ValueError as error:
            size, cause = f"{image.width}x{image.height}", first_line(error).removeprefix("ValueError: ").rstrip(".")
            raise RequestError(f"{field} is {size}, which this model cannot take: {cause}.") from None
