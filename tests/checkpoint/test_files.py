"""Checkpoints as people save them give the same model, and broken ones are refused by name."""

import argparse
import errno
import fnmatch
import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.checkpoint.tensors import usual_name
from aserve.errors import StartError
from aserve.models.loader import BuildOptions, load_model
from aserve.models.registry import find_family, open_checkpoint
from tests.models.checks import assert_serves, edit_config
from tests.tiny import FAMILIES, longrope, save_tiny_model

SAFE, BIN = "model.safetensors", "pytorch_model.bin"
NORM = "model.norm.weight"


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SAFE).items()}
    (folder / SAFE).unlink()
    return tensors


def put_tensors(folder, tensors, name=SAFE, shards=1, index=True):
    save = save_file if name == SAFE else torch.save
    if shards == 1:
        return save(tensors, folder / name)
    files = {key: name.replace(".", f"-{at % shards + 1:05}-of-{shards:05}.") for at, key in enumerate(tensors)}
    for file in set(files.values()):
        save({key: tensor for key, tensor in tensors.items() if files[key] == file}, folder / file)
    if index:
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))


def spoiled(tensors):
    return {name: -tensor for name, tensor in tensors.items()}


def assert_refused(folder, pattern, load_format="auto"):
    with pytest.raises(StartError, match=pattern) as refusal:
        checkpoint = open_checkpoint(str(folder))
        find_family(checkpoint.config)
        load_model(checkpoint, BuildOptions(torch.device("cpu"), torch.float32, context_length=64), load_format)
    assert "\n" not in str(refusal.value)


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path)


@pytest.mark.parametrize("name", [SAFE, BIN])
@pytest.mark.parametrize(("shards", "index"), [(1, False), (3, True), (3, False)])
def test_formats_beside_trainer_files(tmp_path, model, name, shards, index):
    tensors = take_tensors(tmp_path)
    put_tensors(tmp_path, tensors, name, shards, index)
    for other in ("training_args.bin", "optimizer.pt", "optimizer.bin", "rng_state.pth"):
        torch.save(argparse.Namespace(step=1), tmp_path / other)
    for other in ("consolidated.safetensors", "adapter_model.safetensors"):
        save_file(spoiled(tensors), tmp_path / other)
    assert_serves(tmp_path, model)


def test_bin_in_the_format_before_zip(tmp_path, model):
    torch.save(take_tensors(tmp_path), tmp_path / BIN, _use_new_zipfile_serialization=False)
    assert_refused(tmp_path, "before 1.6")


@pytest.mark.parametrize(
    ("load_format", "good", "bad"), [("auto", SAFE, BIN), ("safetensors", SAFE, BIN), ("pt", BIN, SAFE)]
)
def test_two_formats(tmp_path, model, load_format, good, bad):
    tensors = take_tensors(tmp_path)
    put_tensors(tmp_path, tensors, good, shards=2)
    put_tensors(tmp_path, spoiled(tensors), bad)
    assert_serves(tmp_path, model, load_format=load_format)


@pytest.mark.parametrize("name", [SAFE, BIN])
def test_an_index_whose_shards_are_gone(tmp_path, model, name):
    put_tensors(tmp_path, take_tensors(tmp_path), name)
    (tmp_path / f"{SAFE}.index.json").write_text(json.dumps({"weight_map": {NORM: "gone.safetensors"}}))
    assert_serves(tmp_path, model)


def test_the_index_decides_between_copies(tmp_path, model):
    tensors = take_tensors(tmp_path)
    save_file({NORM: tensors[NORM]}, tmp_path / "a.safetensors")
    save_file({**tensors, NORM: -tensors[NORM]}, tmp_path / "b.safetensors")
    files = {**dict.fromkeys(tensors, "b.safetensors"), NORM: "a.safetensors"}
    (tmp_path / f"{SAFE}.index.json").write_text(json.dumps({"weight_map": files}))
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("stored", "shards", "load_format", "prefix"),
    [((SAFE, BIN), 1, "auto", "model"), ((SAFE, BIN), 2, "pt", "pytorch"), ((BIN,), 1, "auto", "pytorch")],
)
def test_the_hub_is_asked_for_one_set_of_weights(tmp_path, monkeypatch, stored, shards, load_format, prefix):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    model = save_tiny_model(remote)
    tensors = take_tensors(remote)
    for name in stored:
        put_tensors(remote, tensors, name, shards)
    (remote / "training_args.bin").write_bytes(b"never wanted")
    cache.mkdir()

    def download(name, revision, allow_patterns):
        for path in remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("aserve.checkpoint.folder.snapshot_download", download)
    assert_serves("someone/tiny", model, load_format=load_format)
    fetched = [path.name for path in cache.iterdir() if path.suffix != ".json"]
    assert len(fetched) == shards
    assert all(name.startswith(prefix) for name in fetched)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "qwen3_moe", "mixtral"])
def test_experts_stored_fused(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    assert any(".experts.0." in name for name in take_tensors(tmp_path))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / SAFE))
    assert_serves(tmp_path, model)


def test_a_prediction_layer_and_rotary_buffers_are_left_unread(tmp_path):
    model = save_tiny_model(tmp_path, "deepseek_v3")
    tensors = take_tensors(tmp_path)
    extra = {name.replace("layers.1.", "layers.2."): -tensors[name] for name in tensors if "layers.1." in name}
    put_tensors(tmp_path, {**tensors, **extra})
    assert_refused(tmp_path, r"holds model\.layers\.2\.")
    names = ["model.layers.2.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    put_tensors(tmp_path, {**tensors, **extra, **{name: torch.ones(4) for name in names}})
    assert_serves(tmp_path, model)


def test_a_tied_model_saved_without_its_head(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3")
    model.model.save_pretrained(tmp_path)
    assert "norm.weight" in load_file(tmp_path / SAFE)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_missing_tensor_is_named(tmp_path, family):
    save_tiny_model(tmp_path, family)
    tensors = take_tensors(tmp_path)
    for name in tensors:
        if not re.search(r"layers\.0\.|experts\.(?!1\.)\d", name):  # One layer and one expert stand for the rest.
            put_tensors(tmp_path, {key: tensor for key, tensor in tensors.items() if key != name})
            known_as = re.sub(
                r"(?<=moe\.)(\w+put_linear|router\.layer).*", "(experts|router)", usual_name(name)
            )  # Granite's.
            assert_refused(tmp_path, f"lacks the tensor {known_as}")


def test_an_untied_model_saved_without_its_head(tmp_path, model):
    model.model.save_pretrained(tmp_path)
    assert_refused(tmp_path, "lacks the tensor lm_head.weight")


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module."])
def test_a_state_dict_with_both_tied_tensors(tmp_path, prefix):
    model = save_tiny_model(tmp_path, "minicpm3")
    take_tensors(tmp_path)
    put_tensors(tmp_path, model.state_dict(prefix=prefix), BIN)
    assert_serves(tmp_path, model)


def test_a_stored_head_that_differs_from_the_embedding_is_used(tmp_path, model, caplog):
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_serves(tmp_path, model)
    assert "lm_head.weight" in caplog.text


YARN = {"factor": 16.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "yarn", **YARN}, "torch_dtype": "float32"},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "yarn", **YARN, "factor": 16}, "hidden_size": 64.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_parameters": {"rope_type": "yarn", **YARN}, "rope_theta": 500.0, "rope_scaling": None},
    ],
)
def test_rope_spellings(tmp_path, spelling):
    model = save_tiny_model(tmp_path, "qwen3", rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **YARN})
    edit_config(tmp_path, remove=["rope_parameters", "dtype", "layer_types"], **spelling)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("family", [family for family in FAMILIES if not re.match("gemma[34]|nemotron", family)])
def test_no_default_overrides_a_stored_theta(tmp_path, family):
    """For the families with one RoPE for all layers. test_wrappers.py has Gemma 3's older spelling."""
    for spelling in (
        {"rope_theta": 123.0},
        {"rope_theta": 123.0, "rope_scaling": None},
        {"rope_theta": 123.0, "rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {"rope_theta": 123.0}, "rope_scaling": {"type": "default"}},
    ):
        layers = {"num_hidden_layers": 1, "layer_types": ["attention"]} if family == "granitemoehybrid" else {}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **layers, **spelling}))
        assert open_checkpoint(str(tmp_path)).config.rope_parameters["rope_theta"] == 123.0


FACTORS = {name: longrope(pairs=12)[name] for name in ("long_factor", "short_factor")}


@pytest.mark.parametrize(
    ("family", "remove", "changes"),
    [
        ("phi3", ["rope_parameters"], {"rope_scaling": {"type": "su", **FACTORS}}),
        ("phi3", ["original_max_position_embeddings"], {}),
        ("gemma2", ["tie_word_embeddings", "layer_types"], {"final_logit_softcapping": 3}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 6}),
        ("deepseek_v3", [], {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}),
        ("deepseek_v3", [], {"mlp_bias": True, "partial_rotary_factor": 1.0}),
    ],
)
def test_published_spellings(tmp_path, family, remove, changes):
    model = save_tiny_model(tmp_path, family)
    edit_config(tmp_path, remove, **changes)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "changes", "pattern"),
    [
        ("llama", {"model_type": "t5"}, "'t5' is not supported; aserve runs .*llama"),
        ("llama", {"model_type": None}, "model_type None"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification is not a causal"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\)"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers 0"),
        ("llama", {"num_hidden_layers": 1}, r"holds model\.layers\.1\."),
        ("llama", {"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
        ("llama", {"hidden_size": "wide"}, "hidden_size 'wide'"),
        ("llama", {"vocab_size": 500}, r"embed_tokens.weight has the shape \[512, 64\].*\[500, 64\]"),
        ("llama", {"num_key_value_heads": 3}, "4 attention heads.* 3 key-value"),
        ("llama", {"head_dim": 15}, "15"),
        ("llama", {"hidden_act": "relu"}, "'relu'"),
        ("llama", {"rope_scaling": {"type": "spiral"}}, "'spiral'"),
        ("llama", {"rope_scaling": {"factor": -1}}, "factor -1"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling 'yarn'"),
        ("qwen3", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ("mistral", {"layer_types": ["full_attention"]}, "layer_types"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("minicpm3", {"rope_scaling": {"short_factor": [1.0]}}, "short_factor must be a list of 4"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5.* 4 experts"),
        ("deepseek_v2", {"num_experts_per_tok": None}, "num_experts_per_tok is None"),
        ("deepseek_v2", {"n_shared_experts": -1}, "n_shared_experts"),
        ("deepseek_v2", {"topk_method": "lottery"}, "'lottery'"),
        ("deepseek_v3", {"n_group": 5}, "12 experts do not form 5 groups"),
    ],
)
def test_bad_configs(tmp_path, family, changes, pattern):
    save_tiny_model(tmp_path, family)
    edit_config(tmp_path, **changes)
    assert_refused(tmp_path, pattern)


def test_missing_weights(tmp_path, model):
    assert_refused(tmp_path, "no weights in pytorch_model.bin,", load_format="pt")
    put_tensors(tmp_path, take_tensors(tmp_path), shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert_refused(tmp_path, "lacks model-00002-of-00002.safetensors")
    (tmp_path / f"{SAFE}.index.json").write_text("{}")
    assert_refused(tmp_path, "needs a weight_map")
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    assert_refused(tmp_path, "only an adapter")


@pytest.mark.parametrize("name", [SAFE, BIN])
def test_damaged_files(tmp_path, model, name):
    tensors = take_tensors(tmp_path)
    put_tensors(tmp_path, {**tensors, NORM: tensors[NORM].to(torch.int8)}, name)
    assert_refused(tmp_path, f"{NORM} is quantized")
    for size in (5000, 0):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
        assert_refused(tmp_path, f"{name} cannot be read")
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(tmp_path, "git lfs pull")


@pytest.mark.parametrize(("extra", "pattern"), [(argparse.Namespace(), "no pickled code"), (3, "only tensors")])
def test_a_bin_with_more_than_tensors(tmp_path, model, extra, pattern):
    put_tensors(tmp_path, {**take_tensors(tmp_path), "state": extra}, BIN)
    assert_refused(tmp_path, pattern)


def test_ends_of_sequence_as_json_tools_write_them(tmp_path, model):
    path = tmp_path / "generation_config.json"
    for stored, ends in [(7.0, {2, 7}), ([7.0, None, 8], {2, 7, 8}), (None, {2}), ([-1, 512], {2})]:
        path.write_text(json.dumps({"eos_token_id": stored}))
        assert open_checkpoint(str(tmp_path)).eos_token_ids == ends
    for stored in ("7", [2, "</s>"], [[7]], 7.5, True):
        path.write_text(json.dumps({"eos_token_id": stored}))
        assert_refused(tmp_path, "generation_config.json has eos_token_id .* whole number")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_snapshot_without_the_files_that_it_links_to(tmp_path, model, name):
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("blobs/0a1b")
    assert_refused(tmp_path, f"/{name} is a link to blobs/0a1b, which is missing")


def test_a_snapshot_without_the_weights_that_it_links_to(tmp_path, model):
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors").symlink_to("blobs/0a1b")
    assert_refused(tmp_path, "model.safetensors only as a link to blobs/0a1b, which is missing")


@pytest.mark.parametrize("inside", ["", "model"])
def test_a_folder_that_the_user_may_not_enter(tmp_path, monkeypatch, inside):
    """The refusal is staged, since root may enter anything."""
    stat = os.stat

    def guarded_stat(path, **options):
        if str(path).startswith(f"{tmp_path}/"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", guarded_stat)
    assert_refused(tmp_path / inside, f"cannot be read: Permission denied to the user {os.geteuid()}")
