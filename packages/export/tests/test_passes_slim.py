"""slim: what it removes, what it must keep, and the comparison that guards it."""

import ml_dtypes
import numpy as np
import onnx
import onnxslim
import pytest
from onnx import helper, numpy_helper
from passes_graphs import (
    BOOL,
    FLOAT,
    INT64,
    all_nodes,
    bits,
    command,
    constant,
    files,
    function,
    graph,
    linear,
    node,
    normal,
    run,
    save,
    stored_bytes,
)

from modelkiln.contract import InputError, ToolError, UnsupportedError
from modelkiln.export.passes import fix_gpu_buffers, merge, slim


def operators(path):
    return sorted(each.op_type for each in all_nodes(path))


def test_needless_nodes_go(tmp_path):
    nodes = [
        constant("two", [2]),
        node("Mul", "two two", "four"),
        node("Shape", "x", "shape", end=1),
        node("Concat", "shape four two", "target", axis=0),
        node("Identity", "x", "same"),
        node("Relu", "same", "a"),
        node("Relu", "same", "b"),
        node("Add", "a b", "c"),
        node("Reshape", "c target", "y"),
    ]
    path = save(tmp_path / "g.onnx", graph(nodes, {"x": ["n", 8]}, {"y": ["n", 4, 2]}))
    feed = {"x": normal(11, 8)}
    report = slim(path, tmp_path / "slim.onnx")
    assert operators(report.graph) == ["Add", "Relu", "Reshape"]
    assert bits(report.graph, feed) == bits(path, feed)
    assert report.notes == ["Outputs are identical; sets of inputs compared: 3."]


def test_batch_norm_folds_into_a_convolution(tmp_path):
    nodes = [node("Conv", "x w", "h"), node("BatchNormalization", "h s b m v", "y")]
    weights = {name: normal(16) ** 2 for name in "sbmv"} | {"w": normal(16, 3, 5, 5)}
    main = graph(nodes, {"x": ["n", 3, "h", "w"]}, {"y": None}, weights)
    path, feed = save(tmp_path / "g.onnx", main, data="data"), {"x": normal(1, 3, 9, 9)}
    ((_, expected),) = run(path, feed)
    slim(path)
    assert operators(path) == ["Conv"]
    np.testing.assert_allclose(run(path, feed)[0][1], expected, rtol=1e-4, atol=1e-3)


def test_the_interface_survives(tmp_path):
    nodes = [
        node("Relu", "x", "h"),
        node("Identity", "h", "z"),
        node("Concat", "h", "a", axis=0),
        node("Identity", "x", "through"),
        node("Identity", "z", "again"),
        node("Add", "x default", "sum"),
        node("Identity", "w", "stored"),
        constant("literal", normal(300)),
    ]
    inputs = {"unread": (INT64, []), "x": ["n", 8], "default": [8]}
    outputs = {name: ["n", 8] for name in ("z", "a", "through", "again", "h", "sum")}
    outputs |= {"stored": [300], "w": [300], "literal": [300]}
    main = graph(nodes, inputs, outputs, {"default": normal(8), "w": normal(300)})
    path = save(tmp_path / "g.onnx", main)
    feed = {"x": normal(2, 8), "unread": np.array(0)}
    feeds = [feed, feed | {"default": normal(8)}]
    before, size = [bits(path, each) for each in feeds], stored_bytes(path)
    slim(path)
    assert [bits(path, each) for each in feeds] == before
    result = onnx.load(path).graph
    assert (result.input, result.output) == (main.input, main.output)
    assert stored_bytes(path) == size
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("rows", [4, 400])
def test_no_weight_grows_or_is_copied(tmp_path, rows):
    def branch(name):
        steps = [node("Cast", "own", "own32", to=FLOAT), node("Mul", "h own32", name)]
        return graph(steps, {}, {name: None}, {"own": normal(8, dtype=np.float16)})

    nodes = [
        node("Cast", "table", "wide", to=FLOAT),
        node("Gather", "wide ids", "h"),
        node("If", "flag", "scaled", then_branch=branch("p"), else_branch=branch("q")),
        node("Transpose", "wide", "head"),
        node("MatMul", "scaled head", "logits"),
        constant("bias", normal(rows)),
        node("Expand", "bias shape", "biases"),
        node("Reshape", "wide flat", "line"),
        node("ConstantOfShape", "square", "zeros"),
    ]
    weights = {"table": normal(rows, 8, dtype=ml_dtypes.bfloat16), "flat": [-1]}
    weights |= {"shape": [3, rows], "square": [100, 100]}
    outputs = dict.fromkeys(["logits", "biases", "line", "zeros"])
    main = graph(nodes, {"ids": (INT64, ["n"]), "flag": (BOOL, [])}, outputs, weights)
    path = save(tmp_path / "g.onnx", main)
    feeds = [{"ids": np.array([0, 3]), "flag": np.array(flag)} for flag in (True, False)]
    before, size = [bits(path, feed) for feed in feeds], stored_bytes(path)
    slim(path)
    assert stored_bytes(path) == size
    assert [bits(path, feed) for feed in feeds] == before


def test_metadata_and_functions_are_kept(tmp_path):
    nodes = [
        node("Twice", "x", "h", domain="local"),
        node("Relu", "h", "r", name="relu"),
        node("Identity", "r", "end"),
        node("Neg", "end", "y"),
    ]
    helper.set_metadata_props(nodes[1], {"modelkiln.module": "act"})
    helper.set_metadata_props(nodes[2], {"modelkiln.layer": "layers.0"})
    body = function("Twice", [node("Add", "a a", "b")], ["a"], ["b"])
    path = save(tmp_path / "g.onnx", graph(nodes, {"x": [4]}, {"y": [4]}), functions=[body])
    model = onnx.load(path)
    helper.set_model_props(model, {"author": "someone"})
    model.doc_string, model.model_version = "About it", 7
    onnx.save(model, path)
    result = onnx.load(slim(path).graph)
    assert [each.op_type for each in result.graph.node] == ["Twice", "Relu", "Neg"]
    assert {entry.value for entry in result.graph.node[1].metadata_props} == {"act", "layers.0"}
    assert model.metadata_props[0] in result.metadata_props
    assert (result.doc_string, result.model_version, len(result.functions)) == ("About it", 7, 1)


@pytest.mark.parametrize(("opset", "ir_version"), [(8, 3), (13, 7), (21, 10)])
def test_no_pass_changes_the_versions(tmp_path, opset, ir_version):
    """The installed onnx's defaults are newer than the oldest supported onnxruntime reads."""
    nodes = [node("Identity", "w", "v"), node("Sum", ["x"] * 9 + ["v"], "y")]
    main = graph(nodes, {"x": [300]}, {"y": [300]}, {"w": normal(300)})
    if ir_version < 4:
        main.input.append(helper.make_tensor_value_info("w", FLOAT, [300]))
    path = save(tmp_path / "g.onnx", main, opset=opset, ir_version=ir_version, data="data")
    opsets = onnx.load(path).opset_import
    for tool in (slim, fix_gpu_buffers, merge):
        model = onnx.load(tool(path).graph)
        assert (model.ir_version, model.opset_import) == (ir_version, opsets)
        onnx.checker.check_model(model, full_check=True)


def test_it_does_not_undo_the_fix_for_gpus(tmp_path):
    inputs = {f"x{index}": [2] for index in range(20)}
    main = graph([node("Concat", list(inputs), "y", axis=0)], inputs, {"y": [40]})
    path = fix_gpu_buffers(save(tmp_path / "g.onnx", main)).graph
    assert max(len(each.input) for each in all_nodes(slim(path).graph)) <= 7


def break_onnxslim(monkeypatch, damage):
    real = onnxslim.slim

    def broken(*arguments, **settings):
        damage((model := real(*arguments, **settings)).graph)
        return model

    monkeypatch.setattr(onnxslim, "slim", broken)


def set_constant(value):
    return lambda main: main.initializer[0].CopyFrom(
        numpy_helper.from_array(value, main.initializer[0].name)
    )


@pytest.mark.parametrize(
    ("last", "right", "wrong"),
    [
        ("Mul", np.float32(2), np.float32(2.001)),
        ("Mul", np.float32(2), np.float32("nan")),
        ("Reshape", np.array([-1]), np.array([32 * 2])),  # right only for the first batch size
    ],
)
def test_a_mismatch_publishes_nothing(tmp_path, monkeypatch, last, right, wrong):
    main = graph([node(last, "x c", "y")], {"x": ["n", 32]}, {"y": None}, {"c": right})
    path = save(tmp_path / "g.onnx", main)
    before = files(tmp_path)
    break_onnxslim(monkeypatch, set_constant(wrong))
    for output in (None, tmp_path / "out.onnx"):
        with pytest.raises(ToolError, match="Nothing was written"):
            slim(path, output)
    assert files(tmp_path) == before


def test_the_tolerance_can_be_set(tmp_path, monkeypatch):
    main = graph([node("Mul", "x c", "y")], {"x": [32]}, {"y": None}, {"c": np.float32(2)})
    break_onnxslim(monkeypatch, set_constant(np.float32(2.001)))
    assert "at most 5.0e-04" in slim(save(tmp_path / "g.onnx", main), tolerance=1e-3).notes[0]


def test_a_graph_that_is_float16_only_inside_gets_its_tolerance(tmp_path):
    """onnxruntime computes the product in float32, and rounds it only for the needless Concat."""
    nodes = [
        node("Cast", "x", "half", to=onnx.TensorProto.FLOAT16),
        node("MatMul", "half w", "product"),
        node("Concat", "product", "same", axis=0),
        node("Cast", "same", "y", to=FLOAT),
    ]
    main = graph(nodes, {"x": ["n", 32]}, {"y": ["n", 32]}, {"w": normal(32, 32, dtype=np.float16)})
    path = save(tmp_path / "g.onnx", main)
    with pytest.raises(ToolError, match="changed output"):
        slim(path, tolerance=1e-4)
    assert "differ by at most" in slim(path).notes[0]


def test_inputs_and_shapes_can_be_given(tmp_path):
    nodes = [node("Reshape", "x target", "h"), node("Add", "h z", "y")]
    main = graph(nodes, {"x": ["n"], "z": ["m"]}, {"y": None}, {"target": [17]})
    path = save(tmp_path / "g.onnx", main)
    with pytest.raises(InputError, match=r"(?s)nothing to compare on inputs x \[5\].*--inputs"):
        slim(path)
    np.savez(tmp_path / "x.npz", x=normal(17, dtype=np.float64))  # NumPy's default type
    for flags in (["--shape", "x=17"], ["--shape", "n=17"], ["--inputs", tmp_path / "x.npz"]):
        assert "identical" in command("slim", path, *flags, "--shape", "m=1").stdout


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--shape", "z=3"], "names 'z', but the graph's inputs are: x ['n', 32]"),
        (["--shape", "x=1,31"], "the shape [1, 31], but it has ['n', 32]"),
        (["--shape", "x"], "must look like"),
        (["--shape", "n=999999999999"], "Cannot make up the input x"),
        (["--inputs", "absent.npz"], "Cannot read the inputs absent.npz"),
        (["--inputs", __file__], "not an .npz file"),
        (["--skip", "folding"], "constant_folding"),
        (["--tolerance", "nan"], "0 or more"),
        (["--no-compare", "--shape", "n=1"], "no use with --no-compare"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, reason):
    result = command("slim", linear(tmp_path / "g.onnx"), *flags)
    assert result.exit_code == 2 and reason in result.stderr


def test_a_step_can_be_skipped(tmp_path):
    path = linear(tmp_path / "g.onnx")
    assert "Identity" in operators(slim(path, skip=["dead_node_elimination"]).graph)
    assert "Identity" not in operators(slim(path).graph)


def test_a_graph_that_onnxruntime_cannot_run_needs_consent(tmp_path):
    nodes = [node("Identity", "x", "h"), node("Unheard", "h", "y", domain="local")]
    path = save(tmp_path / "g.onnx", graph(nodes, {"x": [4]}, {"y": [4]}))
    with pytest.raises(UnsupportedError, match="--no-compare"):
        slim(path)
    assert slim(path, compare=False).notes == ["Outputs were not compared."]
    assert operators(path) == ["Unheard"]
