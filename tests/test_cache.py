"""`modelkiln cache`, on entries that their own writers made."""

import hashlib
import json
import os
import shutil
import tarfile

import numpy as np
import pytest
from end_to_end import Modelkiln
from typer.testing import CliRunner

from modelkiln.cli.cache.command import COMMANDS
from modelkiln.cli.recipes.store import Findings, open_store
from modelkiln.contract.command import make_app
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.payloads import installed_folder, read_payloads
from modelkiln.engine import Engine
from modelkiln.quantize.gptq.store import opened

KINDS = ["engines", "recipes", "gptq", "shipped", "unpacked", "checked", "payloads"]
HASH = "0123456789abcdef" * 2


@pytest.fixture(scope="module")
def after_a_run(tmp_path_factory, chat_bundle):
    modelkiln = Modelkiln(tmp_path_factory.mktemp("run"))
    modelkiln("run", chat_bundle, "w1", "--mode", "fp32", "--max-tokens", 1)
    return modelkiln.cache


@pytest.fixture
def root(tmp_path, monkeypatch, after_a_run):
    """An entry of each kind. A Ray node's and a GPU's are written here in their writers' place."""
    root = shutil.copytree(after_a_run, tmp_path / "my câche")
    monkeypatch.setenv("MODELKILN_CACHE", str(root))
    with open_store(tmp_path / "out") as store:
        store.step("export", 1, lambda result, _: write(result / "onnx/model.onnx") and Findings())
    with opened("key") as store:
        store.save("layer", {"x": np.zeros(100)})
    write(root / f"shipped/{HASH}/engine/weights.bin", 3000)
    write(root / f"locks/shipped-{HASH}", 0)
    write(root / f"checked/cuda-{HASH}", 0)
    install_payload(tmp_path).unpack()
    return root


def write(path, size=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    return path


def install_payload(scratch):
    (folder := installed_folder("demo")).mkdir(parents=True)
    with tarfile.open(packed := folder / "demo-cpu.tar.gz", "w:gz") as archive:
        archive.add(write(scratch / "lib.so"), "cpu/lib.so")
    variant = {"format_version": 1, "name": "cpu", "library": "lib.so", "requires": []}
    archives = [{"name": packed.name, "sha256": hashlib.sha256(packed.read_bytes()).hexdigest()}]
    variant |= {"machine": os.uname().machine, "priority": 0}
    entry = {"variant": variant, "folder": "cpu", "archives": archives}
    Manifest.write(folder, "payloads", source={}, options={"payloads": [entry]})
    return read_payloads(folder)[0]


def cache(*arguments, status=0):
    done = CliRunner().invoke(make_app("", COMMANDS), arguments, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def on_disk(root):
    return [kind for kind in KINDS if any((root / kind).iterdir())]


def test_entries_are_listed_with_their_sizes(root):
    sizes = {
        f"{kind}/{entry.name}": sum(p.stat().st_size for p in entry.rglob("*") if p.is_file())
        for kind in KINDS
        for entry in (root / kind).iterdir()
    }
    os.link(weights := root / f"shipped/{HASH}/engine/weights.bin", weights.with_name("again"))
    listed = [{"name": name, "bytes": size} for name, size in sizes.items()]
    expected = {"path": str(root), "entries": listed, "bytes": sum(sizes.values())}
    assert json.loads(cache("--json").stdout) == expected
    *lines, last = cache().stdout.splitlines()
    assert [line.split()[-1] for line in lines] == list(sizes)
    assert last.strip() == f"{expected['bytes'] / 1e6:.1f} MB  in {root}"
    assert on_disk(root) == KINDS


def test_a_cache_that_is_not_there_is_empty_and_is_not_made(modelkiln):
    assert modelkiln.json("cache") == {"path": str(modelkiln.cache), "entries": [], "bytes": 0}
    assert modelkiln.json("cache", "--clear", "--remove", "engines")["removed"] == []
    assert not modelkiln.cache.exists()


def test_entries_are_removed_by_name_pattern_or_folder(root):
    names = ["--remove", f"shipped/{HASH}", "--remove", "engines/bundle*", "--remove", "payloads/"]
    removed = json.loads(cache(*names, "--json").stdout)["removed"]
    assert [one["name"].split("/")[0] for one in removed] == ["engines", "shipped", "payloads"]
    assert on_disk(root) == ["recipes", "gptq", "unpacked", "checked"]


@pytest.mark.parametrize("name", ["engines/other", "locks", "", "..", "engines/../gptq"])
def test_an_unknown_name_removes_nothing(root, name):
    said = cache("--remove", "gptq", "--remove", name, status=2).stderr
    assert f"no entry {name!r}" in said
    assert on_disk(root) == KINDS


def test_clear_leaves_the_installed_payloads_and_a_loaded_engine_running(root):
    write(root / "recipes/.modelkiln-staging-0123456789abcdef/left")
    assert "staging" not in cache().stdout
    with Engine.load(next((root / "engines").iterdir())) as engine:
        before = engine.logits([1, 2, 3])
        cache("--clear")
        assert np.array_equal(engine.logits([1, 2, 3]), before)
    assert on_disk(root) == ["payloads"]


@pytest.mark.parametrize("kind", ["engines", "recipes", "shipped", "unpacked"])
def test_an_entry_whose_writer_holds_its_lock_is_kept(root, kind):
    prefix = {"engines": "bundle", "recipes": "recipe"}.get(kind, kind)
    (lock,) = root.glob(f"locks/{prefix}-*")
    with locked(lock, create=True):
        done = cache("--clear", status=2)
    assert f"{kind}/" in done.stderr and "in use" in done.stderr
    assert f"{kind}/" not in done.stdout
    assert on_disk(root) == [kind, "payloads"]


def test_a_running_calibration_is_kept(root):
    with opened("key") as store:
        assert "in use" in cache("--remove", "gptq", status=2).stderr
        assert store.load("layer") is not None


def test_what_modelkiln_did_not_write_is_kept(root, tmp_path):
    (engine,) = (root / "engines").iterdir()
    own = [write(root / kind / name) for kind in KINDS for name in ("notes.txt", "mine/notes.txt")]
    own += [write(root / "notes.txt"), write(engine / "notes.txt"), write(tmp_path / "far/a")]
    (link := root / "gptq" / HASH).symlink_to(tmp_path / "far")
    write(next(root.glob("unpacked/demo*")) / "cpu/__pycache__/a.pyc")
    said = cache("--remove", "*", status=2).stderr
    assert f"{engine.name} holds notes.txt" in said
    assert all(path.exists() for path in (*own, link, engine / "weights.bin"))
    left = json.loads(cache("--json").stdout)["entries"]
    assert [one["name"] for one in left] == [f"engines/{engine.name}"]
