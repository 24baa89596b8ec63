"""What earlier releases wrote still opens, and gives the logits that it gave then."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from export_reference import relative_error

from modelkiln.contract import load_payload
from modelkiln.contract.manifest import FORMAT_VERSIONS, MANIFEST
from modelkiln.contract.variants import FORMAT_VERSION
from modelkiln.engine import Engine, build
from modelkiln.quantize import quantize

RELEASED = Path(__file__).with_name("released")
EXPECTED = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(RELEASED.glob("*/expected.json"))
}
ENGINES = [(release, name) for release in EXPECTED for name in EXPECTED[release]["engines"]]
# Another CPU may round an activation to the next int8 or fp16. Floats differ by the order of sums.
TOLERANCES = {"native-q4-int8": 5e-3, "onnxruntime-q4": 5e-3}


def assert_same_logits(folder, release, name):
    with Engine.load(folder, threads=1) as engine:
        found = engine.logits(EXPECTED[release]["prompt"])[-1]
    expected = np.array(EXPECTED[release]["last_logits"][name])
    assert relative_error(found, expected) < TOLERANCES.get(name, 1e-5)


def test_every_format_version_has_been_kept():
    kept = set()
    for path in RELEASED.glob(f"*/*/{MANIFEST}"):
        manifest = json.loads(path.read_text())
        options = manifest["options"]
        kept.add((manifest["kind"], options.get("backend"), manifest["format_version"]))
        for entry in options.get("payloads", ()):
            kept.add(("variant", None, entry["variant"]["format_version"]))
    newest = FORMAT_VERSIONS | {"variant": FORMAT_VERSION}
    del newest["payload"]  # only in the cache, where one that cannot be read is unpacked again
    wanted = {
        (kind, backend, version + 1)
        for kind, versions in newest.items()
        for backend in (("native", "onnxruntime") if kind == "engine" else (None,))
        for version in range(versions)
    }
    assert kept == wanted, "Write the new version's files with write_release.py, and commit them."


@pytest.mark.parametrize(("release", "name"), ENGINES)
def test_a_released_engine_gives_its_logits(release, name):
    assert_same_logits(RELEASED / release / name, release, name)


@pytest.mark.parametrize(("release", "name"), ENGINES)
def test_a_released_bundle_builds_the_same_engine(release, name, tmp_path):
    options = EXPECTED[release]["engines"][name]
    built = build(RELEASED / release / "bundle", tmp_path / "engine", **options)
    assert_same_logits(built, release, name)


@pytest.mark.parametrize("release", EXPECTED)
def test_a_released_bundle_takes_another_mode_and_still_agrees_with_transformers(release, tmp_path):
    bundle = shutil.copytree(RELEASED / release / "bundle", tmp_path / "bundle")
    assert quantize(bundle, bundle, "q8w").graph(mode="q8w").is_file()
    assert_same_logits(build(bundle, tmp_path / "engine", mode="fp32"), release, "transformers")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the payloads hold x86-64 code")
@pytest.mark.parametrize("release", EXPECTED)
def test_a_released_payload_loads(release, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path))
    assert load_payload(RELEASED / release / "payloads").library.answer() == 42
