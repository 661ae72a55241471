import random

import pytest
import torch

from aserve.kernels.ngram import reference_ngram_lookup, triton_ngram_lookup
from tests.tiny import DEVICE

PAGE_SIZE = 4


def drafts_for(ngram_lookup, texts, count):
    """Each text lies on shuffled pages, with foreign tokens after its end. The last request is padding."""
    width = max(map(len, texts)) // PAGE_SIZE + 1
    table = torch.zeros((len(texts) + 1, width), dtype=torch.int32)
    table[1:] = torch.randperm(len(texts) * width).view(-1, width) + 1
    history = torch.zeros((len(texts) * width + 1, PAGE_SIZE), dtype=torch.int32)
    for pages, text in zip(table[1:], texts, strict=True):
        history[pages] = torch.tensor(text + [99] * (width * PAGE_SIZE - len(text))).view(width, -1).int()
    rows = torch.tensor([*range(1, len(texts) + 1), 0], dtype=torch.int32)
    positions = torch.tensor([*(len(text) - 1 for text in texts), 0], dtype=torch.int32)
    drafts = torch.full((len(rows), count), -1, dtype=torch.int32, device=DEVICE)
    ngram_lookup(drafts, *(tensor.to(DEVICE) for tensor in (history, table, rows, positions)))
    return drafts.tolist()


@pytest.mark.parametrize("ngram_lookup", [reference_ngram_lookup, triton_ngram_lookup])
def test_what_is_drafted(ngram_lookup):
    cases = {
        "the longest match": ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),
        "the latest of equals": ([1, 5, 6, 1, 7, 8, 9, 1], [7, 8, 9]),
        "a period goes on": ([4, 5, 4, 5], [4, 5, 4]),
        "no match": ([1, 2, 3], [3, 3, 3]),
        "one token": ([8], [8, 8, 8]),
    }
    texts, expected = zip(*cases.values(), strict=True)
    assert drafts_for(ngram_lookup, texts, 3) == [*expected, [0, 0, 0]]


@pytest.mark.parametrize("count", [1, 5])
def test_kernel_equals_the_reference_across_blocks(count):
    rng = random.Random(count)
    texts = [rng.choices(range(kinds), k=length) for kinds in (2, 7, 90) for length in (2, 7, 2049, 4500)]
    assert drafts_for(triton_ngram_lookup, texts, count) == drafts_for(reference_ngram_lookup, texts, count)
