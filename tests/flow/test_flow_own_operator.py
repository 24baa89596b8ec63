"""An operator that onnxruntime does not know, through quantize, build and exec."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

random = np.random.default_rng(0)
X, UP, DOWN = (random.standard_normal(shape, "f") / 4 for shape in ((32, 64), (64, 64), (64, 64)))
HIDDEN = X @ UP
EXPECTED = np.where(HIDDEN < 0, HIDDEN / 4, HIDDEN) @ DOWN


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    from tvm_ffi import libinfo

    path = tmp_path_factory.mktemp("own") / "own.so"
    includes = [f"-I{folder}" for folder in libinfo.include_paths()]
    source = Path(__file__).with_name("own_operator.cpp")
    flags = ("-std=c++17", "-shared", "-fPIC", *includes, source, libinfo.find_libtvm_ffi())
    subprocess.run([os.getenv("CXX", "c++"), *flags, "-o", path], check=True)
    return path


def save(body="h = MatMul(x, up) a = my.ops.Leaky<slope = 0.25>(h) y = MatMul(a, down)"):
    header = '<ir_version: 10, opset_import: ["": 21, "my.ops": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[n, 64] x) => (float[n, 64] y) {{{body}}}")
    model.graph.initializer.extend(map(numpy_helper.from_array, (UP, DOWN), ("up", "down")))
    onnx.save(model, "own.onnx")
    np.savez("x.npz", x=X)


def run(command, *arguments):
    """The relative error, and the nodes that ran in a library."""
    report = json.loads(command("exec", *arguments, "--inputs=x.npz", "-oy.npz", "--json").stdout)
    with np.load("y.npz") as saved:
        error = np.linalg.norm(saved["y"] - EXPECTED) / np.linalg.norm(EXPECTED)
    return error, [node["operator"] for node in report["nodes"] if node["function"]]


def test_exec(command, library):
    save()
    error, nodes = run(command, "own.onnx", "--so_library", library)
    assert error < 1e-5 and nodes == ["my.ops::Leaky"]
    text = command("exec", "own.onnx", "--so-library", library, "--nodes").stdout
    assert "in 2 segments: 2 MatMul" in text and "a (my.ops::Leaky): my_ops_Leaky" in text


def test_an_input_replaces_its_default(command, library):
    save()
    model = onnx.load("own.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("up", 1, UP.shape))
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(UP * 0, "up"))
    onnx.save(model, "own.onnx", save_as_external_data=True)
    np.savez("x.npz", x=X, up=UP)
    assert run(command, "own.onnx", "--so-library", library)[0] < 1e-5


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (("--mode", "qdq", "--calibration", "x.npz"), 0.03),
        (("--mode", "q8w"), 0.015),
        (("--mode", "fp16"), 0.002),
        (("--mode", "q8"), 0.03),
    ],
)
def test_quantize(command, library, flags, limit):
    save()
    checks = ("--eval", "x.npz", "--min-sqnr", "25")
    command("quantize", "own.onnx", "-o", "out", *flags, *checks, "--so_library", library)
    error, nodes = run(command, "out", "--so-library", library)
    assert 1e-5 < error < limit and nodes == ["my.ops::Leaky"]


def test_an_engine_carries_its_library(command, library, work):
    save()
    shutil.copy(library, "mine.so")
    command("build", "--onnx-dir", "own.onnx", "--engine-dir", "engine", "--so-library", "mine.so")
    for name in ("own.onnx", "mine.so"):
        (work / name).unlink()
    moved = (work / "engine").rename(work / "moved")
    error, nodes = run(command, moved)
    assert error < 1e-5 and nodes == ["my.ops::Leaky"]
    changed = shutil.copytree(moved, work / "changed") / "operators/mine.so"
    changed.write_bytes(changed.read_bytes()[::-1])
    assert "has changed" in command("exec", "changed", status=2).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("exec", "own.onnx"),
        ("build", "--onnx-dir", "own.onnx", "--engine-dir", "out"),
        ("quantize", "own.onnx", "-o", "out", "--mode", "qdq", "--calibration", "x.npz"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_each_command_says_what_is_wrong(command, library, work, arguments):
    save()
    assert "has the function my_ops_Leaky" in command(*arguments, status=2).stderr
    (work / "cut.so").write_bytes(library.read_bytes()[:5000])
    assert "truncated" in command(*arguments, "--so-library=cut.so", status=2).stderr
    save("h = MatMul(x, up) y = my.ops.Leaky(h)")
    refused = command(*arguments, "--so-library", library, status=2)
    assert "it needs one input and a slope" in refused.stderr
    assert not (work / "out").exists()
    save("y = MatMul(x, up)")
    assert command(*arguments, "--so-library", library).stderr.count("No node of") == 1


def test_a_failure_in_the_library_names_the_node(command, library):
    save("d = Cast<to = 11>(x) a = my.ops.Leaky<slope = 0.25>(d) y = Cast<to = 1>(a)")
    failed = command("exec", "own.onnx", "--so-library", library, status=2)
    assert "At the node a, my_ops_Leaky failed:" in failed.stderr
    assert "x must be float32" in failed.stderr
