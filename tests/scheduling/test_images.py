from aserve.messages import ImageSpan, ProcessedImage, Request, SamplingParams
from aserve.scheduling.cache.config import CacheConfig
from aserve.scheduling.cache.manager import CacheManager
from aserve.scheduling.images import ImageScheduler
from aserve.scheduling.sequence import Sequence
from aserve.scheduling.step_scheduler import StepScheduler


def test_an_image_that_attends_both_ways_runs_whole_even_if_decodes_leave_less_room():
    scheduler = StepScheduler(
        CacheManager(CacheConfig(4, (None,), 64), 100, 100),
        max_requests=4,
        prefill_budget=64,
        mixed_tokens=16,
        images=ImageScheduler(100, is_bidirectional=True, has_mrope=False),
    )
    scheduler.add(Sequence(Request(0, [1, 2], SamplingParams(50))))
    scheduler.schedule()
    spans = (ImageSpan(5, ProcessedImage(b"key", b"", (), (5, 8), 40)),)
    scheduler.add(Sequence(Request(1, [3] * 50, SamplingParams(1), image_spans=spans)))
    steps = [scheduler.schedule().step for _ in range(3)]
    assert [step.counts for step in steps] == [[1, 5], [1, 40], [1, 5]]
    assert [[(part.offset, part.count) for part in step.images] for step in steps] == [[], [(1, 40)], []]
