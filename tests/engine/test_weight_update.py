"""A second checkpoint loads into a live model. On a GPU, the graphs that were captured for the first one run it."""

import pytest
from safetensors.torch import load_file, save_file

from aserve.engine.graphs import CudaGraphs
from aserve.messages import LogprobParams, UpdateWeights
from tests.engine.distributed.cluster import Cluster
from tests.engine.speculation.pairs import assert_same
from tests.harness import Harness, assert_matches_oracle, random_prompts
from tests.models.checks import edit_config
from tests.models.quantized import LAYOUTS, quantize_checkpoint, save_mxfp4, save_wide_model
from tests.tiny import DEVICE, FAMILIES, save_tiny_model


@pytest.fixture
def graph_calls(monkeypatch):
    calls = []

    def watch(name):
        method = getattr(CudaGraphs, name)
        monkeypatch.setattr(CudaGraphs, name, lambda *arguments: calls.append(name) or method(*arguments))

    watch("capture")
    watch("replay")
    return calls


def traffic(engine):
    return engine.generate(random_prompts(3, 45), 4, logprob_params=LogprobParams())


def after_update(engine, second, graph_calls):
    """The same prompts run before, so that a stale prefix would show."""
    traffic(engine)
    graph_calls.clear()
    assert engine.control(UpdateWeights(str(second))) is None
    replies = traffic(engine)
    assert set(graph_calls) == ({"replay"} if DEVICE == "cuda" else set())
    return replies


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family, graph_calls):
    save_tiny_model(tmp_path / "first", family)
    second = save_tiny_model(tmp_path / "second", family, seed=1)
    with Harness(tmp_path / "first") as engine:
        for reply in after_update(engine, tmp_path / "second", graph_calls):
            assert_matches_oracle(second, reply)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("scheme", [*LAYOUTS, "w8a8_int8", "fp8"])
def test_every_format_gives_what_a_fresh_start_gives(tmp_path, family, scheme, graph_calls):
    for seed, folder in enumerate([tmp_path / "first", tmp_path / "second"]):
        save_wide_model(folder, family, seed=seed)
        if scheme in LAYOUTS:
            quantize_checkpoint(folder, LAYOUTS[scheme])
    settings = {} if scheme in LAYOUTS else {"quantization": scheme}
    with Harness(tmp_path / "second", **settings) as engine:
        expected = traffic(engine)
    with Harness(tmp_path / "first", **settings) as engine:
        assert_same(after_update(engine, tmp_path / "second", graph_calls), expected, tolerance=1e-5)


def test_mxfp4_experts(tmp_path, graph_calls):
    first, second = save_mxfp4(tmp_path / "first"), save_mxfp4(tmp_path / "second", seed=1)
    with Harness(tmp_path / "first") as engine:
        assert engine.info.plan["quantization"] == "mxfp4"
        assert_matches_oracle(first, traffic(engine)[1])
        for reply in after_update(engine, tmp_path / "second", graph_calls):
            assert_matches_oracle(second, reply)


def test_overrides_apply_to_the_second_checkpoint_too(tmp_path, graph_calls):
    save_tiny_model(tmp_path / "first")
    second = save_tiny_model(tmp_path / "second", seed=1, rms_norm_eps=0.1)
    edit_config(tmp_path / "second", rms_norm_eps=1e-6)
    with Harness(tmp_path / "first", hf_overrides={"rms_norm_eps": 0.1}) as engine:
        for reply in after_update(engine, tmp_path / "second", graph_calls):
            assert_matches_oracle(second, reply)


def test_compiled_layers(tmp_path, graph_calls):
    save_tiny_model(tmp_path / "first", num_hidden_layers=1)
    second = save_tiny_model(tmp_path / "second", seed=1, num_hidden_layers=1)
    with Harness(tmp_path / "first", enable_torch_compile=True) as engine:
        for reply in after_update(engine, tmp_path / "second", graph_calls):
            assert_matches_oracle(second, reply)


def test_two_ranks_and_experts_that_are_stored_another_way(tmp_path):
    save_tiny_model(tmp_path / "first", "mixtral")
    second = save_tiny_model(tmp_path / "second", "mixtral", seed=1)
    save_file(second.state_dict(), tmp_path / "second" / "model.safetensors")
    with Cluster(tmp_path / "first", 2, device="cpu") as cluster:
        assert "does not exist" in cluster.control(UpdateWeights(str(tmp_path / "no" / "such")))
        assert cluster.control(UpdateWeights(str(tmp_path / "second"))) is None
        for reply in traffic(cluster):
            assert_matches_oracle(second, reply)


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


NORM = "model.norm.weight"
FAULTS = {
    f"lacks the tensor {NORM}": lambda folder: change_tensors(folder, lambda tensors: tensors.pop(NORM)),
    "has the shape [5]": lambda folder: change_tensors(folder, lambda t: t.update({NORM: t[NORM][:5]})),
    "holds extra": lambda folder: change_tensors(folder, lambda t: t.update(extra=t[NORM].clone())),
    "rms_norm_eps": lambda folder: edit_config(folder, rms_norm_eps=0.1),
    "layer_types": lambda folder: edit_config(folder, layer_types=["sliding_attention"] * 2),
    "holds NaN": lambda folder: change_tensors(folder, lambda tensors: tensors[NORM].fill_(float("nan"))),
    "is quantized": lambda folder: quantize_checkpoint(folder, LAYOUTS["channel int8"]),
}


def test_a_refused_update_leaves_the_old_weights(llama, tmp_path):
    with Harness(llama[0]) as engine:
        for cause, spoil in FAULTS.items():
            save_tiny_model(tmp_path, seed=1)
            spoil(tmp_path)
            assert cause in engine.control(UpdateWeights(str(tmp_path)))
            assert_matches_oracle(llama[1], traffic(engine)[1])
