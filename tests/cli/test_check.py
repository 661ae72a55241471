"""What cannot serve does not start, and `aserve check` refuses it in the same words."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import aserve
from aserve.cli import main
from tests.models.checks import edit_config

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(scripted_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    return shutil.copytree(scripted_folder, tmp_path / "model")


def with_weight(value):
    def spoil(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors[UP][3, 1] = value
        save_file(tensors, folder / "model.safetensors")

    return spoil


def with_panicking_tokenizer(folder):
    stored = json.loads((folder / "tokenizer.json").read_text())
    normalizer = {"type": "Precompiled", "precompiled_charsmap": None}
    (folder / "tokenizer.json").write_text(json.dumps(stored | {"normalizer": normalizer}))


def with_file(name, text):
    return lambda folder: (folder / name).write_text(text)


def as_it_is(folder):
    pass


FAULTS = {
    "parser": (as_it_is, {"tool_call_parser": "nonsense"}, "--tool-call-parser must be"),
    "missing template": (as_it_is, {"chat_template": "absent.jinja"}, "--chat-template must be"),
    "sampling": (as_it_is, {"override_generation_config": '{"max_new_tokens": 5}'}, "send max_new_tokens in requests"),
    "cut template": (with_file("chat_template.jinja", "{% for m in messages %}{{ m.con"), {}, "model's chat template"),
    "panic": (with_panicking_tokenizer, {}, "No tokenizer loads"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), {}, "No tokenizer loads"),
    "generation config": (with_file("generation_config.json", '{"top_p": 7}'), {}, "top_p 7"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), {}, "holds no weights"),
    "cut weights": (with_file("model.safetensors", "cut"), {}, "cannot be read"),
    "shape": (lambda folder: edit_config(folder, intermediate_size=7), {}, "but the config needs"),
    "nan": (with_weight(torch.nan), {}, f"{UP} holds NaN or infinity"),
    "infinity": (with_weight(-torch.inf), {}, f"{UP} holds NaN or infinity"),
    "overflow": (with_weight(1e6), {"dtype": "float16"}, "too much for float16; use --dtype bfloat16"),
    "pool type": (as_it_is, {"kv_cache_dtype": "bfloat16"}, "add --dtype bfloat16"),
    "pool size": (as_it_is, {"kv_cache_memory_bytes": 10}, "--kv-cache-memory-bytes 10 is less than"),
    "method": (as_it_is, {"quantization": "modelopt"}, "--quantization is modelopt, but the checkpoint is"),
    "override": (as_it_is, {"hf_overrides": '{"rms_norm_esp": 1}'}, "did you mean rms_norm_eps"),
}


async def refusal_of_both(folder, settings, capsys):
    settings = {"device": "cpu", "max_total_tokens": 256, **settings}
    with pytest.raises(aserve.StartError) as refusal:
        await aserve.Engine(folder, **settings).start()
    capsys.readouterr()
    assert main(["check", str(folder), *(f"--{name}={value}" for name, value in settings.items())]) == 1
    assert capsys.readouterr().err == f"aserve: {refusal.value}\n"
    return str(refusal.value)


@pytest.mark.parametrize("fault", FAULTS)
async def test_check_refuses_what_a_start_does(folder, fault, capsys):
    spoil, settings, cause = FAULTS[fault]
    spoil(folder)
    assert cause in await refusal_of_both(folder, settings, capsys)


async def test_check_reads_the_draft_too(scripted_folder, folder, capsys):
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder}
    assert main(["check", str(scripted_folder), *(f"--{name}={value}" for name, value in drafting.items())]) == 0
    with_weight(torch.nan)(folder)
    assert (await refusal_of_both(scripted_folder, drafting, capsys)).startswith(f"The draft {folder} cannot be loaded")


def test_check_passes_a_sound_model_in_any_letter_case(folder, capsys):
    assert main(["check", str(folder), "--device=CPU", "--tool-call-parser=Hermes", "--chat-template=ChatML"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("The longest request is")


async def test_a_wrong_flag_is_refused_before_the_model_is_looked_for():
    with pytest.raises(aserve.StartError, match="--reasoning-parser must be"):
        await aserve.Engine("/absent", reasoning_parser="nonsense").start()


async def test_a_panic_anywhere_ends_the_start(folder, monkeypatch):
    class PanicException(BaseException):
        pass

    def panic(*arguments):
        raise PanicException("index out of bounds")

    monkeypatch.setattr("aserve.api.served_model.GrammarCompiler", panic)
    with pytest.raises(aserve.StartError, match="PanicException: index out of bounds"):
        await aserve.Engine(folder, device="cpu", max_total_tokens=256).start()
