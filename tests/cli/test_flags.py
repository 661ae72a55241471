"""From flags, configuration files and keywords to settings."""

import re
from dataclasses import fields

import pytest

import aserve
from aserve.cli import main
from aserve.cli.flags import make_parser, parse
from aserve.settings import Settings
from tests.command import ROOT


def settings_of(line):
    return parse(make_parser("aserve", ""), line.split())[0]


@pytest.mark.parametrize(
    "line",
    [
        "--model m --context-length 99 --disable-cuda-graph",
        "m --max-model-len=99 --enforce-eager",
        "--enforce-eager m --max_model_len 99",
        "--model-path m --context-len 99 --disable-cuda-graph --dtype AUTO",
        "m --context-length 99 --disable-cuda-graph --tp 1 --dp-size 1 --kv-cache-dtype auto",
    ],
)
def test_spellings_agree(line):
    assert settings_of(line) == Settings(model="m", context_length=99, disable_cuda_graph=True)


def test_a_prefix_may_match_several_spellings_of_one_setting():
    assert settings_of("m --mem-frac 0.5 --trust") == settings_of("m --mem-fraction-static 0.5 --trust-remote-code")


@pytest.mark.parametrize("origins", ["https://a.test,*", "https://a.test *", '["https://a.test","*"]'])
def test_spellings_of_a_list(origins):
    assert settings_of(f"m --allowed-origins {origins}").allowed_origins == ("https://a.test", "*")


def test_flags_that_only_tune_speed_get_one_notice(caplog):
    assert settings_of("--enable-metrics m --schedule-policy lpm --attention-backend fa3") == Settings(model="m")
    (notice,) = caplog.messages
    assert notice.endswith("without effect in aserve: --attention-backend fa3, --enable-metrics, --schedule-policy.")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "--model is required"),
        ("m --port http", "--port must be a whole number, not 'http'"),
        ("m --port 70000", "at most 65535"),
        ("m --mem-fraction-static nan", "a number"),
        ("m --dtype int4", "one of auto"),
        ("m --contxt-length 9", "did you mean --context-length"),
        ("m --max 9", "mbiguous"),
        ("m --model other", "belongs to no flag"),
        ("m --api-key=", "non-empty"),
        ("m --max-lora-rank 8", "--enable-lora"),
        ("m --dp 2", "data parallelism"),
        ("m --config absent.yaml", "cannot be read"),
        ("m --config ~nobody-here/a.yaml", "cannot be read"),
    ],
)
def test_a_wrong_command_line_gets_one_sentence(line, cause, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    assert main(["serve", *line.split()]) == 1
    (sentence,) = capsys.readouterr().err.splitlines()
    assert cause in sentence


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"port": 1.5}, "--port"),
        ({"port": True}, "--port"),
        ({"colour": 1}, "--colour"),
        ({"seed": 1, "random_seed": 2}, "twice"),
    ],
)
def test_keywords_follow_the_same_rules(settings, cause):
    with pytest.raises(aserve.StartError, match=cause):
        aserve.create_app("m", **settings)


def test_secrets_are_never_shown():
    assert "hunter2" not in repr(settings_of("m --api-key hunter2 --admin-api-key hunter2"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "model-path: m\r\nport: 1\r\napi-key: 0123\r\nlog-requests: yes\r\nrevision:\r\nallowed-origins: [a, b]\r\n",
        '{\n\t"model": "m", "port": 1.0, "api_key": "0123", "log_requests": true, "allowed_origins": "a,b"}',
    ],
    ids=["yaml", "json"],
)
def test_config_files_are_read_and_flags_override_them(tmp_path, text, encoding):
    (tmp_path / "config").write_bytes(text.encode(encoding))
    expected = Settings(model="m", port=2, api_key="0123", log_requests=True, allowed_origins=("a", "b"))
    assert settings_of(f"--port 2 --config {tmp_path / 'config'}") == expected


def test_a_config_file_as_people_save_it(tmp_path):
    clean = "model: Org/M\ndtype: bfloat16\nno-enable-prefix-caching: true\nmax-model-len: auto\nlog-level: debug\n"
    saved = (
        "\ufeff\r\n# Ours\r\nModel: Org/M  \r\n\r\n \r\nDTYPE: BFloat16\r\n--No_Enable_Prefix_Caching: TRUE\r\n"
        "Max-Model-Len: Auto\r\nlog-level: DEBUG\r\nAttention-Backend: FA3\r\n\r\n"
    )
    for name, text in (("clean", clean), ("saved", saved)):
        (tmp_path / name).write_bytes(text.encode())
    expected = Settings(model="Org/M", dtype="bfloat16", disable_radix_cache=True, context_length=-1, log_level="debug")
    assert settings_of(f"--config {tmp_path / 'clean'}") == settings_of(f"--config {tmp_path / 'saved'}") == expected


@pytest.mark.parametrize(("text", "cause"), [("port: 1\nport: 2", "twice"), ("- m", "must map"), ("a: [", "YAML")])
def test_wrong_config_files(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(aserve.StartError, match=cause):
        settings_of(f"m --config {tmp_path / 'config'}")


@pytest.mark.parametrize(
    "text",
    ["api-key:", "api-key: #s3cret", "api_key: ~", 'api-key: ""', "Admin-API-Key: null", '{"api_key": null}'],
)
def test_an_empty_key_in_a_config_file_is_refused(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(aserve.StartError, match=r"(?i)api.key.* (non-)?empty") as refusal:
        settings_of(f"m --config {tmp_path / 'config'}")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("value", ['{"a": false, "b": {"c": "1"}}', "\n  a: false\n  b: {c: '1'}"])
def test_template_variables_keep_their_types(tmp_path, value):
    is_json = value.startswith("{")
    text = f'{{"default_chat_template_kwargs": {value}}}' if is_json else f"default-chat-template-kwargs: {value}"
    (tmp_path / "config").write_text(text)
    settings = settings_of(f"m --config {tmp_path / 'config'}")
    assert settings.default_chat_template_kwargs == {"a": False, "b": {"c": "1"}}
    with pytest.raises(aserve.StartError, match="must be a JSON object"):
        settings_of("m --default-chat-template-kwargs [1]")


def test_help_is_grouped():
    parts = re.split(r"^(\w[\w ]+):$", make_parser("aserve", "").format_help(), flags=re.MULTILINE)
    groups = {
        heading: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
        for heading, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    assert groups["options"] == ["--version", "--config"]
    for heading, name in [("model", "--dtype"), ("several GPUs", "--nnodes"), ("server", "--api-key")]:
        assert name in groups[heading]


@pytest.mark.parametrize(("line", "advice"), [("chat --url x", "in a browser"), ("bench serve", "bench latency")])
def test_another_servers_command_is_not_taken_for_a_model(line, advice, capsys):
    assert main(line.split()) == 1
    assert re.fullmatch(f"aserve: There is no command .*{advice}.*\n", capsys.readouterr().err)


def test_every_flag_is_documented():
    documented = set(re.findall(r"`--([a-z0-9-]+)", (ROOT / "docs/flags.md").read_text()))
    assert {field.name.replace("_", "-") for field in fields(Settings)} <= documented
