"""What stands in for the cache of a model that keeps nothing between steps."""

from aserve.scheduling.cache.config import CacheConfig
from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.sequence import Sequence


class NoCache(CacheManager):
    """It has no groups and no pages, so every request has room and none has a hit."""

    def __init__(self) -> None:
        super().__init__(CacheConfig(page_size=1, windows=(), prefill_budget=0), 0, 0, reuse_prefixes=False)

    @property
    def used_tokens(self) -> int:
        return 0

    def can_hold(self, sequence: Sequence) -> bool:
        return True
