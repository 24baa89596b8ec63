"""Manifests, bundles and the cache's place."""

import json
import shutil

import pytest
import xxhash

from modelkiln.contract import Bundle, DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.cache import cache_root
from modelkiln.contract.manifest import MANIFEST, Manifest, hash_json

WEIGHTS = bytes(range(256)) * 5000  # over one read of the hash


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "bundle"
    (folder / "onnx").mkdir(parents=True)
    (folder / "onnx/model.onnx").write_bytes(WEIGHTS)
    (folder / "config.json").write_text("{}")
    Manifest.write(folder, "bundle", source={"hub_id": "a/b"}, options={"dialect": "x"})
    return folder


def edit(folder, **fields):
    path = folder / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_file_records_origin_sizes_and_hashes(folder):
    def record(data):
        return {"size": len(data), "hash": "xxh3-128:" + xxhash.xxh3_128_hexdigest(data)}

    assert json.loads((folder / MANIFEST).read_text()) == {
        "format_version": 1,
        "kind": "bundle",
        "source": {"hub_id": "a/b"},
        "options": {"dialect": "x"},
        "files": {"config.json": record(b"{}"), "onnx/model.onnx": record(WEIGHTS)},
    }


def test_the_digest_follows_content_and_not_place(folder, tmp_path):
    before = Manifest.read(folder)
    moved = shutil.move(folder, tmp_path / "élsewhere")
    assert Manifest.read(moved, "bundle") == before
    before.check_content(moved, "onnx/model.onnx")
    assert Manifest.write(moved, "bundle", source={}, options={}).digest == before.digest
    (moved / "config.json").write_text("[]")
    assert Manifest.write(moved, "bundle", source={}, options={}).digest != before.digest
    assert hash_json({"a": 1, "b": 2}) == hash_json({"b": 2, "a": 1}) != hash_json({"a": 2, "b": 1})


def test_each_kind_of_damage_names_the_file(folder):
    manifest, path = Manifest.read(folder), folder / "onnx/model.onnx"
    path.write_bytes(WEIGHTS[:-1] + b"\0")
    manifest.check_sizes(folder)
    with pytest.raises(DamagedFileError, match=r"model\.onnx has changed"):
        manifest.check_content(folder, "onnx/model.onnx")
    path.write_bytes(WEIGHTS[:10])
    with pytest.raises(DamagedFileError, match=r"model\.onnx has 10 bytes.*1,280,000"):
        manifest.check_sizes(folder)
    path.unlink()
    with pytest.raises(DamagedFileError, match=r"model\.onnx is missing"):
        manifest.check_sizes(folder)
    with pytest.raises(DamagedFileError, match="does not list other"):
        manifest.check_content(folder, "other")


@pytest.mark.parametrize(
    ("fields", "error", "reason"),
    [
        ({"format_version": 99}, UnsupportedError, "format 99.*Upgrade"),
        ({"kind": "adapter"}, UnsupportedError, "adapter.*Upgrade"),
        ({"kind": "engine"}, InputError, "engine, where the bundle was expected"),
        ({"format_version": 0}, DamagedFileError, "version 0"),
        ({"format_version": True}, DamagedFileError, "format_version"),
        ({"files": []}, DamagedFileError, "files"),
        ({"files": {"a": 1}}, DamagedFileError, "size"),
        ({"files": {"../a": {"size": 1, "hash": ""}}}, DamagedFileError, "outside"),
        ({"files": {"/a": {"size": 1, "hash": ""}}}, DamagedFileError, "outside"),
        ({"options": None}, DamagedFileError, "options"),
    ],
)
def test_a_wrong_manifest_is_refused(folder, fields, error, reason):
    edit(folder, **fields)
    with pytest.raises(error, match=reason):
        Manifest.read(folder, "bundle")


def test_a_folder_without_one_is_told_from_no_folder(tmp_path):
    with pytest.raises(InputError, match=r"has no modelkiln\.json"):
        Manifest.read(tmp_path, "engine")
    with pytest.raises(InputError, match="no such folder"):
        Manifest.read(tmp_path / "absent", "engine")


def test_a_mode_is_needed_only_among_several_graphs(folder):
    bundle = Bundle(folder)
    assert bundle.graph() == folder / "onnx/model.onnx"
    (folder / "onnx/model_q4.onnx").touch()
    assert bundle.graph("q4") == folder / "onnx/model_q4.onnx"
    with pytest.raises(InputError, match=r"several graphs \(fp32, q4\).*--mode"):
        bundle.graph()
    with pytest.raises(InputError, match=r"no q8w graph.*fp32, q4"):
        bundle.graph("q8w")


def test_another_tools_folder_is_a_bundle_without_a_manifest(tmp_path):
    with pytest.raises(InputError, match="has no onnx"):
        Bundle(tmp_path).graph()
    (tmp_path / "model.onnx").touch()
    assert Bundle(tmp_path).manifest is None
    assert Bundle(tmp_path).graphs == {"fp32": tmp_path / "model.onnx"}


def test_a_bundle_takes_any_kind_of_path(folder):
    assert Bundle(str(folder)) == Bundle(Bundle(folder)) == Bundle(folder)
    assert Bundle(str(folder)).graph() == folder / "onnx/model.onnx"


def test_the_cache_is_where_the_environment_says(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MODELKILN_CACHE", "~/kiln")
    assert cache_root() == tmp_path / "kiln"
    monkeypatch.setenv("MODELKILN_CACHE", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_root() == tmp_path / ".cache/modelkiln"
