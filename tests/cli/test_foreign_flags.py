"""The launch lines of SGLang and vLLM."""

import json
import re
import shlex
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import aserve
from aserve.cli.flags import make_parser, parse
from aserve.settings import Settings, make_settings
from aserve.settings.values import settings_by_spelling
from tests.api.models import STORY
from tests.api.serving import serving

PEER_FLAGS = re.findall(
    r"[a-z][\w=-]+", re.sub(r"(?m)^[#\[].*", "", (Path(__file__).parent / "peer_flags.txt").read_text())
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
PLAIN = Settings(model="m")


@cache
def parser():
    return make_parser("aserve", "")


def settings_of(line):
    return parse(parser(), shlex.split(line))[0]


def test_every_flag_is_honoured_accepted_with_a_notice_or_refused_with_a_remedy(caplog):
    assert len(PEER_FLAGS) > 900
    own = settings_by_spelling()
    for name in sorted(set(PEER_FLAGS)):
        if name.removesuffix("=").replace("-", "_") in own:
            continue
        caplog.clear()
        try:
            settings = settings_of(f"--{name.replace('=', ' 2')} m")  # The model must not be taken for a value.
        except aserve.StartError as refusal:
            assert re.search(r"is refused.*; \S+ |must be |not supported; use", str(refusal)), str(refusal)
        else:
            assert settings.model == "m"
            asks_for_the_default = name in ("enable-prefix-caching", "async-scheduling")
            assert settings != PLAIN or len(caplog.messages) == 1 or asks_for_the_default, name


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-tp 2", {"tp_size": 2}),
        ("-tp=2 -q fp8", {"tp_size": 2, "quantization": "fp8"}),
        ("--no-enable-prefix-caching", {"disable_radix_cache": True}),
        ("--enable-prefix-caching --async-scheduling --no-enforce-eager --no-enable-lora", {}),
        (
            "--lora-modules a=x --lora-modules b=y c --max-device-loras 3",
            {"lora_paths": ("a=x", "b=y", "c"), "max_loras": 2},
        ),
        ("--no-async-scheduling", {"disable_overlap_schedule": True}),
        ("--max-model-len 32k", {"context_length": 32000}),
        ("--max-model-len 32K", {"context_length": 32768}),
        ("--max-model-len 25.6k", {"context_length": 25600}),
        ("--max-model-len 1M", {"context_length": 2**20}),
        ("--context-length 1M --max-total-tokens 2Ki", {"context_length": 10**6, "max_total_tokens": 2048}),
        ("--max-model-len auto", {"context_length": -1}),
        ("--max-model-len -1", {"context_length": -1}),
        ("--max-model 64", {"context_length": 64}),
        ("--max-num-batched-tokens 4K", {"chunked_prefill_size": 4096}),
        ("--gpu-memory-utilization 0.3", {"gpu_memory_utilization": 0.3}),
        ("--kv-cache-memory=2G", {"kv_cache_memory_bytes": 2**31}),
        ("--kv-cache-dtype bf16", {"kv_cache_dtype": "bfloat16"}),
        ("--enable-log-requests", {"log_requests": True, "log_requests_level": 1}),
        ("--enable-log-requests --log-requests-level 3", {"log_requests": True, "log_requests_level": 3}),
        ("--log-requests --log-requests-format JSON", {"log_requests": True, "log_requests_format": "json"}),
        ("--scheduling-policy priority", {"scheduling_policy": "priority"}),
        (
            "--enable-priority-scheduling --schedule-low-priority-values-first --default-priority-value -3",
            {
                "enable_priority_scheduling": True,
                "schedule_low_priority_values_first": True,
                "default_priority_value": -3,
            },
        ),
        ("--distributed-executor-backend mp --dp-size 1 -pp 1 --task generate", {}),
        ("--generation-config vllm", {"sampling_defaults": "openai"}),
        ("--attention-backend TRITON_ATTN --load-format hf", {"attention_backend": "triton"}),
        ("--served-model-name a b --api-key k,1 k2", {"served_model_name": ("a", "b"), "api_key": ("k,1", "k2")}),
        ("""--json-model-override-args '{"a": 1}'""", {"hf_overrides": {"a": 1}}),
        ("--hf-overrides.a.b_c 1 --hf-overrides.d=text", {"hf_overrides": {"a": {"b_c": 1}, "d": "text"}}),
        ("--hf-overrides.architectures+ A,B", {"hf_overrides": {"architectures": ["A", "B"]}}),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            """--rope-scaling '{"factor": 2}' --rope-theta 5""",
            {"hf_overrides": {"rope_scaling": {"factor": 2}, "rope_theta": 5}},
        ),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            "-tp 2 -n 2 -r 1 --master-addr 127.0.0.2 --master-port 5 --headless --distributed-timeout-seconds 9",
            {"tp_size": 2, "nnodes": 2, "node_rank": 1, "dist_init_addr": "127.0.0.2:5", "dist_timeout": 9},
        ),
    ],
)
def test_honoured_without_a_notice(line, expected, caplog):
    assert settings_of(f"m {line}") == settings_of(f"{line} m") == replace(PLAIN, **expected)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""", ("NEXTN", None, 2)),
        ("""-sc '{"method": "qwen3_next_mtp"}'""", ("NEXTN", None, None)),
        ("""-sc '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3}'""", ("EAGLE3", "d", 3)),
        (
            """-sc '{"model": "org/EAGLE-LLaMA3-8B", "draft_tensor_parallel_size": 1}'""",
            ("EAGLE", "org/EAGLE-LLaMA3-8B", None),
        ),
        ("""-sc '{"model": "org/small", "num_speculative_tokens": 5}'""", ("STANDALONE", "org/small", 5)),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", ("NGRAM", None, None)),
        ("-sc.method mtp -sc.num_speculative_tokens=1", ("NEXTN", None, 1)),
        ("--spec-method eagle3 --spec-model d --spec-tokens 4", ("EAGLE3", "d", 4)),
    ],
)
def test_vllms_drafts(line, expected):
    settings = settings_of(f"m {line}")
    assert (
        settings.speculative_algorithm,
        settings.speculative_draft_model_path,
        settings.speculative_num_steps,
    ) == expected


@pytest.mark.parametrize(
    ("line", "expected", "notice"),
    [
        ("-tp 2 --enable-expert-parallel", {"tp_size": 2}, "tensor parallelism.*: --enable-expert-parallel"),
        ("--tp 8 --ep 8 --moe-a2a-backend deepep", {"tp_size": 8}, "tensor parallelism.*: --ep, --moe-a2a-backend"),
        ("--tp 8 --dp 8 --enable-dp-attention", {"tp_size": 8}, "tensor parallelism.*: --dp, --enable-dp-attention"),
        (
            "-dp 8 -ep --mm-encoder-tp-mode data --mm-processor-cache-type shm --enable-prefix-caching",
            {"tp_size": 8},
            "tensor parallelism.*: --data-parallel-size, --enable-expert-parallel.*in one way.*: --mm-encoder-tp-mode",
        ),
        ("--limit-mm-per-prompt image=0 audio=0 --disable_chunked_mm_input", {"language_model_only": True}, "one way"),
        ("--limit-mm-per-prompt.image 3 --skip-mm-profiling", {"max_images_per_prompt": 3}, "one way"),
        ("-O3 -cc.mode=3 --attention-backend FLASH_ATTN", {}, "FLASH_ATTN, --optimization-level, --compilation-config"),
        ("-tp 4 --distributed-executor-backend ray", {"tp_size": 4}, "without Ray"),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", {}, "as transformers does"),
        ("--no-enable-chunked-prefill --cuda-graph-bs 1 2 4", {}, "without effect.*--cuda-graph-bs"),
        ("--disable-radix-cache --enable-prefix-caching", {"disable_radix_cache": True}, "Overridden.*prefix-caching"),
    ],
)
def test_accepted_with_one_notice(line, expected, notice, caplog):
    assert settings_of(f"m {line}") == replace(PLAIN, **expected)
    (message,) = caplog.messages
    assert re.search(notice, message)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("-dp 2", "one server for each replica"),
        ("-dp 4 -tp 2 -ep", "--tp 8 alone"),
        ("-pp 2", "give --tp"),
        ("--hf-token s3cret", "set HF_TOKEN"),
        ("--ssl-keyfile-password s3cret", "proxy"),
        ("--api-kye s3cret s3cret", "did you mean --api-key"),
        ("--default-mm-loras a=b c=d", "merge the adapter"),
        ("--num-gpu-blocks-override 9", "--max-total-tokens"),
        ("--distributed-executor-backend external_launcher", "use --tp"),
        ("--headless", "--node-rank"),
        ("--generation-config folder", "--override-generation-config"),
        ("""-sc '{"method": "dflash"}'""", "use mtp, eagle"),
        ("""-sc '{"method": "mtp", "rejection_sample_method": "synthetic"}'""", "never change the output"),
        ("-sc {", "must be a JSON object"),
        ("-sc.method", "needs a value"),
        ("-sc {} -sc.method mtp", "both whole and by its keys"),
        ("--hf-overrides.a 1 --hf-overrides {}", "both whole and by its keys"),
        ("--structured-outputs-config.disable_any_whitespace true", "send a regex"),
        ("--max-model-len lots", "--context-length must be a whole number"),
        ("--max-model-len 1 2", "--context-length must be a whole number"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--enable-prefix-caching --no-enable-prefix-caching", "contradicts"),
        ("--no-port", "not a setting"),
        ("--api-key k ''", "non-empty"),
    ],
)
def test_refused_with_our_equivalent(line, remedy):
    with pytest.raises(aserve.StartError, match=remedy) as refusal:
        settings_of(f"m {line}")
    assert "s3cret" not in str(refusal.value)


def test_a_vllm_config_file_and_flags_that_override_it(tmp_path):
    (tmp_path / "config").write_text(
        "model: org/m\nasync-scheduling: true\nno-enable-prefix-caching: true\nmax-cudagraph-capture-size: 2048\n"
        "max-num-batched-tokens: 8192\napi-key: [a, b]\n"
        "speculative-config:\n  method: mtp\n  num_speculative_tokens: 2\n"
    )
    drafts = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2, "chunked_prefill_size": 8192}
    line, expected = f"--config {tmp_path / 'config'}", Settings(model="org/m", api_key=("a", "b"), **drafts)
    assert settings_of(line) == replace(expected, disable_radix_cache=True)
    line += " --enable-prefix-caching"
    assert settings_of(f"{line} --api-key c d") == replace(expected, api_key=("c", "d"))
    assert settings_of(f"{line} --api-key c org/other") == replace(expected, model="org/other", api_key="c")


def test_keywords_take_the_same_names():
    keywords = {"enable_prefix_caching": False, "max_model_len": "2K", "rope_scaling": YARN, "swap_space": 4}
    expected = {"disable_radix_cache": True, "context_length": 2048, "hf_overrides": {"rope_scaling": YARN}}
    assert make_settings({"model": "m", **keywords}) == replace(PLAIN, **expected)


async def test_a_server_with_several_names_and_keys_its_own_sampling_and_the_context_that_fits(scripted_folder):
    settings = {"served_model_name": ["a", "a:b"], "api_key": ["k1", "k2"], "max_model_len": "auto"}
    hot = {"override_generation_config": {"temperature": 1e4}, "max_total_tokens": 256}
    async with serving(scripted_folder, **settings, **hot) as client:

        async def ask(key, path, body=None):
            status, text = await client.send(path, body, headers={"Authorization": f"Bearer {key}"})
            return json.loads(text) if status == 200 else status

        assert await ask("k3", "/v1/models") == 401
        for key in ("k1", "k2"):
            cards = (await ask(key, "/v1/models"))["data"]
            assert [(card["id"], card["max_model_len"]) for card in cards] == [("a", 256), ("a:b", 256)]
        assert (await ask("k1", "/v1/models/a:b"))["id"] == "a:b"

        for own, is_story in (({}, False), ({"temperature": 0}, True)):
            reply = await ask("k1", "/v1/completions", {"model": "a:b", "prompt": "<story>", "seed": 0, **own})
            assert (reply["choices"][0]["text"] == STORY) == is_story

        stored = await ask("k1", "/v1/responses", {"input": "Hi", "max_output_tokens": 16})
        assert await ask("k1", f"/v1/responses/{stored['id']}") == stored
        assert await ask("k2", f"/v1/responses/{stored['id']}") == 404
