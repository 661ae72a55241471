import json
import shutil
import string
import subprocess
import sys

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer
from transformers.models.auto import tokenization_auto

from aserve.tokenization.loading import load_tokenizer
from aserve.tokenization.tokenizer import Tokenizer as ServedTokenizer
from tests.api.models import SCRIPTS, TEMPLATE, make_tokenizer
from tests.api.serving import serving

TEXTS = ["Once upon a time", " two  spaces\n\tand 12345", "<s>cafe\u0301 €</s> <extra>", ""]


def byte_level_tokenizer():
    return make_tokenizer(SCRIPTS)


def sentencepiece_tokenizer():
    spellings = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, "▁a"]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(spellings[:3])
    return tokenizer


def save(folder, model_type, named, make):
    make().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": named, "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    settings |= {"add_bos_token": False, "additional_special_tokens": ["<extra>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))


def describe(tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    return ids, backend, tokenizer.special_tokens_map, sorted(tokenizer.all_special_ids), tokenizer.chat_template


@pytest.mark.parametrize(
    "model_type",
    "deepseek_v2 deepseek_v3 gemma2 llama minicpm3 mistral mixtral phi3 qwen2 qwen3 qwen3_moe gpt2".split(),  # noqa: SIM905
)
def test_the_tokenizer_is_the_one_that_transformers_picks(tmp_path, model_type):
    for named, make in [
        *((named, byte_level_tokenizer) for named in ("TokenizersBackend", "GPT2Tokenizer", "Qwen2TokenizerFast")),
        *((named, sentencepiece_tokenizer) for named in (None, "LlamaTokenizerFast", "GemmaTokenizer")),
        *(("PreTrainedTokenizerFast", make) for make in (byte_level_tokenizer, sentencepiece_tokenizer)),
    ]:
        save(tmp_path, model_type, named, make)
        loaded = load_tokenizer(tmp_path, trust_remote_code=False)
        assert describe(loaded) == describe(AutoTokenizer.from_pretrained(tmp_path)), named


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "llama", "mistral", "qwen3"])
def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path, model_type):
    save(tmp_path, model_type, "LlamaTokenizerFast", byte_level_tokenizer)
    loaded = load_tokenizer(tmp_path, trust_remote_code=False)
    assert loaded.encode(TEXTS[1]) == byte_level_tokenizer().encode(TEXTS[1]).ids


def test_a_common_tokenizer_adds_no_slow_import_to_the_start(tmp_path):
    save(tmp_path, "qwen3", "Qwen2Tokenizer", byte_level_tokenizer)
    script = """
import pathlib, sys
from aserve.models.registry import open_checkpoint
from aserve.tokenization.tokenizer import Tokenizer
open_checkpoint(sys.argv[1], None)  # A start does this first.
before = set(sys.modules)
Tokenizer.load(pathlib.Path(sys.argv[1]), trust_remote_code=False)
assert not {"torch._dynamo", "transformers.models.auto.auto_factory"} & (sys.modules.keys() - before)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_a_plain_tokenizer_skips_the_second_parse_of_autotokenizer(tmp_path, monkeypatch):
    save(tmp_path, "llama", "PreTrainedTokenizerFast", byte_level_tokenizer)
    monkeypatch.delattr(AutoTokenizer, "from_pretrained")
    assert (
        load_tokenizer(tmp_path, trust_remote_code=False).encode(TEXTS[0])
        == byte_level_tokenizer().encode(TEXTS[0]).ids
    )


@pytest.mark.parametrize("trusted", [False, True])
async def test_a_hub_models_code_is_fetched_only_if_it_is_trusted(scripted_folder, tmp_path, monkeypatch, trusted):
    folder = shutil.copytree(scripted_folder, tmp_path / "snapshot")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    code = "import transformers\nclass Own(transformers.TokenizersBackend):\n"
    code += "    def get_chat_template(self, *arguments): return 'own'\n"

    def download(name, revision, allow_patterns):
        if "*.py" in allow_patterns:
            (folder / "own.py").write_text(code)
        return folder

    monkeypatch.setattr("aserve.checkpoint.folder.snapshot_download", download)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    async with serving("org/model", trust_remote_code=trusted) as client:
        count = (await client.json("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}))["count"]
    assert (count == len("own")) == (folder / "own.py").exists() == trusted


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, True), (True, True), (False, False), (None, None)])
def test_the_flags_for_bos_and_eos_outrank_tokenizer_json(tmp_path, named, make, bos, eos):
    save(tmp_path, "deepseek_v3", named, make)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": bos, "add_eos_token": eos}))
    tokenizer = ServedTokenizer.load(tmp_path, trust_remote_code=False)
    first, last, plain = tokenizer.hf.bos_token_id, tokenizer.hf.eos_token_id, list(tokenizer.encode("a a", False))
    expected = make().encode("a a").ids if bos is None else [first] * bos + plain + [last] * eos
    assert list(tokenizer.encode("a a", True)) == expected
    assert not {first, last} & set(plain)


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        rules = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=file, vocab_size=300, **rules
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode(
        TEXTS[0], add_bos=True
    )
    assert list(ServedTokenizer.load(tmp_path, trust_remote_code=False).encode(TEXTS[0], True)) == expected


def test_mistral_common_is_not_used_for_a_folder_with_tekken_json(tmp_path, monkeypatch):
    save(tmp_path, "mistral", "PreTrainedTokenizerFast", byte_level_tokenizer)
    (tmp_path / "tekken.json").write_text("{}")
    # As if it were installed: transformers then prefers it, unless it is told not to.
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(tokenization_auto, "is_mistral_common_available", lambda: True)
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    tokenizer = ServedTokenizer.load(tmp_path, trust_remote_code=False)
    assert list(tokenizer.encode(TEXTS[0], False)) == byte_level_tokenizer().encode(TEXTS[0]).ids[1:]


async def test_minicpm3s_line_with_code_that_cannot_be_imported_and_chatml(
    scripted_folder, tmp_path, monkeypatch, caplog
):
    folder = shutil.copytree(scripted_folder, tmp_path / "model")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text("import a_package_that_is_absent\n")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    async with serving(folder, trust_remote_code=True, chat_template="chatml") as client:
        tokens = (await client.json("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}))["tokens"]
        text = (await client.json("/detokenize", {"tokens": tokens, "skip_special_tokens": False}))["text"]
    assert text == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "a_package_that_is_absent" in caplog.text
