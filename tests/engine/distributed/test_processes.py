"""Real launches: the R1 command line on two nodes, and ranks that are delayed, frozen or killed."""

import asyncio
import contextlib
import os
import signal

import pytest
import torch

import aserve
from tests.api.models import save_tokenizer
from tests.api.serving import Client
from tests.engine.distributed.cluster import children, cpu_seconds, free_port, launched, rounding_by_rank
from tests.engine.speculation.pairs import make_pair
from tests.harness import random_prompts
from tests.models.quantized import LAYOUTS, quantize_checkpoint, simulate
from tests.tiny import oracle_logprobs, save_tiny_model

R1_LINE = (
    "--model {model} --trust-remote --host 127.0.0.1 --port 0 --enable-flashinfer-mla --speculative-algo EAGLE "
    "--speculative-draft {draft} --speculative-num-steps 3 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 4 --enable-torch-compile --torch-compile-max-bs 4 --quantization w8a8_int8 "
    "--tp 2 --dist-init-addr 127.0.0.1:{port} --nnodes 2 --node-rank {node}"
)
LONG = {"input_ids": [5], "stream": True, "sampling_params": {"max_new_tokens": 30_000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder, max_position_embeddings=32768)
    return folder


def node_words(folder, port, node):
    line = f"--skip-tokenizer-init --port 0 --tp 2 --nnodes 2 --dist-init-addr 127.0.0.1:{port} --node-rank {node}"
    return [folder, *line.split(), "--max-total-tokens", 32768]


@contextlib.asynccontextmanager
async def two_nodes(folder, *flags):
    """Yields them once both are ready."""
    port = free_port()
    lines = [[*node_words(folder, port, node), *flags] for node in (0, 1)]
    async with launched(*lines[0]) as first, launched(*lines[1]) as second:
        await first.url()
        await second.url()
        yield first, second


async def generate(client, prompt, count):
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    return await client.json("/generate", {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True})


async def test_the_r1_launch_line_on_two_nodes(tmp_path):
    pair, layout, draft = make_pair(tmp_path, "EAGLE", "deepseek_v3"), LAYOUTS["channel int8"], tmp_path / "draft"
    model = simulate(pair.model, quantize_checkpoint(pair.folder, layout), layout)
    save_tokenizer(pair.folder)
    (draft / "nextn_layer_parameters.safetensors").rename(draft / "model.safetensors")
    (draft / "model.safetensors.index.json").unlink()
    quantize_checkpoint(draft, layout, skipped=r".*eh_proj")
    port = free_port()
    lines = [R1_LINE.format(model=pair.folder, draft=draft, port=port, node=node).split() for node in (0, 1)]
    async with launched(*lines[1]) as second, launched(*lines[0]) as first:
        async with Client(await first.url()) as client, Client(await second.url()) as follower:
            prompts = random_prompts(3, 11, 40)
            replies = await asyncio.gather(*(generate(client, prompt, 12) for prompt in prompts))
            assert await follower.status("/health") == 200
            assert "only node 0" in await follower.refusal("/generate", {}, status=404)
        first.process.terminate()
        assert (await first.status(), await second.status()) == (0, 0), first.log + second.log

    assert "Compiled 2 graph(s)" in first.log
    assert "NEXTN" in first.log
    assert sum(reply["meta_info"]["spec_verify_ct"] for reply in replies) < 3 * 11  # Drafts were accepted.
    errors = []
    for prompt, reply in zip(prompts, replies, strict=True):
        with rounding_by_rank(2, (48, 112)):
            expected = oracle_logprobs(model, prompt + reply["output_ids"])[len(prompt) - 1 : -1]
        assert expected.argmax(1).tolist() == reply["output_ids"]
        logprobs = torch.tensor([score[0] for score in reply["meta_info"]["output_token_logprobs"]])
        errors.append((logprobs - expected.amax(1)).abs())
    assert torch.cat(errors).median() < 1e-4
    assert torch.cat(errors).max() < 0.1  # A value between two codes may round either way.


async def signal_rank_1(tiny, number, *flags):
    """While a request streams. Returns the rest of the stream and that node's log, once both nodes have failed."""
    async with two_nodes(tiny, *flags) as (first, second):
        async with Client(await first.url()) as client:
            stream = await client.open_stream(LONG, "/generate")
            os.kill(*second.ranks(), number)
            rest = (await stream.read()).decode()
        assert (await first.status(), await second.status()) == (1, 1)
    return rest, second.log


async def test_a_killed_rank_ends_both_nodes(tiny):
    rest, log = await signal_rank_1(tiny, signal.SIGKILL)
    assert "Rank 1 (node 1) has died" in rest
    assert "Rank 1 (node 1) has died" in log.splitlines()[-1]


async def test_a_frozen_rank_ends_both_nodes_although_it_is_the_only_one_of_its_own(tiny):
    rest, log = await signal_rank_1(tiny, signal.SIGSTOP, "--watchdog-timeout", 5)
    assert "--watchdog-timeout" in rest
    assert "Rank 1 (node 1) is frozen" in log


async def test_a_late_node_0_calls_a_rank_frozen_although_its_own_node_has_killed_it(tiny):
    async with two_nodes(tiny, "--watchdog-timeout", 5) as (first, second):
        await asyncio.sleep(1)  # For the rank to tell node 0 that it is ready.
        os.kill(*second.ranks(), signal.SIGSTOP)
        await asyncio.sleep(2)  # For node 0 to read the last heartbeat.
        first.process.send_signal(signal.SIGSTOP)
        assert await second.status() == 1
        first.process.send_signal(signal.SIGCONT)
        assert await first.status() == 1
    assert "Rank 1 (node 1) is frozen" in first.log.splitlines()[-1]


async def test_a_node_that_is_stopped_first_fails_node_0(tiny):
    async with two_nodes(tiny, "--shutdown-timeout", 0) as (first, second):
        second.process.terminate()
        assert (await first.status(), await second.status()) == (1, 0), first.log + second.log
    assert "Rank 1 (node 1) has died" in first.log.splitlines()[-1]
    assert "frame #" not in first.log + second.log  # No C++ stack trace.


async def test_an_embedded_engine_with_a_delayed_and_then_a_frozen_rank(tiny):
    settings = {"device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 4096, "watchdog_timeout": 5}
    options = {"max_tokens": 20, "temperature": 0.8, "seed": 1, "ignore_eos": True}
    async with aserve.Engine(tiny, **settings) as alone:
        expected = (await alone.generate([5, 6], **options)).token_ids
    async with aserve.Engine(tiny, tp=2, **settings) as engine:
        (rank,) = children(os.getpid())
        before = cpu_seconds(rank)
        await asyncio.sleep(2)
        assert cpu_seconds(rank) - before < 0.2

        os.kill(rank, signal.SIGSTOP)
        delayed = asyncio.create_task(engine.generate([5, 6], **options))
        await asyncio.sleep(1)
        assert not delayed.done()
        os.kill(rank, signal.SIGCONT)
        assert (await delayed).token_ids == expected

        os.kill(rank, signal.SIGSTOP)
        with pytest.raises(aserve.EngineError, match="--watchdog-timeout"):
            await engine.generate([5, 6], **options)
    assert not children(os.getpid())


async def test_a_rank_that_dies_while_idle(tiny):
    async with aserve.Engine(tiny, tp=2, device="cpu", skip_tokenizer_init=True, max_total_tokens=64) as engine:
        os.kill(*children(os.getpid()), signal.SIGKILL)
        with pytest.raises(aserve.EngineError, match="Rank 1 has died"):
            await asyncio.wait_for(engine.wait_closed(), 30)


@pytest.mark.parametrize("parent", ["rank 0", "another node"])
async def test_no_rank_outlives_a_parent_that_is_killed_while_starting(tiny, parent):
    """The rank is stopped first, so it cannot notice by itself, as in a long read or a hung driver."""
    alone = [tiny, "--skip-tokenizer-init", "--port", 0, "--tp", 2]
    async with launched(*(alone if parent == "rank 0" else node_words(tiny, free_port(), 1))) as node:
        await node.until(node.ranks)
        (rank,) = node.ranks()
        await node.until(lambda: cpu_seconds(rank) > 0.5)
        os.kill(rank, signal.SIGSTOP)
        node.process.kill()
        assert await node.status() == -signal.SIGKILL


async def test_a_follower_node_is_unhealthy_while_it_waits_and_then_names_node_0(tiny):
    port = free_port()
    async with launched(*node_words(tiny, free_port(), 1), "--port", port, "--dist-timeout", 2) as node:
        await node.until(lambda: "Joining" in node.log)
        async with Client(f"http://127.0.0.1:{port}") as client:
            assert await client.status("/health") == 503
        assert await node.status() == 1
    assert "aserve: Node 0 did not arrive at 127.0.0.1:" in node.log
