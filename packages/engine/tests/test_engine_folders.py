"""Building an engine's folder, and loading one that has been moved or damaged."""

import json
import shutil

import numpy as np
import pytest
from engine_graphs import decoder, error, logits_of, lookup, plan_of, tokens

from modelkiln.contract import (
    DamagedFileError,
    InputError,
    LimitError,
    OutputError,
    UnsupportedError,
)
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import Engine, build

FILES = ["config.json", "modelkiln.json", "plan.json", "weights.bin"]


@pytest.fixture
def bundle(tmp_path):
    return decoder(layers=1).save(tmp_path / "bundle", config={"eos_token_id": 3})


@pytest.fixture
def folder(bundle, tmp_path):
    return build(bundle, tmp_path / "engine")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ({"positions": 8192}, {}, (1024, 4096, 4)),
        ({"rotary": None}, {}, (1024, 4096, 4)),
        ({"positions": 2000}, {}, (1024, 2000, 4)),
        ({"positions": 100}, {}, (100, 100, 4)),
        ({}, {"max_kv_cache_capacity": 50}, (50, 50, 4)),
        ({}, {"max_input_len": 512, "max_batch_size": 1024}, (512, 512, 1024)),
    ],
)
def test_limits_and_their_defaults(built, model, options, expected):
    graph = decoder(layers=1, **model)
    folder = built(graph, **options)
    assert tuple(plan_of(folder)["limits"].values()) == (*expected, 0, 60, 60)
    assert error(logits_of(folder, tokens(5)), graph.reference(tokens(5))) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_input_len": 513}, "max_input_len is 513.* 512 positions"),
        ({"max_kv_cache_capacity": 513}, "max_kv_cache_capacity is 513.* 512 positions"),
        ({"max_input_len": 65, "max_kv_cache_capacity": 64}, "65.*max_kv_cache_capacity.*64"),
        ({"max_batch_size": 1025}, "max_batch_size is 1,025.* 1,024"),
        *(
            ({name: value}, f"{name} must be a whole number")
            for name in ("max_input_len", "max_kv_cache_capacity", "max_batch_size")
            for value in (0, -1, 8.0, "8", True)
        ),
        ({"kv_dtype": "bf16"}, "kv_dtype must be one of fp32, fp16, int8"),
        ({"kv_dtype": ""}, "kv_dtype must be one of"),
        ({"activations": "fp8"}, "activations must be one of auto, int8, float"),
        ({"activations": "int8"}, "int8 activations need quantized weights"),
        ({"backend": "tensorrt"}, "backend must be one of"),
        ({"mode": "q4"}, "no q4 graph. It has: fp32"),
    ],
)
def test_wrong_options_are_refused_and_write_nothing(bundle, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build(bundle, tmp_path / "new" / "engine", **options)
    assert names(tmp_path) == ["bundle"]


@pytest.mark.parametrize(("capacity", "batch"), [(2**20, 1024), (2**40, 1)])
def test_a_cache_that_no_runner_could_address(built, capacity, batch):
    with pytest.raises(LimitError, match=r"max_batch_size.*max_kv_cache_capacity"):
        built(lookup(np.eye(4)), max_kv_cache_capacity=capacity, max_batch_size=batch)


def test_the_largest_cache_that_builds_is_one_that_the_runner_takes(built):
    folder = built(lookup(np.eye(4)), max_kv_cache_capacity=10**9 // 1024, max_batch_size=1024)
    assert logits_of(folder, [2]).tolist() == [[0, 0, 1, 0]]


def test_mode_chooses_among_graphs(bundle, tmp_path):
    graph = decoder(storage="q8", layers=1)
    graph.save(bundle, "model_q8w")
    with pytest.raises(InputError, match=r"several graphs \(fp32, q8w\)"):
        build(bundle, tmp_path / "engine")
    with Engine.load(build(bundle, tmp_path / "engine", mode="q8w", kv_dtype="fp32")) as engine:
        assert engine.mode == "q8w"
        assert error(engine.logits(tokens(5)), graph.reference(tokens(5))) < 1e-4


def test_a_failure_while_writing_leaves_nothing_and_keeps_the_old_engine(folder, tmp_path):
    before, graph = contents(folder), decoder(layers=1)
    graph.tensors["head.weight"][-1, -1] = np.nan
    broken = graph.save(tmp_path / "broken")
    for destination in (folder, tmp_path / "new" / "engine"):
        with pytest.raises(DamagedFileError, match=r"head\.weight"):
            build(broken, destination)
    assert names(tmp_path) == ["broken", "bundle", "engine"]
    assert contents(folder) == before


def test_building_again_gives_the_same_bytes(bundle, folder):
    before = contents(folder)
    assert contents(build(str(bundle), str(folder))) == before
    assert sorted(before) == FILES


def test_rebuilding_under_a_loaded_engine(folder, tmp_path):
    other, ids = decoder(layers=1, seed=1), tokens(5)
    (folder / "notes.txt").write_text("mine")
    with Engine.load(folder) as engine:
        before = engine.logits(ids)
        build(other.save(tmp_path / "other"), folder)
        assert np.array_equal(engine.logits(ids), before)
    assert error(logits_of(folder, ids), other.reference(ids)) < 1e-4
    assert names(folder) == [
        "config.json",
        "modelkiln.json",
        "notes.txt",
        "plan.json",
        "weights.bin",
    ]


def test_a_folder_of_other_files_is_not_replaced(bundle):
    with pytest.raises(OutputError, match="did not write it"):
        build(bundle, bundle)
    assert names(bundle) == ["config.json", "onnx"]


def test_an_engine_works_when_moved_and_without_its_bundle(bundle, folder, tmp_path):
    before = logits_of(folder, tokens(5))
    shutil.rmtree(bundle)
    moved = folder.rename(tmp_path / "modèle 東 1")
    assert np.array_equal(logits_of(str(moved), tokens(5)), before)
    assert not any(bytes(tmp_path) in data for data in contents(moved).values())


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx_data"])
def test_a_bundle_is_checked_against_its_manifest(bundle, tmp_path, name):
    digest = Manifest.write(bundle, "bundle", source={}, options={}).digest
    assert Manifest.read(build(bundle, tmp_path / "engine")).source == {"bundle": digest}
    flip_a_bit(bundle / "onnx" / name)
    with pytest.raises(DamagedFileError, match=f"{name} has changed"):
        build(bundle, tmp_path / "engine")


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx_data"])
def test_a_truncated_bundle(bundle, tmp_path, name):
    path = bundle / "onnx" / name
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DamagedFileError, match=f"{name} is truncated"):
        build(bundle, tmp_path / "engine")


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "one bit": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("name", ["weights.bin", "plan.json", "config.json"])
def test_damaged_files_are_named(folder, name, damage):
    damage(folder / name)
    with pytest.raises(DamagedFileError, match=f"{name} .*again"):
        Engine.load(folder)


def test_a_damaged_manifest(folder):
    path = folder / "modelkiln.json"
    edit_json(path, lambda fields: fields["files"].pop("weights.bin"))
    with pytest.raises(DamagedFileError, match=r"does not list weights\.bin"):
        Engine.load(folder)
    path.write_text(path.read_text()[:50])
    with pytest.raises(DamagedFileError, match=r"modelkiln\.json is not valid JSON"):
        Engine.load(folder)


PLAN_EDITS = {
    "no operations": lambda plan: plan.pop("ops"),
    "unknown kind": lambda plan: plan["ops"][1].update(kind="conv"),
    "unknown field": lambda plan: plan["ops"][1].update(softcap=30),
    "unknown cache": lambda plan: plan.update(kv_dtype="fp8"),
    "limit of zero": lambda plan: plan["limits"].update(max_batch_size=0),
    "short view": lambda plan: plan.update(logits=[0]),
    "no such buffer": lambda plan: plan["ops"][1].update(a=[99, 0, 64]),
    "tensor past the end": lambda plan: plan["ops"][0].update(weight=[2**40, "fp32", 200, 64]),
    "integer too large": lambda plan: plan["ops"][1].update(window=2**40),
    "float too large": lambda plan: plan["ops"][1].update(epsilon=1e300),
    "text for a number": lambda plan: plan.update(buffer_widths=["64"]),
}


@pytest.mark.parametrize("change", PLAN_EDITS.values(), ids=PLAN_EDITS)
def test_a_wrong_plan_with_a_matching_manifest(folder, change):
    edit_json(folder / "plan.json", change)
    Manifest.write(folder, "engine", source={}, options={})
    with pytest.raises(DamagedFileError, match=r"plan\.json .*Build the engine again"):
        Engine.load(folder)


def test_a_newer_format_asks_for_an_upgrade(folder):
    edit_json(folder / "modelkiln.json", lambda fields: fields.update(format_version=999))
    with pytest.raises(UnsupportedError, match=r"format 999.*Upgrade modelkiln"):
        Engine.load(folder)


def test_folders_of_the_wrong_kind(bundle, folder, tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        Engine.load(tmp_path / "absent")
    with pytest.raises(InputError, match=r"has no modelkiln\.json"):
        Engine.load(bundle)
    Manifest.write(bundle, "bundle", source={}, options={})
    with pytest.raises(InputError, match="is a modelkiln bundle"):
        Engine.load(bundle)
    with pytest.raises(InputError, match="makes a bundle"):
        build(folder, tmp_path / "second")
