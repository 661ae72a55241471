"""What ranks agree on, what they refuse, and the plan for a cluster that is not there."""

import json
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from aserve.attention.choice import BackendChoice
from aserve.attention.flashinfer.backend import FlashInferBackend
from aserve.cli import main
from aserve.engine.distributed import agreement
from aserve.engine.distributed import follower as follower_module
from aserve.engine.distributed.connection import Connection
from aserve.engine.distributed.heartbeat import Ended
from aserve.engine.distributed.rendezvous import FollowerPeers, LeaderPeers
from aserve.engine.startup import start
from aserve.errors import EngineError, StartError
from aserve.settings.engine import EngineSettings
from bench.rank_share import R1
from tests.engine.distributed.cluster import Cluster, free_port
from tests.harness import assert_matches_oracle, random_prompts
from tests.models.checks import edit_config
from tests.tiny import save_tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny_model(folder)


def refusal(folder, ranks=2, changes=None, **settings):
    """As rank 0 gives it. The last follower must have failed too."""
    cluster = Cluster(folder, ranks, changes, device="cpu", **settings)
    with pytest.raises(StartError) as caught, cluster:
        pass
    assert any(follower.cause for follower in cluster.followers)
    return str(caught.value)


def test_nodes_with_other_settings(tiny):
    assert "--page-size: 16 on rank 0, but 32 on node 1" in refusal(tiny[0], changes={1: {"page_size": 32}})
    assert "--tp-size: 2 on rank 0, but 4 on node 1" in refusal(tiny[0], changes={1: {"tp_size": 4}})
    assert "Two nodes were started with --node-rank 1" in refusal(tiny[0], 4, {2: {"node_rank": 1}, 3: None})


def test_paths_may_differ_but_configs_may_not(tiny, tmp_path):
    copy = shutil.copytree(tiny[0], tmp_path / "copy")
    with Cluster(tiny[0], 2, {1: {"model": str(copy)}}, device="cpu") as cluster:
        assert_matches_oracle(tiny[1], *cluster.generate(random_prompts(5), 2))
    edit_config(copy, rms_norm_eps=0.5)
    assert "rms_norm_eps of the model's config" in refusal(tiny[0], changes={1: {"model": str(copy)}})


def test_a_follower_that_cannot_load_is_named_with_its_cause(tiny, tmp_path):
    shutil.copy(tiny[0] / "config.json", tmp_path)
    cause = refusal(tiny[0], changes={1: {"model": str(tmp_path)}})
    assert re.match(r"Rank 1 \(node 1\) cannot start: .* holds no weights", cause)


def test_nodes_that_never_arrive(tiny):
    assert "Nodes 1, 3 did not arrive within 1 s" in refusal(tiny[0], 4, {1: None, 3: None}, dist_timeout=1)
    settings = replace(Cluster(tiny[0], 2).settings, node_rank=1, dist_timeout=0.1)
    follower = FollowerPeers(settings, 1, lambda cause: None)
    follower.connect(("127.0.0.1", free_port()))
    assert follower.ended.wait(30)
    assert follower.cause.startswith("Node 0 did not arrive at 127.0.0.1:")


def test_a_rendezvous_port_in_use(tiny):
    cluster = Cluster(tiny[0], 2, {1: None})
    with socket.create_server(("127.0.0.1", cluster.port)), pytest.raises(StartError, match="already in use"), cluster:
        pass


def test_strangers_and_latecomers_do_no_harm(tiny):
    with Cluster(tiny[0], 2, device="cpu") as cluster:
        for words in (b"GET / HTTP/1.1\r\n\r\n", b'{"end": "bye"}\n', b"[]\n"):
            with socket.create_connection(cluster.settings.rendezvous, timeout=30) as stranger:
                stranger.sendall(words)
                assert stranger.recv(1) == b""
        late = FollowerPeers(cluster.followers[0].settings, 1, lambda cause: None)
        late.connect(cluster.settings.rendezvous)
        assert late.ended.wait(30)
        assert "Two nodes" in late.cause
        assert_matches_oracle(tiny[1], *cluster.generate(random_prompts(5), 2))


def test_the_smallest_pool_holds_for_all(tiny, monkeypatch):
    divide = start.divide_memory

    def less_for_rank_1(settings, plan, *sizes):
        return divide(replace(settings, max_total_tokens=64) if plan.tp_group.rank else settings, plan, *sizes)

    monkeypatch.setattr(start, "divide_memory", less_for_rank_1)
    with Cluster(tiny[0], 2, device="cpu") as cluster:
        assert cluster.info.max_total_tokens == 64


@pytest.mark.parametrize(("theirs", "common"), [(["triton", "triton"], "triton"), (["torch", "torch"], "torch")])
def test_one_ranks_fallback_holds_for_all(monkeypatch, theirs, common):
    """The other rank's back end comes first, and then what its self-check makes of Triton."""
    monkeypatch.setattr(agreement, "proven_backend", lambda choice, *_: choice)
    monkeypatch.setattr(agreement, "SelfCheck", lambda *_: None)
    ours, others = BackendChoice(FlashInferBackend, decodes="fa2"), iter(theirs)
    choice = agreement.common_backend(ours, None, None, lambda own: [own, [next(others), None, None]])
    assert choice.backend.name == common
    assert choice.note == "not flashinfer, because another rank cannot use it"


@pytest.mark.parametrize("cold", [[], [0], [1], [0, 1]])
def test_ranks_whose_kernel_caches_differ_ask_for_kernels_together(tiny, monkeypatch, cold):
    """Asking runs a model's collectives, so a rank that asked alone would wait for ever."""
    make_pool, asked = start.compiler_pool, []

    @contextmanager
    def compiler_pool(device):
        with make_pool(device) as pool:
            rank = 0 if threading.current_thread().name == "aserve-engine" else 1
            pool.has_missed_cache = rank in cold
            yield pool

    monkeypatch.setattr(start, "compiler_pool", compiler_pool)
    monkeypatch.setattr(start.ModelRunner, "request_kernels", lambda runner: asked.append(runner._plan.tp_group.rank))
    with Cluster(tiny[0], 2, device="cpu"):
        assert sorted(asked) == ([0, 1] if cold else [])


def test_a_step_that_never_ends_on_a_follower(tiny, monkeypatch):
    with Cluster(tiny[0], 2, device="cpu", watchdog_timeout=2) as cluster:
        (follower,) = cluster.followers
        monkeypatch.setattr(
            "aserve.engine.distributed.steps.receive", lambda *_: follower.ended.wait(60) and follower.check()
        )
        with pytest.raises(EngineError, match="one step has taken more than 2 s"):
            cluster.generate(random_prompts(5))
    assert "--watchdog-timeout" in follower.cause


def test_an_idle_cluster_outlasts_every_time_out(tiny, monkeypatch):
    monkeypatch.setattr("aserve.engine.distributed.collectives.GRACE_SECONDS", 0)
    with Cluster(tiny[0], 2, device="cpu", watchdog_timeout=2, dist_timeout=2) as cluster:
        time.sleep(4)
        assert_matches_oracle(tiny[1], *cluster.generate(random_prompts(5), 2))
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("hanging", "stage"), [("ProcessGroups.warm_up", "connecting"), ("Collectives.all_reduce", "warming up")]
)
def test_a_collective_that_hangs_ends_the_start(tiny, monkeypatch, hanging, stage):
    cluster = Cluster(tiny[0], 2, device="cpu", dist_timeout=2, watchdog_timeout=1)
    (follower,) = cluster.followers
    monkeypatch.setattr(
        f"aserve.engine.distributed.collectives.{hanging}", lambda *_: follower.ended.wait(60) and follower.check()
    )
    remedies = "NCCL_DEBUG.*NCCL_SOCKET_IFNAME.*NCCL_P2P_DISABLE"
    with pytest.raises(StartError, match=rf"hung for 2 s while {stage} \(--dist-timeout\).*{remedies}"), cluster:
        pass
    assert stage in follower.cause


def test_ranks_that_cannot_connect_name_the_remedies(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    assert re.search(r"cannot connect \(.*absent0.*NCCL_SOCKET_IFNAME", refusal(tiny[0]))


def test_ranks_may_take_longer_to_load_than_any_time_out(tiny, monkeypatch):
    load = start.load_model

    def slow_on_rank_1(checkpoint, options, *rest):
        time.sleep(4 * options.tp_group.rank)
        return load(checkpoint, options, *rest)

    monkeypatch.setattr(start, "load_model", slow_on_rank_1)
    with Cluster(tiny[0], 2, device="cpu", dist_timeout=2, watchdog_timeout=2) as cluster:
        assert_matches_oracle(tiny[1], *cluster.generate(random_prompts(5), 2))


def test_the_smallest_cards_limits_hold_for_all(tiny, monkeypatch):
    resolve = follower_module.resolve_plan
    monkeypatch.setattr(follower_module, "resolve_plan", lambda *arguments: resolve(*arguments).with_step_size(2, 16))
    with Cluster(tiny[0], 2, device="cpu") as cluster:
        assert (cluster.info.max_running_requests, cluster.info.plan["chunked_prefill_size"]) == (2, 16)
        for reply in cluster.generate(random_prompts(5, 40, 20), 2):
            assert_matches_oracle(tiny[1], reply)


def test_nodes_that_a_push_to_the_hub_has_parted(tiny, monkeypatch):
    cluster, opened = Cluster(tiny[0], 2, device="cpu"), follower_module.open_served_checkpoint
    cluster.thread._checkpoint = replace(cluster.thread._checkpoint, revision="aaa")
    monkeypatch.setattr(
        follower_module, "open_served_checkpoint", lambda settings: replace(opened(settings), revision="bbb")
    )
    with pytest.raises(StartError, match=r"different commits of the model \(aaa, bbb\); give --revision"), cluster:
        pass


@pytest.mark.parametrize("timeout", [1, 1e12])
def test_ranks_may_reach_an_exchange_far_apart(timeout):
    limits = {"watchdog_timeout": timeout, "dist_timeout": timeout}
    settings = EngineSettings(model="none", tp_size=2, nnodes=2, dist_init_addr=f"127.0.0.1:{free_port()}", **limits)
    leader = LeaderPeers(settings, lambda cause: None)
    follower = FollowerPeers(replace(settings, node_rank=1), 1, lambda cause: None)
    leader.listen(*settings.rendezvous)
    follower.connect(settings.rendezvous)
    with ThreadPoolExecutor(1) as pool:
        try:
            leader.wait_for_followers()
            early = pool.submit(follower.exchange, "early")
            time.sleep(2)
            assert leader.exchange("late") == early.result(30) == ["late", "early"]
        finally:
            leader.end(None)
            leader.stop_listening()
    assert follower.ended.wait(30)
    assert follower.cause is None


def test_a_frozen_leader_is_named_even_when_its_socket_is_full():
    settings = EngineSettings(model="none", tp_size=2, watchdog_timeout=0.5, dist_timeout=0.1)
    follower, (ours, silent) = FollowerPeers(settings, 1, lambda cause: None), socket.socketpair()
    with silent:
        follower.set_leader(Connection(ours), "127.0.0.1")
        with pytest.raises(Ended):
            follower.exchange("x" * (4 << 20))
    assert follower.cause == "Rank 0 is frozen: it has not answered for 0.5 s (--watchdog-timeout)."


def check(capsys, monkeypatch, *words):
    monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    status, printed = main(["check", *map(str, words)]), capsys.readouterr()
    return status, printed.out + printed.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--tp 3", "4 attention heads do not divide among 3 ranks; use one of 1, 2, 4."),
        ("--tp 3 --nnodes 2", "must divide by --nnodes 2"),
        ("--tp 2 --node-rank 1", "less than --nnodes 1"),
        ("--tp 2 --nnodes 2", "--dist-init-addr must be HOST:PORT"),
        ("--tp 2 --nnodes 2 --dist-init-addr 127.0.0.1", "--dist-init-addr must be HOST:PORT"),
    ],
)
def test_flags_that_do_not_fit(tiny, line, cause, capsys, monkeypatch):
    status, printed = check(capsys, monkeypatch, tiny[0], *line.split())
    assert status == 1
    assert cause in printed


BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("stored", [None, BLOCK_FP8])
def test_the_plan_for_r1_at_16_ranks(tmp_path, stored, capsys, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({**R1, "quantization_config": stored}))
    flags = [] if stored else ["--quantization", "w8a8_int8", "--enable-flashinfer-mla"]
    status, printed = check(capsys, monkeypatch, tmp_path, "--tp", 16, *flags)
    assert status == 0, printed
    gigabytes = float(re.search(r"Model: ([\d.]+) GiB", printed)[1]) * 2**30 / 1e9
    assert 43.1 < gigabytes < 44.1  # The codes alone take 43.1 GB; the rest is scales and what stays in 16 bits.
    assert f"{61 * 576 * 2 / 1024:g} KiB of KV for each token" in printed
    assert "8 heads over a latent of 512+64" in printed
    assert re.search(r"KV pool of \d{6} tokens", printed)


def test_ranks_may_not_split_an_fp8_block(tmp_path, capsys, monkeypatch):
    config = {**R1, "quantization_config": BLOCK_FP8, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, printed = check(capsys, monkeypatch, tmp_path, "--tp", 32)
    assert status == 1
    assert "down_proj.weight split its FP8 blocks of 128; use one of 1, 2, 4, 8, 16." in printed
