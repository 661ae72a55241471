"""Steps that are padded to a graph's size read no padding and no free slot, and write only their own slots."""

import pytest
import torch

from aserve.engine import startup
from tests.harness import Harness, random_prompts
from tests.models.quantized import LAYOUTS, quantize_checkpoint, save_wide_model
from tests.speculation.pairs import assert_same

PADDING = 0  # The token that padding rows hold.


@pytest.fixture
def loaded(monkeypatch):
    """The models that engines load."""
    models, load = [], startup.load_model
    monkeypatch.setattr(
        startup, "load_model", lambda *args, **kwargs: models.append(load(*args, **kwargs)) or models[-1]
    )
    yield models
    models.clear()


def traffic(engine, with_nan_in=()):
    assert engine.flush()
    for tensor in with_nan_in:
        tensor.fill_(torch.nan)
        if tensor.is_cuda:
            torch.cuda.synchronize()  # The engine has a stream of its own.
    prompts = random_prompts(1, 2, 19, 36, 3, 5, 17)
    return engine.run([engine.request(prompt, 2 + index) for index, prompt in enumerate(prompts)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "channel int8"), ("llama", "channel fp8"), ("deepseek_v3", "block fp8")]
)
def test_nan_in_padding_and_free_slots_changes_nothing(tmp_path, loaded, family, layout, device):
    """The batch shrinks from seven to one. No request outgrows its prompt's pages, so no slot is used twice."""
    original = save_wide_model(tmp_path, family)
    original.lm_head.weight.data[PADDING] = 0  # So that it is never drawn.
    original.save_pretrained(tmp_path)
    quantize_checkpoint(tmp_path, LAYOUTS[layout])
    with Harness(tmp_path, device=device, chunked_prefill_size=50) as engine:
        assert all(engine.info.plan[f"{kind}_graph_size"] for kind in ("decode", "prefill")) == (device == "cuda")
        caches, clean = [cache.storage for cache in loaded[0].caches], traffic(engine)
        assert {reply.finish.reason for reply in clean} == {"length"}

        assert_same(traffic(engine, with_nan_in=caches), clean, tolerance=1e-5)
        for cache in caches:
            written = cache.float().isfinite().any(4).any(2).any(1)  # By page and slot.
            assert written[1:].sum() == sum(len(reply.request.prompt) + len(reply.tokens) - 1 for reply in clean)

        assert_same(traffic(engine, with_nan_in=[*caches, loaded[0].vocabulary.table[PADDING]]), clean, tolerance=1e-5)
