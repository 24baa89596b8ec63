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
from modelkiln.contract.loading import find_candidates, try_loading
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.payloads import installed_folder, read_payloads
from modelkiln.engine import Engine, _native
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
    shutil.copytree(next((root / "engines").iterdir()), root / f"shipped/{HASH}/engine")
    for name in ("pirate/adapter_config.json", ".partial/modelkiln.json"):
        write(root / "shipped" / HASH / name)
    write(root / f"locks/shipped-{HASH}", 0)
    write(root / f"checked/cuda-{HASH}", 0)
    install_payload().unpack()
    return root


def write(path, size=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    return path


def install_payload():
    (folder := installed_folder("demo")).mkdir(parents=True)
    with tarfile.open(packed := folder / "demo-cpu.tar.gz", "w:gz") as archive:
        archive.add(os.path.realpath(_native.__file__), "cpu/lib.so")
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


def test_clear_leaves_the_installed_payloads(root):
    write(root / "recipes/.modelkiln-staging-0123456789abcdef/left")
    assert "staging" not in cache().stdout
    cache("--clear")
    assert on_disk(root) == ["payloads"]


@pytest.mark.parametrize("place", ["engines/*", "shipped/*/engine"])
def test_a_loaded_engine_is_kept_until_it_is_closed(root, place):
    (folder,) = root.glob(place)
    with Engine.load(folder):
        Engine.load(folder).close()
        assert "in use" in cache("--clear", status=2).stderr
        assert on_disk(root) == [place.split("/")[0], "payloads"]
    cache("--clear")
    assert on_disk(root) == ["payloads"]


def test_a_loaded_payload_is_kept(root):
    try_loading(find_candidates(installed_folder("demo"))[0], lambda candidate: None)
    assert "in use" in cache("--clear", status=2).stderr
    assert on_disk(root) == ["unpacked", "payloads"]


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


FOLDERS = [kind for kind in KINDS if kind != "checked"]


@pytest.mark.parametrize("kind", FOLDERS)
def test_an_entry_with_an_added_file_is_kept(root, kind):
    added = write(next((root / kind).iterdir()) / "engine/notes.txt")
    assert "holds engine/notes.txt" in cache("--remove", "*", status=2).stderr
    assert added.exists()
    assert on_disk(root) == [kind]


def test_a_folder_that_only_has_an_entrys_name_is_kept(root):
    names = dict.fromkeys(FOLDERS, f"my-{HASH[:16]}-{HASH[:16]}")
    names |= dict.fromkeys(["gptq", "shipped"], HASH[::-1])
    own = [write(root / kind / name / "notes.txt") for kind, name in names.items()]
    Manifest.write(own[-1].parent, "bundle", source={}, options={})  # among the payloads
    said = cache("--remove", "*", status=2).stderr
    assert all(f"{kind}/{name} " in said for kind, name in names.items())
    assert all(path.exists() for path in own)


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
