"""Steps that are padded to a graph's size read no padding and no free slot, and write only their own slots."""

import pytest
import torch

from aserve.attention.flashinfer.builds import missing_package, missing_tool
from aserve.engine.startup import start
from tests.engine.speculation.pairs import assert_same
from tests.harness import Harness, random_prompts
from tests.models.quantized import LAYOUTS, quantize_checkpoint, save_wide_model
from tests.models.shapes import save_true_shape

PADDING = 0  # The token that padding rows hold.


@pytest.fixture
def loaded(monkeypatch):
    """The models that engines load."""
    models, load = [], start.load_model
    monkeypatch.setattr(start, "load_model", lambda *args, **kwargs: models.append(load(*args, **kwargs)) or models[-1])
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


def check_nan_changes_nothing(engine, model):
    """The batch shrinks from seven to one. No request outgrows its prompt's pages, so no slot is used twice."""
    caches, clean = [layer.cache.storage for layer in model.attention_layers], traffic(engine)
    assert {reply.finish.reason for reply in clean} == {"length"}

    assert_same(traffic(engine, with_nan_in=caches), clean, tolerance=1e-5)
    for cache in caches:
        written = cache.float().isfinite().any(4).any(2).any(1)  # By page and slot.
        assert written[1:].sum() == sum(len(reply.request.prompt) + len(reply.tokens) - 1 for reply in clean)

    assert_same(traffic(engine, with_nan_in=[*caches, model.embed_tokens.weight[PADDING]]), clean, tolerance=1e-5)


def never_draw_padding(model, folder):
    model.lm_head.weight.data[PADDING] = 0
    model.save_pretrained(folder)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "channel int8"), ("llama", "channel fp8"), ("deepseek_v3", "block fp8")]
)
def test_nan_beside_8_bit_products(tmp_path, loaded, family, layout, device):
    never_draw_padding(save_wide_model(tmp_path, family), tmp_path)
    quantize_checkpoint(tmp_path, LAYOUTS[layout])
    with Harness(tmp_path, device=device, chunked_prefill_size=50) as engine:
        assert all(engine.info.plan[f"{kind}_graph_size"] for kind in ("decode", "prefill")) == (device == "cuda")
        check_nan_changes_nothing(engine, *loaded)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dense"), [("llama", {}), ("deepseek_v2", {"first_k_dense_replace": 2})])
def test_nan_beside_flashinfer(tmp_path, loaded, family, dense):
    """A request whose logits overflowed leaves NaN in the pages that it frees."""
    if obstacle := missing_package() or missing_tool():
        pytest.skip(obstacle)
    never_draw_padding(save_true_shape(tmp_path, family, **dense), tmp_path)
    with Harness(tmp_path, dtype="bfloat16", attention_backend="flashinfer", chunked_prefill_size=50) as engine:
        assert engine.info.plan["attention"][0]["fallback"] is None
        check_nan_changes_nothing(engine, *loaded)
