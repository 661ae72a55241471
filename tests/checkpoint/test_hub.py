"""Models from a hub on the loopback interface, through the hub's own client, and names that lead to no model."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import snapshot_download

import aserve
from aserve.checkpoint.tensors import stored_tensors
from aserve.cli import main
from aserve.errors import StartError
from aserve.models.registry import open_checkpoint
from tests.api.models import save_scripted_model

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        commit = FIRST if FIRST in path else self.server.head
        if "org/absent" in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "typo" in path:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40}
                for file in folder.iterdir()
            ]
            return self.answer(200, json.dumps(files).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            return self.answer(200, json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}).encode())
        if "org/gated" in path:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        name = path.rpartition("/")[2]
        self.server.fetched.add((commit, name))
        content = (folder / name).read_bytes()
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    save_scripted_model(folder := tmp_path_factory.mktemp("scripted"))
    return folder


@pytest.fixture
def hub(scripted, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.head, server.fetched = shutil.copytree(scripted, tmp_path / "remote"), FIRST, set()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr("aserve.checkpoint.folder.snapshot_download", partial(snapshot_download, **local))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("logging.basicConfig", lambda **arguments: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_push_during_the_start_does_not_mix_two_commits(hub):
    checkpoint = open_checkpoint("org/model")
    hub.head = SECOND
    assert stored_tensors(checkpoint, "auto")
    assert (FIRST, "model.safetensors") in hub.fetched
    assert {commit for commit, _ in hub.fetched} == {FIRST}


async def test_neither_check_nor_a_start_that_must_fail_downloads_weights(hub, capsys):
    assert main(["check", "org/model", "--device=cpu"]) == 0
    assert "not downloaded, so they were not checked" in capsys.readouterr().out
    with pytest.raises(StartError, match="not valid Jinja"):
        await aserve.Engine("org/model", device="cpu", chat_template="{% if %}").start()
    assert (FIRST, "model.safetensors") not in hub.fetched


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("org/gated", None, "is gated; accept its terms .* HF_TOKEN"),
        ("org/absent", None, "neither a folder nor a model on the hub; if it is private, set HF_TOKEN"),
        ("org/model", "typo", "has no revision 'typo'"),
        ("org/model-GGUF:Q4_K_M", None, "in the GGUF format"),
    ],
)
def test_what_the_hub_withholds_is_explained(hub, name, revision, cause):
    with pytest.raises(StartError, match=cause):
        open_checkpoint(name, revision)


@pytest.mark.parametrize(
    ("file", "named", "cause"),
    [("m.gguf", "m.gguf", "GGUF format"), ("m.gguf", "", "GGUF format"), ("params.json", "", "format of transformers")],
)
def test_another_format_is_named(tmp_path, file, named, cause):
    (tmp_path / file).write_text("{}")
    with pytest.raises(StartError, match=cause):
        open_checkpoint(str(tmp_path / named))
