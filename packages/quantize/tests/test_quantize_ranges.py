"""What float16 cannot hold stays float32. Results are checked in true float16."""

import sys

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from quantize_graphs import (
    FLOAT,
    HALF,
    INT64,
    Graph,
    command,
    converted,
    error,
    normal,
    run,
    run_strictly,
)

from modelkiln.contract import DamagedFileError, InputError, UnsupportedError

ROUNDING = 2e-3  # a few roundings to 11 bits
LOWEST = np.finfo(np.float32).min


def dense(graph, x, name, scale=1.0):
    return graph.op("MatMul", x, graph.store(name, normal(32, 32, seed=len(name)) * scale / 6))


def scalar(graph, number):
    return graph.store(f"number{len(graph.tensors)}", np.float32(number))


def swelling(graph, x):
    """Values in the millions, from weights that each fit float16."""
    large = dense(graph, dense(graph, x, "up", 1000), "upper", 1000)
    return dense(graph, dense(graph, graph.op("Relu", large), "down", 1e-3), "downwards", 1e-3)


def amplifier():
    """Overflows only on inputs far larger than one would guess."""
    graph = Graph()
    x = dense(graph, graph.input("x", ["batch", "tokens", 32]), "up", 100)
    x = graph.op("Add", x, graph.input("offset", ["batch", "tokens", 1]))
    return graph.output(dense(graph, dense(graph, x, "down", 0.01), "last"))


@pytest.fixture
def without_onnxruntime(monkeypatch):
    """For the product alone: the tests' helpers have imported it."""
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


def test_activations_past_65504(tmp_path):
    graph, x = Graph(), normal(3, 32)
    graph.output(swelling(graph, graph.input("x", ["batch", 32])))
    source, result = converted(graph, tmp_path, "fp16")
    assert result.computing_in(FLOAT) == ["MatMul", "Relu", "MatMul"]
    assert result.computing_in(HALF) == ["MatMul", "MatMul"]
    assert list(result.record["kept_fp32"].values()) == [{"MatMul": 2, "Relu": 1}]
    assert error(run_strictly(result.path, x=x), run(source, x=x)) < ROUNDING


def test_activations_past_65504_between_4_bit_linears(tmp_path):
    graph = Graph()
    graph.output(swelling(graph, graph.input("x", ["batch", 32])))
    _, result = converted(graph, tmp_path, "q4f16")
    assert result.record["fp16_nodes"] == 2
    assert list(result.record["kept_fp32"].values()) == [{"MatMulNBits": 2, "Relu": 1}]
    halves = [node.input[2] in result.tensors for node in result.nodes("MatMulNBits")]
    assert halves == [True, False, False, True]  # the others read their scales through a Cast


def test_activations_that_would_vanish(tmp_path):
    graph, x = Graph(), normal(3, 32)
    small = dense(graph, dense(graph, graph.input("x", x.shape), "down", 1e-3), "lower", 1e-3)
    small = graph.op("Mul", small, scalar(graph, 1e-3))
    graph.output(dense(graph, dense(graph, small, "up", 1e3), "upwards", 1e3))
    source, result = converted(graph, tmp_path, "fp16")
    assert error(run_strictly(result.path, x=x), run(source, x=x)) < ROUNDING


@pytest.mark.parametrize("operator", ["If", "Loop"])
def test_activations_past_65504_in_a_subgraph_and_after_it(tmp_path, operator):
    graph, body, x = Graph(), Graph(), normal(3, 32)
    graph.input("x", x.shape)
    if operator == "If":
        body.output(swelling(body, "x"))
        other = Graph()
        other.output(other.op("Neg", "x", out="negated"))
        choice = graph.input("choice", [], TensorProto.BOOL)
        y = graph.op("If", choice, then_branch=body.proto(), else_branch=other.proto(), out="y")
    else:
        body.input("round", [], INT64)
        going = body.op("Identity", body.input("going", [], TensorProto.BOOL))
        body.output(going, TensorProto.BOOL).output(swelling(body, body.input("state", x.shape)))
        choice = graph.input("choice", [], TensorProto.BOOL)
        start = graph.store("rounds", 2), graph.store("start", True)
        y = graph.op("Loop", *start, "x", body=body.proto(), out="y")
    large = graph.op("Mul", graph.op("Mul", y, scalar(graph, 1e3)), scalar(graph, 1e3), out="large")
    graph.output(graph.op("Div", large, scalar(graph, 1e3), out="result"))
    source, result = converted(graph, tmp_path, "fp16")
    assert result.record["not_measured"] is None
    assert result.record["fp16_nodes"] >= 3
    for choice in (True, False):
        inputs = {"x": x, "choice": np.array(choice)}
        assert error(run_strictly(result.path, **inputs), run(source, **inputs)) < 2 * ROUNDING


@pytest.mark.usefixtures("without_onnxruntime")  # no sample would show this
@pytest.mark.parametrize("square", ["Pow", "Mul"])
def test_a_spelled_out_layer_norm_with_one_value_of_800(tmp_path, square):
    graph, x = Graph(opset=17), normal(3, 32)
    x[0, 5], x[1] = 800, 0.25  # and a row whose variance is the epsilon alone
    centred = graph.op("Sub", graph.input("x", x.shape), graph.op("ReduceMean", "x", axes=[-1]))
    squares = graph.op(square, centred, scalar(graph, 2) if square == "Pow" else centred)
    variance = graph.op("Add", graph.op("ReduceMean", squares, axes=[-1]), scalar(graph, 1e-12))
    normed = graph.op("Div", centred, graph.op("Sqrt", variance))
    graph.output(dense(graph, graph.op("Mul", normed, graph.store("gain", normal(32))), "w"))
    source, result = converted(graph, tmp_path, "fp16")
    assert result.computing_in(FLOAT) == [square, "ReduceMean", "Add", "Sqrt", "Div"]
    assert result.computing_in(HALF)[-2:] == ["Mul", "MatMul"]
    assert error(run_strictly(result.path, x=x), run(source, x=x)) < ROUNDING
    assert result.record["not_measured"] == "onnxruntime is not installed"


@pytest.mark.parametrize("spelling", ["Mul", "Where", "ConstantOfShape", "input"])
def test_a_fully_masked_row_gives_no_nan(tmp_path, spelling):
    graph, x, visible = Graph(), normal(4, 32), np.tril(np.ones((4, 4), np.int64), -1)
    inputs = {"x": x, "visible": visible}
    graph.input("x", x.shape)
    seen = graph.op("Cast", graph.input("visible", [4, 4], INT64), to=TensorProto.BOOL)
    scores = graph.op("MatMul", dense(graph, "x", "q", 0.2), graph.op("Transpose", "x"))
    if spelling == "Mul":
        hidden = graph.op("Sub", scalar(graph, 1), graph.op("Cast", "visible", to=FLOAT))
        scores = graph.op("Add", scores, graph.op("Mul", hidden, scalar(graph, LOWEST)))
    elif spelling == "input":
        scores = graph.op("Add", scores, graph.input("additive", [4, 4]))
        inputs["additive"] = np.where(visible, np.float32(0), LOWEST)
    elif spelling == "Where":
        scores = graph.op("Where", seen, scores, graph.op("Constant", value_float=LOWEST))
    else:
        value = numpy_helper.from_array(np.array([LOWEST]))
        filler = graph.op("ConstantOfShape", graph.op("Shape", scores), value=value)
        scores = graph.op("Where", seen, scores, filler)
    graph.output(graph.op("MatMul", graph.op("Softmax", scores), "x"))
    source, result = converted(graph, tmp_path, "fp16")
    assert result.computing_in(HALF).count("MatMul") == 3
    assert error(run_strictly(result.path, **inputs), run(source, **inputs)) < ROUNDING


def test_casts_and_resize_scales(tmp_path):
    graph, x = Graph(), normal(1, 2, 3, 3000)
    y = graph.op("Conv", graph.input("x", x.shape), graph.store("kernel", normal(2, 2, 1, 1)))
    y = graph.op("Cast", graph.op("Cast", y, to=TensorProto.DOUBLE), to=FLOAT)
    # In float16 the factor would be 1, and the result a column short.
    scales = graph.op("Mul", graph.store("scales", np.float32([1, 1, 2, 1.0004])), scalar(graph, 1))
    y = graph.op("Resize", graph.op("Relu", y), "", scales)
    source, result = converted(graph.output(graph.op("Tanh", y)), tmp_path, "fp16")
    assert result.computing_in(HALF) == ["Conv", "Relu", "Tanh"]
    assert result.tensors["scales"].dtype == np.float32
    assert run(result.path, x=x).shape == (1, 2, 6, 3001)
    assert error(run(result.path, x=x), run(source, x=x)) < ROUNDING


def test_positions_keep_their_last_digits(tmp_path):
    graph, x, positions = Graph(), normal(3, 32), np.array([[2049], [30001], [100003]])
    counted = graph.op("Cast", graph.input("position_ids", [3, 1], INT64), to=FLOAT)
    frequencies = graph.store("frequencies", np.geomspace(1, 1e-3, 32, dtype=np.float32)[None])
    waves = graph.op("Cos", graph.op("MatMul", counted, frequencies))
    y = graph.op("Mul", dense(graph, graph.input("x", x.shape), "w"), waves)
    source, result = converted(graph.output(y), tmp_path, "fp16")
    inputs = {"x": x, "position_ids": positions}
    assert result.tensors["w"].dtype == np.float16
    assert error(run_strictly(result.path, **inputs), run(source, **inputs)) < ROUNDING


def test_an_image_size_that_the_graph_does_not_declare_is_found(tmp_path):
    graph = Graph()
    x = graph.input("pixel_values", ["batch_size", 1, "height", "width"])
    x = graph.op("Reshape", graph.op("SpaceToDepth", x, blocksize=64), graph.store("to", [-1, 32]))
    _, result = converted(graph.output(swelling(graph, x)), tmp_path, "fp16")
    assert result.record["not_measured"] is None
    assert "Relu" in result.computing_in(FLOAT)


@pytest.mark.parametrize("name", ["position_ids", "grid_thw"])
def test_an_input_that_cannot_be_made_up_is_reported(tmp_path, name):
    graph = Graph()
    x = graph.op("Cast", graph.input(name, None, INT64), to=FLOAT)
    _, result = converted(graph.output(dense(graph, x, "w")), tmp_path, "fp16")
    assert f"{name!r} cannot be made up" in result.record["not_measured"]


def test_real_inputs_show_what_made_up_ones_do_not(tmp_path):
    inputs = {"x": normal(2, 5, 32) * 1000, "offset": normal(2, 5, 1)}
    source, guessed = converted(amplifier(), tmp_path, "fp16")
    assert not np.isfinite(run_strictly(guessed.path, **inputs)).all()
    np.savez(tmp_path / "real.npz", x=inputs["x"])  # the other input is made up to fit
    _, result = converted(amplifier(), tmp_path / "real", "fp16", inputs=tmp_path / "real.npz")
    assert result.record["not_measured"] is None
    assert error(run_strictly(result.path, **inputs), run(source, **inputs)) < ROUNDING


@pytest.mark.parametrize(
    ("arrays", "kind", "message"),
    [
        ({"y": normal(1, 1, 32)}, InputError, "'y', which is no input.*x, offset"),
        ({"x": normal(1, 1, 31)}, InputError, r"'x' as float32 \[1, 1, 31\], but the model takes"),
        ({"x": np.full((1, 1, 32), "a")}, InputError, "but the model takes"),
        ({"x": np.array([None])}, DamagedFileError, "plain arrays"),
        ({}, InputError, "holds no array"),
        (None, InputError, "Cannot read the inputs"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(tmp_path, arrays, kind, message):
    if arrays is not None:
        np.savez(tmp_path / "real.npz", **arrays)
    with pytest.raises(kind, match=message):
        converted(amplifier(), tmp_path, "fp16", inputs=tmp_path / "real.npz")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("without_onnxruntime")
def test_inputs_are_not_ignored_without_onnxruntime(tmp_path):
    np.savez(tmp_path / "real.npz", x=normal(1, 1, 32))
    with pytest.raises(UnsupportedError, match="--inputs needs onnxruntime"):
        converted(amplifier(), tmp_path, "fp16", inputs=tmp_path / "real.npz")


def test_the_command_says_what_it_kept_and_what_it_could_not_measure(tmp_path):
    graph = Graph()
    y = graph.op("Secret", swelling(graph, graph.input("x", [1, 32])), domain="com.microsoft")
    source = graph.output(y).save(tmp_path / "model.onnx")
    done = command(source, "-o", tmp_path / "out", "--mode", "fp16")
    assert done.returncode == 0, done.stderr
    *lines, warning, _weight_error = done.stdout.splitlines()[1:]
    assert lines == [
        "  float16: 2 nodes",
        "  kept in float32 2 MatMul, 1 Relu: activations measured outside float16's safe range",
        "  kept in float32 1 Secret: an operator that is not known",
    ]
    assert warning.startswith("  not every activation was measured, so one may overflow (Secret")
