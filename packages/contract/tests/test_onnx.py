"""Reading and writing ONNX files, against the onnx library's own loader and evaluator."""

import os
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from modelkiln.contract import DamagedFileError, InputError
from modelkiln.contract.onnx_files import load_model, save_model, weight_bytes
from modelkiln.contract.onnx_tensors import read_tensor
from modelkiln.contract.onnx_weights import find_weight

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "half": RANDOM.normal(size=(33, 20)).astype(np.float16),
    "brain": RANDOM.normal(size=(33, 20)).astype(ml_dtypes.bfloat16),
    "single": RANDOM.normal(size=(33, 20)).astype(np.float32),
    "nibbles": RANDOM.integers(16, size=(47, 47)).astype(ml_dtypes.uint4),
    "rows_of_six": np.array([-1, 6], np.int64),
}


def write(folder, steps=(), start="single"):
    """A graph that passes the initializer `start` through `steps`, with its data external."""
    nodes, name = [], start
    for operator, inputs, attributes in [*steps, ("Identity", [], {})]:
        nodes.append(helper.make_node(operator, [name, *inputs], [name + "'"], **attributes))
        name += "'"
    output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    tensors = [numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    model = helper.make_model(helper.make_graph(nodes, "g", [], [output], tensors))
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def assert_holds_the_arrays(found):
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert (found[name].dtype, found[name].tolist()) == (array.dtype, array.tolist())


def read_all(model):
    return {name: read_tensor(v.const_value) for name, v in model.graph.initializers.items()}


def test_a_saved_model_stands_alone(tmp_path):
    model, counted = load_model(write(tmp_path / "source")), []
    assert_holds_the_arrays(read_all(model))
    path = tmp_path / "copy/new.onnx"
    save_model(model, path, counted.append)
    shutil.rmtree(tmp_path / "source")
    assert_holds_the_arrays(read_all(model))
    assert_holds_the_arrays(
        {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    )
    assert sum(counted) == weight_bytes(model) == 660 * 8 + 1105 + 16
    places = {
        tensor.name: {entry.key: entry.value for entry in tensor.external_data}
        for tensor in onnx.load(path, load_external_data=False).graph.initializer
    }
    assert places.pop("rows_of_six") == {}
    assert {(p["location"], int(p["offset"]) % 64) for p in places.values()} == {
        ("new.onnx_data", 0)
    }


def test_links_into_a_hub_cache_load(tmp_path):
    write(tmp_path / "blobs")
    for name in ("model.onnx", "data"):
        (tmp_path / name).symlink_to(f"blobs/{name}")
    assert_holds_the_arrays(read_all(load_model(tmp_path / "model.onnx")))


@pytest.mark.parametrize("absolute", [False, True])
def test_data_outside_the_folder_is_refused(tmp_path, absolute):
    path = write(tmp_path / "model")
    shutil.copy(path.with_name("data"), tmp_path)
    model = onnx.load(path, load_external_data=False)
    (entry,) = (e for e in model.graph.initializer[1].external_data if e.key == "location")
    entry.value = str(tmp_path / "data") if absolute else "../data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"'brain'.*outside its folder"):
        load_model(path)


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("model.onnx", lambda path: os.truncate(path, 100), "truncated"),
        ("model.onnx", lambda path: path.write_bytes(b""), "not an ONNX model"),
        ("model.onnx", lambda path: path.write_text("version https://git-lfs"), "LFS pointer"),
        ("data", lambda path: os.truncate(path, 2000), "truncated.*'brain'"),
        ("data", lambda path: path.write_text("version https://git-lfs"), "LFS pointer"),
        ("data", lambda path: path.unlink(), "missing"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, name, damage, reason):
    path = write(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(DamagedFileError, match=f"/{name}.*{reason}"):
        load_model(path)


def test_data_cut_after_loading_is_noticed(tmp_path):
    model = load_model(write(tmp_path))
    os.truncate(tmp_path / "data", 100)
    with pytest.raises(DamagedFileError, match="'half'"):
        read_all(model)
    with pytest.raises(DamagedFileError, match="'half'"):
        save_model(model, tmp_path / "new.onnx")


WIDEN = ("Cast", [], {"to": TensorProto.FLOAT})
NARROW = ("Cast", [], {"to": TensorProto.FLOAT16})
TRANSPOSE = ("Transpose", [], {})
RESHAPE = ("Reshape", ["rows_of_six"], {})


@pytest.mark.parametrize(
    ("start", "steps"),
    [
        ("single", []),
        ("half", [WIDEN]),
        ("brain", [WIDEN, ("Transpose", [], {"perm": [1, 0]})]),
        ("brain", [TRANSPOSE, WIDEN, TRANSPOSE]),
        ("half", [RESHAPE, WIDEN, TRANSPOSE]),
    ],
)
def test_a_weight_reads_as_the_graph_computes_it(tmp_path, start, steps):
    path = write(tmp_path, steps, start)
    (expected,) = ReferenceEvaluator(onnx.load(path)).run(None, {})
    weight = find_weight(load_model(path).graph.outputs[0])
    assert weight.read().dtype == ARRAYS[start].dtype
    np.testing.assert_array_equal(weight.read().astype(np.float32), expected)


@pytest.mark.parametrize("steps", [[NARROW, WIDEN], [TRANSPOSE, RESHAPE], [("Neg", [], {})]])
def test_a_computed_value_is_no_weight(tmp_path, steps):
    assert find_weight(load_model(write(tmp_path, steps)).graph.outputs[0]) is None
