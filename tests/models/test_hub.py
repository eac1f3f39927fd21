"""The real Hugging Face client, against a server on the loopback interface."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest

from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.bundles import manifest
from tests.models.writers import write_gguf
from tests.tiny import SMOL, write_checkpoint

MODEL = "owner/tiny"
FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        commit = self.server.branches.get(revision, revision)
        path = self.server.commits.get(commit, self.server.folder / "nothing") / name
        status = self.server.statuses.get(path.name, 200 if path.is_file() else 404)
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET" and content:
            self.server.sent.append(path.name)
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.statuses, server.sent = write_checkpoint(tmp_path / "served", shards=4), {}, []
    server.branches, server.commits = {"main": FIRST, "v1": FIRST}, {FIRST: server.folder}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", huggingface_hub.HfApi(endpoint, token=False).list_repo_files
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_shards_of_a_layer_are_downloaded(hub):
    checkpoint = open_checkpoint(MODEL)
    assert hub.sent == ["config.json"]
    Reference(checkpoint).layer(2, [np.ones((3, 64), np.float32)])
    assert sorted(name for name in hub.sent if name.endswith(".safetensors")) == [
        "model-00002-of-00004.safetensors",
        "model-00003-of-00004.safetensors",
    ]
    assert (checkpoint.name, checkpoint.source.model) == ("tiny", MODEL)


def test_what_is_cached_works_offline(hub, monkeypatch):
    (hub.folder / "generation_config.json").unlink()
    online = open_checkpoint(MODEL)
    expected = online.fingerprint(["head.weight"]), online.tokenizer().chat
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline = open_checkpoint(MODEL)
    assert (offline.fingerprint(["head.weight"]), offline.tokenizer().chat) == expected
    with pytest.raises(SparkportError, match=r"Cannot download model-00004.*--model FOLDER"):
        offline.require(["final_norm.weight"])


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("config.json", 403, r"refused \(HTTP 403\).*--model FOLDER"),
        ("config.json", 404, r"no such file or model.*--model FOLDER"),
        ("model-00004-of-00004.safetensors", 403, "Cannot download model-00004.*refused"),
        ("model-00004-of-00004.safetensors", 404, "shard model-00004-of-00004.safetensors is missing"),
    ],
)
def test_a_failed_download_says_why(hub, name, status, cause):
    hub.statuses[name] = status
    with pytest.raises(SparkportError, match=cause):
        open_checkpoint(MODEL).require(["final_norm.weight"])


def test_a_gguf_file_in_a_repository(hub):
    write_gguf(hub.folder, hub.folder / "tiny.gguf")
    assert open_checkpoint(f"{MODEL}/tiny.gguf").spec == open_checkpoint(hub.folder).spec
    assert hub.sent == ["tiny.gguf"]


def test_a_later_upload_does_not_orphan_a_bundle(hub, cli, make, checkpoint, tmp_path):
    layer = ("--layers", "0:1", "--context", 8)
    first = make("export", "--model", MODEL, *layer)
    hub.branches["main"], hub.commits[SECOND] = SECOND, write_checkpoint(tmp_path / "later", seed=1)
    shutil.rmtree(tmp_path / "cache")
    later, tagged = (make("export", "--model", MODEL, "--revision", name, *layer) for name in ("main", "v1"))
    assert [manifest(bundle)["source"]["revision"] for bundle in (first, later)] == [FIRST, SECOND]
    assert manifest(tagged)["source"] == manifest(first)["source"]
    verify = ("verify", first, "--out", tmp_path / "parity.json")
    assert cli(*verify).status == cli(*verify, "--model", MODEL).status == 0
    assert cli(*verify, "--revision", "main").refused("hashes differ")
    assert cli("export", "--model", MODEL, "--revision", "v2").refused("no revision 'v2'")
    assert cli("export", "--model", checkpoint, "--revision", "v1").refused("--revision is for a Hugging Face")


def test_the_default_model_is_called_the_default_when_it_cannot_be_fetched(hub, cli):
    hub.statuses["config.json"] = 404
    assert cli("build").refused("the default was tried", "Spark-X2.5-1.7B", "404", f"sparkport build --model {SMOL}")
    assert "default" not in cli("build", "--model", MODEL).err
