"""Weight updates, pauses and released memory, as a trainer drives them."""

import asyncio
import datetime
import json
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from aiohttp.test_utils import unused_port
from safetensors.torch import load_file

import aserve
from aserve.layers.weights import Weights
from tests.api.serving import serving
from tests.harness import random_prompts
from tests.images.models import noise, save_vision_model, user
from tests.models.checks import HTTP_SETTINGS
from tests.models.packed import PACKED, pack_checkpoint
from tests.models.quantized import save_wide_model
from tests.tiny import DEVICE, FAMILIES, save_tiny_model
from tests.training.adapters import GREEDY, assert_completes, assert_runs, assert_scores, save_adapter

SETTINGS = {**HTTP_SETTINGS, "dtype": "float32"}
OPEN = {**SETTINGS, "allow_admin_without_key": True}
PROMPT, SHORT = random_prompts(70, 3)
NORM = "model.norm.weight"
LONG = 2000  # Tokens of a request that outlasts whatever a test does meanwhile.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    long = {"max_position_embeddings": 2048}
    return folder, save_tiny_model(folder / "old", **long), save_tiny_model(folder / "new", seed=1, **long)


async def generate(client, model, prompt=PROMPT, tokens=4):
    """Returns the weights' version."""
    params = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    reply = await client.json("/generate", {"input_ids": prompt, "sampling_params": params, "return_logprob": True})
    meta = reply["meta_info"]
    assert_scores(model, prompt, reply["output_ids"], [entry[0] for entry in meta["output_token_logprobs"]])
    return meta["weight_version"]


async def begun(engine, tokens=80):
    """A task for the logprobs of a request that has had its first token."""
    stream = engine.stream(SHORT, **GREEDY, max_tokens=tokens)
    first = await anext(stream)

    async def rest():
        parts = [first] + [part async for part in stream]
        return [entry for part in parts for entry in part.logprobs], parts[-1].finish_reason

    return asyncio.create_task(rest())


async def assert_undisturbed(running, engine, model):
    """A later request is served while the long one still runs."""
    await assert_runs(engine, model, SHORT, max_tokens=1)
    assert not running.done()


def assert_whole(model, result):
    scores, reason = result
    assert reason == "length"
    assert_scores(model, SHORT, [one.token_id for one in scores], [one.logprob for one in scores])


@pytest.mark.parametrize(
    ("family", "model_impl"), [*((name, "native") for name in FAMILIES), ("llama", "transformers")]
)
async def test_a_trainers_parameters_one_at_a_time_and_a_sleep(tmp_path, family, model_impl):
    old, new = save_tiny_model(tmp_path / "old", family), save_tiny_model(tmp_path / "new", family, seed=1)
    async with aserve.Engine(tmp_path / "old", **SETTINGS, model_impl=model_impl) as engine:
        await assert_runs(engine, old, PROMPT)
        for name, tensor in new.state_dict().items():
            await engine.update_weights({f"module.{name}": tensor})
        await engine.release_memory_occupation()
        await engine.resume_memory_occupation()
        await assert_runs(engine, new, PROMPT)


@pytest.mark.parametrize("format", ["fp8", "w8a8_int8", "awq", "gptq act-order"])
async def test_a_quantized_model_after_an_update_and_a_sleep_is_as_if_started_anew(tmp_path, format):
    """Packed tensors come with their scales, and float ones are rounded."""
    old, new = tmp_path / "old", tmp_path / "new"
    for seed, folder in enumerate((old, new)):
        save_wide_model(folder, seed=seed)
        if format in PACKED:
            pack_checkpoint(folder, PACKED[format])
    settings = SETTINGS | ({} if format in PACKED else {"quantization": format})

    async def scores(engine):
        return (await engine.generate(PROMPT, **GREEDY, max_tokens=3)).logprobs

    async with aserve.Engine(new, **settings) as engine:
        expected = await scores(engine)
    async with aserve.Engine(old, **settings) as engine:
        assert await scores(engine) != expected
        await engine.update_weights(load_file(new / "model.safetensors"))
        await engine.release_memory_occupation()
        await engine.resume_memory_occupation()
        assert await scores(engine) == expected


@pytest.mark.parametrize("sees", [True, False])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "idefics3"])
async def test_a_vision_models_parameters_and_a_sleep(tmp_path, family, sees):
    old, new = save_vision_model(tmp_path / "old", family), save_vision_model(tmp_path / "new", family, seed=1)
    chat = user("See", noise(60, 42)) if sees else user("Only text.")
    settings = {"device": DEVICE, "dtype": "float32", "max_total_tokens": 4096, "language_model_only": not sees}
    async with aserve.Engine(old.folder, **settings) as engine:
        old.check(await engine.chat(chat[0], **GREEDY, max_tokens=3), *chat)
        await engine.update_weights(new.model.named_parameters())
        new.check(await engine.chat(chat[0], **GREEDY, max_tokens=3), *chat)
        for name, tensor in old.model.state_dict().items():
            await engine.update_weights({name: tensor})
        await engine.update_weights({"model.audio_tower.norm.weight": torch.ones(1)})
        with pytest.raises(aserve.RequestError, match="has no place"):
            await engine.update_weights({"model.langauge_model.norm.weight": torch.ones(64)})
        await engine.release_memory_occupation()
        await engine.resume_memory_occupation()
        old.check(await engine.chat(chat[0], **GREEDY, max_tokens=3), *chat)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
async def test_a_head_never_overwrites_a_tied_embedding(tmp_path, model_impl):
    old, new = (save_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    untied = {"lm_head.weight": new.lm_head.weight}
    async with aserve.Engine(tmp_path / "0", **SETTINGS, model_impl=model_impl) as engine:
        with pytest.raises(aserve.RequestError, match="ties the two"):
            await engine.update_weights(old.state_dict() | untied)
        await engine.update_weights(untied)
        await assert_runs(engine, old, PROMPT)
        for model, order in ((new, reversed), (old, iter)):
            for name, tensor in order(model.state_dict().items()):
                await engine.update_weights({name: tensor})
            await assert_runs(engine, model, PROMPT)


async def test_a_bucket_of_tensors_that_do_not_run_is_skipped(saved):
    folder, old, _ = saved
    async with serving(folder / "old", **SETTINGS) as client:
        await client.engine.update_weights({"mtp.norm.weight": torch.ones(1)}, weight_version="1")
        assert await generate(client, old) == "1"


async def test_a_refused_update_changes_nothing(saved):
    folder, old, new = saved
    tensors = dict(new.named_parameters())
    faults = {
        "holds model.nothing": {"model.nothing": tensors[NORM]},
        "holds visual": {"visual.norm.weight": tensors[NORM]},
        r"shape \[5\]": {NORM: tensors[NORM][:5]},
        "NaN": {NORM: tensors[NORM] * torch.nan},
        "too much for float32": {NORM: tensors[NORM].double() * 1e300},
        "whole, dense tensor": {NORM: tensors[NORM].to("meta")},
    }
    async with aserve.Engine(folder / "old", **SETTINGS) as engine:
        for cause, fault in faults.items():
            with pytest.raises(aserve.RequestError, match=cause):
                await engine.update_weights(tensors | fault)
        with pytest.raises(aserve.RequestError, match="pairs of a name and a tensor"):
            await engine.update_weights(new.parameters())
        await assert_runs(engine, old, PROMPT)


@pytest.mark.parametrize("settings", [{}, {"tp": 2, "device": "cpu"}], ids=str)
async def test_a_refused_update_neither_aborts_nor_holds_requests(saved, settings):
    folder, old, new = saved
    async with aserve.Engine(folder / "old", **SETTINGS | settings) as engine:
        running = await begun(engine, LONG)
        for abort in (False, True):
            for fault in ({"typo": torch.ones(1)}, {NORM: torch.ones(5)}, {NORM: new.model.norm.weight * torch.nan}):
                with pytest.raises(aserve.RequestError, match=next(iter(fault))):
                    await engine.update_weights(fault, abort_all_requests=abort)
            with pytest.raises(aserve.RequestError, match=r"config\.json"):
                await engine.update_weights_from_disk(folder, abort_all_requests=abort)
        await assert_undisturbed(running, engine, old)
        await engine.update_weights(old.named_parameters(), abort_all_requests=True)
        assert (await running)[1] == "abort"
        running = await begun(engine)
        await engine.update_weights(new.named_parameters())
        assert_whole(old, await running)
        await assert_runs(engine, new, PROMPT)


@pytest.mark.parametrize("settings", [{}, {"max_total_tokens": 256}])
async def test_an_update_waits_for_running_requests_and_later_ones_wait_for_it(saved, settings):
    """In the small pool, requests are retracted on the way."""
    folder, old, new = saved
    async with aserve.Engine(folder / "old", **SETTINGS | settings) as engine:
        running = await asyncio.gather(*(begun(engine, 200) for _ in range(2)))
        update = asyncio.create_task(engine.update_weights(new.named_parameters()))
        await asyncio.sleep(0)
        await assert_runs(engine, new, SHORT)
        assert update.done()
        for result in await asyncio.gather(*running):
            assert_whole(old, result)

        endless = await begun(engine, 250)
        await engine.update_weights_from_disk(folder / "old", abort_all_requests=True)
        assert (await endless)[1] == "abort"
        await assert_runs(engine, old, PROMPT)


async def test_a_cancelled_update_is_withdrawn(saved):
    folder, old, new = saved
    async with aserve.Engine(folder / "old", **SETTINGS) as engine:
        running = await begun(engine, LONG)
        update = asyncio.create_task(engine.update_weights(new.named_parameters()))
        await asyncio.sleep(0)
        await engine.continue_generation()  # Controls are answered in order, so the update now waits in the engine.
        update.cancel()
        await assert_undisturbed(running, engine, old)
        assert_whole(old, await running)
        await assert_runs(engine, old, PROMPT)


@pytest.mark.parametrize("repair", ["tensors", "buckets", "disk"])
@pytest.mark.parametrize("failed", ["tensors", "disk"])
async def test_requests_wait_while_the_weights_are_partly_written(saved, monkeypatch, failed, repair):
    folder, _, new = saved

    async def update(source, **options):
        if source == "disk":
            await client.engine.update_weights_from_disk(folder / "new", **options)
        elif source == "tensors":
            await client.engine.update_weights(new.named_parameters(), **options)
        else:
            for name, tensor in new.named_parameters(prefix="module"):
                await client.engine.update_weights({name: tensor}, **options)

    async with serving(folder / "old", **SETTINGS) as client:
        with monkeypatch.context() as patch, pytest.raises(aserve.RequestError, match="mid-update"):
            patch.setattr(Weights, "finalize", Mock(side_effect=torch.OutOfMemoryError))
            await update(failed)
        await client.engine.update_weights({NORM: new.model.norm.weight})
        held = asyncio.create_task(generate(client, new))
        assert not (await asyncio.wait([held], timeout=0.1))[0]
        await update(repair, weight_version=0)
        assert await held == "0"


@pytest.mark.parametrize("stored_as", ["awq", "separate experts"])
async def test_a_checkpoints_own_tensors_repair_its_failed_update(tmp_path, monkeypatch, stored_as):
    if stored_as == "awq":
        save_wide_model(tmp_path)
        pack_checkpoint(tmp_path, PACKED["awq"])
    else:
        save_tiny_model(tmp_path, "qwen3_moe")
    async with aserve.Engine(tmp_path, **SETTINGS) as engine:
        expected = await engine.generate(PROMPT, **GREEDY, max_tokens=3)
        with monkeypatch.context() as patch, pytest.raises(aserve.RequestError, match="mid-update"):
            patch.setattr(Weights, "finalize", Mock(side_effect=torch.OutOfMemoryError))
            await engine.update_weights_from_disk(tmp_path)
        await engine.update_weights(load_file(tmp_path / "model.safetensors"))
        assert (await engine.generate(PROMPT, **GREEDY, max_tokens=3)).logprobs == expected.logprobs


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
async def test_pause(saved, mode):
    folder, old, _ = saved
    async with aserve.Engine(folder / "old", **SETTINGS) as engine:
        running = await begun(engine, 250)
        await engine.pause_generation(mode)
        later = asyncio.create_task(assert_runs(engine, old, PROMPT))
        assert not (await asyncio.wait([later], timeout=0.1))[0]
        assert await engine.flush_cache() == (mode != "in_place")
        await engine.update_weights(old.named_parameters())
        if mode == "in_place":
            with pytest.raises(aserve.RequestError, match="Requests are running"):
                await engine.release_memory_occupation()
        else:
            await engine.release_memory_occupation()
            await engine.resume_memory_occupation()
        assert running.done() == (mode == "abort")
        await engine.continue_generation()
        await later
        if mode == "abort":
            assert (await running)[1] == "abort"
        else:
            assert_whole(old, await running)


@pytest.mark.parametrize("settings", [{}, {"tp": 2, "device": "cpu"}, {"speculative_algorithm": "STANDALONE"}], ids=str)
async def test_sharing_a_device_with_a_trainer(saved, tmp_path, settings):
    """Weights come back first and are updated, and requests are held until the rest is back."""
    folder, old, new = saved
    adapted = save_adapter(tmp_path, new)
    if "speculative_algorithm" in settings:
        settings = {**settings, "speculative_draft_model_path": folder / "new", "disable_speculative_backoff": True}
    async with aserve.Engine(folder / "old", **SETTINGS | settings, lora_paths=f"one={tmp_path}") as engine:
        await assert_runs(engine, old, PROMPT)
        await engine.generate(PROMPT, max_tokens=1, lora_path="one")
        for _ in range(2):
            await engine.release_memory_occupation()
        with pytest.raises(aserve.RequestError, match="resume it first"):
            await engine.update_weights(new.named_parameters())
        held = asyncio.create_task(engine.generate(PROMPT, **GREEDY, max_tokens=4))
        await engine.resume_memory_occupation(["weights"])
        await engine.update_weights(new.named_parameters())
        await engine.resume_memory_occupation(["kv_cache"])
        assert not (await asyncio.wait([held], timeout=0.1))[0]
        for _ in range(2):
            await engine.resume_memory_occupation()
        assert_completes(new, PROMPT, await held)
        await assert_runs(engine, adapted, PROMPT, "one")


@pytest.mark.gpu
async def test_a_release_returns_the_memory(saved):
    folder, old, _ = saved
    before = torch.cuda.memory_reserved()
    async with aserve.Engine(
        folder / "old", **SETTINGS | {"max_total_tokens": 1 << 22, "page_size": 256, "max_running_requests": 4096}
    ) as engine:
        held = torch.cuda.memory_reserved() - before
        await engine.release_memory_occupation()
        assert torch.cuda.memory_reserved() - before < held / 10
        await engine.resume_memory_occupation()
        await assert_runs(engine, old, PROMPT)


async def test_the_routes_of_a_training_step(saved):
    folder, old, new = saved
    async with serving(folder / "old", **OPEN) as client:
        assert await generate(client, old) == "default"
        assert (await client.json("/pause_generation", {}))["status"] == "ok"
        assert await client.status("/flush_cache") == 200
        assert await client.send("/release_memory_occupation", method="POST") == (200, "null")
        assert await client.status("/health") == 200
        assert await client.json("/resume_memory_occupation", {"tags": ["weights", "kv_cache", "cuda_graph"]}) is None
        update = {"model_path": str(folder / "new"), "weight_version": "2"}
        assert (await client.json("/update_weights_from_disk", update))["success"]
        await client.json("/continue_generation", {})
        assert await generate(client, new) == "2"
        assert (await client.json("/model_info")).items() >= update.items()

        for path, body, cause in [
            ("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "3"}, "config.json"),
            ("/update_weights_from_disk", {**update, "weight_version": True}, "weight_version"),
            ("/update_weights_from_disk", {}, "needs model_path"),
            ("/update_weights_from_tensor", {"serialized_named_tensors": ["gAQu"]}, "pickles"),
            ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["int8"], "shapes": [[1]]}, "no group"),
            ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["Tensor"], "shapes": [[1]]}, "dtypes"),
            ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["int8"], "shapes": [[-1]]}, "shapes"),
            ("/pause_generation", {"mode": "later"}, "mode must be"),
            ("/release_memory_occupation", {"tags": ["all"]}, "tags must be"),
        ]:
            status, text = await client.send(path, body)
            assert (status, json.loads(text)["success"]) == (400, False)
            assert cause in json.loads(text)["message"]
        assert await generate(client, new) == "2"
        await client.json("/update_weights_from_disk", {**update, "weight_version": 0})
        assert await generate(client, new) == "0"


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, [403, 403, 403]),
        ({"api_key": "user"}, [403, 403, 403]),
        ({"api_key": "user", "admin_api_key": "admin"}, [401, 401, 200]),
        ({"api_key": "user", "allow_admin_without_key": True}, [401, 200, 401]),
    ],
)
async def test_who_may_change_the_server(saved, settings, statuses):
    async with serving(saved[0] / "old", **SETTINGS, **settings) as client:
        for key, status in zip(["", "user", "admin"], statuses, strict=True):
            assert await client.status("/continue_generation", {}, headers={"X-Api-Key": key}) == status
        for path in ("/v1/load_lora_adapter", "/update_weights_from_disk", "/release_memory_occupation"):
            assert await client.status(path, {}) == statuses[0]


def trainers_group(port, world_size, name):
    """As RL frameworks make a second group, beside their default one."""
    timeout = datetime.timedelta(seconds=60)
    store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", port, world_size, is_master=True, timeout=timeout))
    make = dist.distributed_c10d._new_process_group_helper
    return make(world_size, 0, [], dist.Backend("gloo"), store, group_name=name, timeout=timeout)[0]


@pytest.mark.parametrize("ranks", [1, 2])
async def test_broadcasts_from_a_trainer(saved, ranks, monkeypatch):
    folder, old, new = saved
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    port, name = unused_port(), f"trainer{ranks}"
    join = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 1 + ranks}

    async def send(tensors, **fields):
        body = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype) for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        broadcasts = asyncio.to_thread(
            lambda: [group.broadcast([one], dist.BroadcastOptions()).wait() for one in tensors.values()]
        )
        reply = client.send("/update_weights_from_distributed", {**body, "group_name": name, **fields})
        return (await asyncio.gather(reply, broadcasts))[0]

    async with serving(folder / "old", **OPEN | {"device": DEVICE if ranks == 1 else "cpu"}, tp=ranks) as client:
        joining = asyncio.create_task(
            client.json("/init_weights_update_group", {**join, "group_name": name, "backend": "gloo"})
        )
        await generate(client, old)  # While the trainer is awaited.
        group = await asyncio.to_thread(trainers_group, port, 1 + ranks, name)
        assert (await joining)["success"]

        tensors = new.state_dict()
        running = await begun(client.engine, LONG)
        for abort in (False, True):
            status, text = await send({**tensors, NORM: tensors[NORM][:5].clone()}, abort_all_requests=abort)
            assert (status, "has the shape [5]" in text) == (400, True)
        await generate(client, old)
        assert not running.done()
        assert (await send(old.state_dict(), abort_all_requests=True))[0] == 200
        assert (await running)[1] == "abort"
        running = await begun(client.engine, 250)
        for bucket in (list(tensors)[:5], list(tensors)[5:]):
            assert (await send({key: tensors[key] for key in bucket}, weight_version="7"))[0] == 200
        assert_whole(old, await running)
        assert await generate(client, new) == "7"
        assert (await client.json("/destroy_weights_update_group", {"group_name": name}))["success"]
