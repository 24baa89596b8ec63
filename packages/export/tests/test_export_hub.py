"""Downloading, with the real huggingface_hub against a Hub served from a folder."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from export_reference import contents, edit_config

from modelkiln.contract import Bundle
from modelkiln.export import export

REPO = "kiln/tiny"
EXPORT = "from modelkiln.export.commands import main; main()"
LOCATE = """
import json, sys
from modelkiln.export.checkpoint import locate
found = locate(*sys.argv[1:], prefer_cached=True)
heavy = {"httpx2", "numpy", "onnx", "rich"} & sys.modules.keys()
print(json.dumps({"identity": found.identity, "heavy": sorted(heavy)}))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        name = path.rpartition("/")[2]
        if self.command == "HEAD" and hub.mishaps:
            self.reply(b"", hub.mishaps.pop()())
        elif f"/{REPO}/" not in f"{path}/":
            self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        elif "/mian" in path:
            self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path and (name != hub.commit or hub.listing_status != 200):
            self.reply(b"", hub.listing_status if name == hub.commit else 404)
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in contents(hub.folder).items()
            ]
            self.reply(json.dumps(files).encode())
        elif path.startswith("/api/"):
            self.reply(json.dumps({"id": REPO, "sha": hub.announced or hub.commit}).encode())
        elif hub.gated:
            self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        elif name in hub.lost:
            self.reply(b"", 404)
        elif not (hub.folder / name).exists():
            self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        else:
            data = (hub.folder / name).read_bytes()
            self.reply(data, 200, {"ETag": f'"{digest(data)}"', "X-Repo-Commit": hub.commit})

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.commit, self.gated, self.down = folder, "a" * 40, False, False
        self.home, self.output = folder.parent / "home", folder.parent / "bundle"
        self.requests, self.announced, self.listing_status, self.lost = [], None, 200, ()
        self.mishaps = []  # each answers one question about a file, with a status

    def verify_request(self, *_):
        return not self.down

    def python(self, code, *arguments, **variables):
        """huggingface_hub reads its settings on import, so each run is a process of its own."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= variables | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        self.requests.clear()
        command = [sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)

    def export(self, **variables):
        done = self.python(EXPORT, REPO, "-o", self.output, **variables)
        assert done.returncode == 0, done.stderr
        return Bundle(self.output)

    def refusal(self, *arguments, **variables):
        done = self.python(EXPORT, *arguments, "-o", self.output, **variables)
        assert done.returncode == 2, done.stderr
        assert not self.output.exists()
        return done.stderr

    def locate(self, *arguments):
        done = self.python(LOCATE, REPO, *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def fetched(self):
        paths = (path for method, path in self.requests if method == "GET")
        return {path.rpartition("/")[2] for path in paths if "/resolve/" in path}


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(checkpoint):
    with Hub(checkpoint) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sharded", [False, True])
def test_only_what_is_needed_is_fetched(hub, checkpoint, tmp_path, sharded):
    expected = contents(export(checkpoint, tmp_path / "local").path)
    if sharded:
        (checkpoint / "model.safetensors").rename(checkpoint / "one.safetensors")
        index = {"weight_map": {"lm_head.weight": "one.safetensors"}}
        (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    needed = contents(checkpoint).keys()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (checkpoint / name).write_text(name)
    assert contents(hub.export().path) == expected
    assert hub.fetched() == needed


def test_an_unsupported_model_is_refused_before_its_weights_move(hub, checkpoint):
    edit_config(checkpoint, model_type="bert")
    assert 'model_type = "bert"' in hub.refusal(REPO)
    assert hub.fetched() == {"config.json"}


def test_any_model_can_be_fetched_with_its_older_files(hub, checkpoint):
    edit_config(checkpoint, model_type="bert")
    (checkpoint / "model.safetensors").rename(checkpoint / "pytorch_model.bin")
    (checkpoint / "vocab.txt").write_text("[PAD]")
    done = hub.python(LOCATE.replace("prefer_cached=True", "check=None"), REPO)
    assert done.returncode == 0, done.stderr
    assert hub.fetched() == contents(checkpoint).keys()


def test_a_repository_without_a_config(hub, checkpoint):
    (checkpoint / "config.json").unlink()
    assert "has no config.json" in hub.refusal(REPO)


def test_misspelt_id(hub):
    assert "kiln/tyni is neither a folder nor a model on the Hub" in hub.refusal("kiln/tyni")


def test_misspelt_revision(hub):
    assert "no revision 'mian'" in hub.refusal(REPO, "--revision", "mian")


@pytest.mark.parametrize("announced", [None, "b" * 40])
def test_gated(hub, announced):
    hub.gated, hub.announced = True, announced
    assert "is gated" in hub.refusal(REPO)


def test_a_cached_model_serves_without_its_token(hub):
    hub.locate()
    hub.gated = True
    done = hub.python(EXPORT, REPO, "-o", hub.output)
    assert done.returncode == 0 and "HF_TOKEN" in done.stderr


@pytest.mark.parametrize("mishap", [lambda: 503, lambda: time.sleep(2) or 503], ids=["503", "slow"])
def test_a_first_download_outlasts_a_passing_fault(hub, mishap):
    hub.mishaps = [mishap]
    assert hub.export(HF_HUB_ETAG_TIMEOUT="1").manifest.source["commit"] == hub.commit
    assert hub.mishaps == []


def test_a_branch_is_resolved_once_so_that_a_push_meanwhile_changes_nothing(hub):
    hub.locate()
    assert [path for _, path in hub.requests if "/main" in path] == [
        f"/{REPO}/resolve/main/config.json"
    ]


def test_no_network_and_no_cache(hub):
    assert "HF_HUB_OFFLINE is set" in hub.refusal(REPO, HF_HUB_OFFLINE="1")
    hub.down = True
    assert "could not be downloaded" in hub.refusal(REPO)


@pytest.mark.parametrize("room", [0, 20_000])
def test_a_full_cache_is_named_and_the_next_run_completes_it(hub, checkpoint, tmp_path, room):
    """With room for nothing, and for all but the weights."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room})); "
    done = hub.python(
        limit + EXPORT, REPO, "-o", hub.output, "--quiet", PYTHONDONTWRITEBYTECODE="1"
    )
    assert done.returncode == 2 and not hub.output.exists()
    assert done.stderr.endswith(f"error: Cannot write {hub.home / 'hub'}: File too large.\n")
    local = export(checkpoint, tmp_path / "local").path
    assert contents(hub.export().path / "onnx") == contents(local / "onnx")


def test_the_cache_serves_without_a_network(hub):
    expected = hub.export().manifest
    hub.down = True
    shutil.rmtree(hub.output)
    assert hub.export().manifest == expected
    # Programs that fetch file by file leave no listing of the commit.
    shutil.rmtree(hub.output)
    shutil.rmtree(next(hub.home.glob("hub/*/trees")))
    assert hub.export(HF_HUB_OFFLINE="1").manifest == expected


def test_a_mirror_that_announces_a_commit_which_it_lacks(hub):
    hub.announced = "b" * 40
    source = hub.export().manifest.source
    assert source["commit"] == hub.commit
    assert hub.locate()["identity"] == source and hub.requests == []


def test_a_named_commit_is_never_swapped_for_another(hub):
    hub.locate()
    assert "status 404" in hub.refusal(REPO, "--revision", "b" * 40)
    assert [ref.name for ref in hub.home.glob("hub/*/refs/*")] == ["main"]


@pytest.mark.parametrize(
    ("listing_status", "lost", "status"),
    [
        (404, [], 404),
        (501, [], 501),  # a 500 would be tried again for 20 seconds
        (200, ["config.json"], 404),
        (200, ["model.safetensors"], 404),
    ],
)
def test_a_failed_update_leaves_the_cached_model_in_use(hub, listing_status, lost, status):
    first = hub.locate()["identity"]
    hub.commit, hub.listing_status, hub.lost = "b" * 40, listing_status, lost
    done = hub.python(EXPORT, REPO, "-o", hub.output)
    assert done.returncode == 0, done.stderr
    assert f"Using the cached {REPO}" in done.stderr and f"status {status}" in done.stderr
    assert "may lack" not in done.stderr
    assert Bundle(hub.output).manifest.source == first
    assert hub.locate()["identity"] == first and hub.requests == []


def test_a_snapshot_that_cannot_be_listed_is_not_taken_for_whole(hub):
    hub.locate()
    shutil.rmtree(next(hub.home.glob("hub/*/trees")))
    hub.listing_status = 404
    done = hub.python(EXPORT, REPO, "-o", hub.output)
    assert done.returncode == 0, done.stderr
    assert "could be had or saved). It may lack some" in " ".join(done.stderr.split())
    shutil.rmtree(hub.output)
    next(hub.home.glob("hub/*/snapshots/*/model.safetensors")).unlink()
    assert "is not in the Hub cache in full" in hub.refusal(REPO)


def test_prefer_cached_asks_nothing_and_imports_little(hub):
    first = hub.locate()["identity"]
    hub.commit = "b" * 40
    for revision in ([], ["main"], ["a" * 40]):
        assert hub.locate(*revision) == {"identity": first, "heavy": []}
        assert hub.requests == []
    assert hub.export().manifest.source == first | {"commit": hub.commit}
    assert hub.locate()["identity"]["commit"] == hub.commit and hub.requests == []


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_prefer_cached_completes_a_partial_download(hub, name):
    first = hub.locate()["identity"]
    link = next(hub.home.glob(f"hub/*/snapshots/*/{name}"))
    link.resolve().unlink()
    link.unlink()
    assert hub.locate()["identity"] == first
    assert hub.fetched() == {name}
