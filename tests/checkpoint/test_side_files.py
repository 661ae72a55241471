"""The files beside the weights: what they say about stopping and chats, and the code that they may bring."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import aserve
from aserve.errors import StartError
from tests.api.models import EOS, SCRIPTS, STORY, TOKENIZER, save_scripted_model, script_ids
from tests.models.checks import edit_config

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    save_scripted_model(folder)
    return folder


@pytest.fixture
def folder(scripted, tmp_path):
    return shutil.copytree(scripted, tmp_path / "model")


def engine_for(folder, **settings):
    return aserve.Engine(folder, device="cpu", max_total_tokens=256, **settings)


def edit_tokenizer_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("listed", ["config", "generation_config"])
async def test_each_file_adds_its_ends_and_ignore_eos_drops_them_all(folder, listed):
    ends = {"config": script_ids("story")[1], "generation_config": script_ids("think")[1]}
    ends[listed] = [EOS, ends[listed]]
    edit_config(folder, eos_token_id=ends["config"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends["generation_config"]}))
    edit_tokenizer_config(folder, eos_token="<|end|>")  # The second token of the script "other".
    async with engine_for(folder) as engine:
        for prompt, script in (("<story>", "story"), ("<ponder>", "think"), ("<other>", "other")):
            stopped = await engine.generate(prompt, temperature=0)
            assert (list(stopped.token_ids), stopped.finish_reason) == (script_ids(script)[:2], "stop")
            endless = await engine.generate(prompt, temperature=0, max_tokens=len(SCRIPTS[script]) + 2, ignore_eos=True)
            assert (list(endless.token_ids), endless.finish_reason) == ([*script_ids(script), EOS, EOS], "length")


async def test_a_folder_without_a_generation_config_whose_template_has_a_file_of_its_own(folder):
    (folder / "generation_config.json").unlink()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<story>")
    assert "chat_template" not in (folder / "tokenizer_config.json").read_text()
    async with engine_for(folder) as engine:
        reply = await engine.chat(CHAT, temperature=0)
    assert (reply.text, reply.finish_reason) == (STORY, "stop")


def add_code(folder, name, base):
    """Returns the file that appears if the module is imported."""
    mark = folder.parent / f"{name} ran"
    (folder / f"{name}.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\nclass Own(transformers.{base}): pass\n"
    )
    return mark


@pytest.mark.parametrize("trusted", [False, True])
async def test_a_tokenizers_code_runs_only_if_trusted_and_a_models_never(folder, monkeypatch, trusted):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder.parent / "modules"))
    monkeypatch.setattr("builtins.input", lambda prompt="": "y")  # transformers asks unless it is told.
    marks = {
        "tokenizer": add_code(folder, "tokenization", "TokenizersBackend"),
        "config": add_code(folder, "configuration", "LlamaConfig"),
        "model": add_code(folder, "modeling", "LlamaForCausalLM"),
    }
    edit_config(folder, auto_map={"AutoConfig": "configuration.Own", "AutoModelForCausalLM": "modeling.Own"})
    edit_tokenizer_config(folder, auto_map={"AutoTokenizer": [None, "tokenization.Own"]})
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    async with engine_for(folder, trust_remote_code=trusted, **drafting) as engine:
        assert (await engine.generate([TOKENIZER.token_to_id("<story>")], temperature=0)).text == STORY
    assert marks["tokenizer"].exists() == trusted
    assert not marks["model"].exists()
    assert trusted or not marks["config"].exists()


async def test_a_type_whose_own_code_has_no_causal_model_is_refused_unrun(folder):
    mark = add_code(folder, "configuration", "LlamaConfig")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "configuration.Own"})
    with pytest.raises(StartError, match="'own' is not supported"):
        await engine_for(folder, trust_remote_code=True).start()
    assert not mark.exists()


async def test_pickled_code_never_runs(folder):
    mark = folder.parent / "ran"

    class Touching:
        def __reduce__(self):
            return Path.touch, (mark,)

    (folder / "model.safetensors").unlink()
    torch.save({"model.norm.weight": Touching()}, folder / "pytorch_model.bin")
    with pytest.raises(StartError, match="runs no pickled code"):
        await engine_for(folder, trust_remote_code=True).start()
    assert not mark.exists()


async def test_a_template_cannot_reach_python(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__base__.__name__ }}")
    async with engine_for(folder) as engine:
        with pytest.raises(aserve.RequestError, match="unsafe"):
            await engine.chat(CHAT)
