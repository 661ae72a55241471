"""What FlashInfer's planner is given. It needs no GPU."""

import numpy as np
import torch

from aserve.attention.base import Run
from aserve.attention.flashinfer.requests import PagedRequests, settled_runs


def test_with_drafts_page_counts_agree_with_lengths_and_each_token_knows_its_keys(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    decodes = [Run(offset=0, row=1, start=40, size=4), Run(offset=4, row=2, start=2, size=2)]
    padding = [Run(offset=0, row=0, start=0, size=1)]
    page_table = np.array([[0, 0, 0], [5, 6, 7], [8, 9, 0]], np.int32)
    requests = PagedRequests.of(settled_runs(decodes, max_drafts=3) + padding, page_table, page_size=16, window=None)
    assert requests.qo_indptr.diff().tolist() == [4, 0, 0, 0, 2, 0, 1]
    assert requests.kv_lens.tolist() == [37, 0, 0, 0, 1, 0, 1]
    assert requests.kv_indptr.diff().tolist() == [3, 0, 0, 0, 1, 0, 1]
    assert requests.kv_indices.tolist() == [5, 6, 7, 8, 0]
    assert requests.kv_lens_by_token().tolist() == [37, 37, 37, 37, 1, 1, 1]
