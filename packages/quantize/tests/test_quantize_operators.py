"""Which nodes are rewritten and how, with stock onnxruntime running the result."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from quantize_graphs import (
    HIDDEN,
    INT64,
    VOCABULARY,
    Graph,
    attributes,
    converted,
    decode,
    decoder,
    error,
    linear,
    module,
    normal,
    run,
    unpack,
)

# Rounding a Gaussian block costs 8% at 4 bits (9% as NF4) and 0.5% at 8.
# Int8 activations cost that 0.5% too.
WEIGHT_ERROR = {"q4": 0.1, "q8w": 0.007, "bnb4": 0.11, "uint8": 0.015}
KERNEL_ERROR = {"q4": 0.01, "q8w": 1e-5}


@pytest.fixture
def convert(tmp_path):
    return lambda graph, *mode, **options: converted(graph, tmp_path, *mode, **options)


@pytest.mark.parametrize("mode", ["q4", "q8w"])
@pytest.mark.parametrize("shape", [(7, 8), (7, 96), (7, 100), (1, 1025), (4100, 160)])
def test_any_size_matches_unpack_and_multiply(convert, mode, shape):
    weight = normal(*shape)
    _, result = convert(linear(weight), mode)
    (node,) = result.nodes("MatMulNBits")
    assert error(result.weight(node), weight) < WEIGHT_ERROR[mode]
    x = normal(16, shape[1])
    expected = x @ result.weight(node).T
    one_by_one = np.concatenate([run(result.path, x=row[None]) for row in x])
    assert error(run(result.path, x=x), expected) < KERNEL_ERROR[mode]
    assert error(one_by_one, expected) < KERNEL_ERROR[mode]


@pytest.mark.parametrize(
    ("mode", "head_bits", "bits", "level"),
    [("q4", 8, 4, {"accuracy_level": 4}), ("q4", 4, 4, {"accuracy_level": 4}), ("q8w", 8, 8, {})],
)
@pytest.mark.parametrize("tied", [True, False])
def test_the_format_of_a_decoder(convert, mode, head_bits, bits, level, tied):
    _, result = convert(decoder(tied, dtype=ml_dtypes.bfloat16), mode, head_bits=head_bits)
    linears = result.nodes("MatMulNBits")
    assert [module(node) for node in linears] == ["q", "k", "v", "o", "gate", "up", "down", "head"]
    for node in linears:
        width, found = head_bits if module(node) == "head" else bits, attributes(node)
        rows, blocks = found.pop("N"), found.pop("K") // 32
        assert found == {"bits": width, "block_size": 32, **level}
        _, codes, scales = node.input
        codes, scales = result.tensors[codes], result.stored(scales)
        assert (codes.dtype, codes.shape) == (np.uint8, (rows, blocks, 4 * width))
        assert (scales.dtype, scales.shape) == (np.float16, (rows, blocks))
    codes, _ = result.table()
    assert codes.shape[2] == 4 * (head_bits if tied else bits)
    assert (codes is result.stored(linears[-1].input[1])) == tied
    tables = [array for array in result.tensors.values() if array.shape[:1] == (VOCABULARY,)]
    assert len(tables) == (2 if tied else 4)  # codes and scales
    assert result.skipped == {}
    used = {name for node in result.model.graph.node for name in node.input}
    assert used >= result.tensors.keys()
    expected = decode(result.in_float(lambda _module, unpacked, _scales: unpacked))
    assert error(decode(result.path), expected) < len(linears) * KERNEL_ERROR[mode]


@pytest.mark.parametrize("mode", ["q4", "q8w"])
@pytest.mark.parametrize(("width", "opset"), [(64, 21), (100, 21), (7, 9)])
def test_an_embedding_gives_the_stored_rows(convert, mode, width, opset):
    graph, table = Graph(opset), normal(50, width)
    ids = graph.input("input_ids", [2, "tokens"], INT64)
    graph.output(graph.op("Gather", graph.store("table", table), ids))
    _, result = convert(graph, mode)
    assert {node.domain for node in result.model.graph.node} == {""}  # as browsers need
    assert result.skipped == {}
    rows = unpack(*result.table())[:, :width]
    ids = np.array([[0, 49, 3], [3, -1, 20]])
    np.testing.assert_array_equal(run(result.path, input_ids=ids), rows[ids])
    assert error(rows, table) < WEIGHT_ERROR[mode]


@pytest.mark.parametrize(
    "options", [{}, {"transB": 1}, {"transA": 1, "transB": 1, "alpha": 0.5, "beta": -3.0}]
)
@pytest.mark.parametrize(
    ("mode", "bias"), [("q8w", True), ("q8w", False), ("uint8", True), ("bnb4", True)]
)
def test_gemm(convert, options, mode, bias):
    graph = Graph()
    weight = normal(24, 40) if options.get("transB") else normal(40, 24)
    x = normal(40, 5) if options.get("transA") else normal(5, 40)
    inputs = [graph.input("x", x.shape), graph.store("w", weight)]
    inputs += [graph.store("c", normal(24))] if bias else []
    source, result = convert(graph.output(graph.op("Gemm", *inputs, **options)), mode)
    assert not result.nodes("Gemm")
    assert error(run(result.path, x=x), run(source, x=x)) < WEIGHT_ERROR[mode]


@pytest.mark.parametrize("mode", ["q4", "q8w"])
def test_an_embedding_takes_no_tokens(convert, mode):
    graph = Graph(opset=14)
    ids = graph.input("input_ids", [1, "tokens"], INT64)
    graph.output(graph.op("Gather", graph.store("table", normal(10, 40)), ids))
    assert run(convert(graph, mode)[1].path, input_ids=np.zeros((1, 0), int)).shape == (1, 0, 40)


@pytest.mark.parametrize("mode", ["q8w", "uint8", "bnb4"])
def test_branches_share_one_copy_of_an_outer_weight(convert, mode):
    graph, plus, minus = Graph(), Graph(), Graph()
    x, weight = graph.input("x", [3, 64]), graph.store("w", normal(64, 48))
    plus.output(plus.op("MatMul", x, weight, out="plus"))
    inner = minus.op("MatMul", minus.op("Neg", x), weight)
    minus.output(minus.op("MatMul", inner, minus.store("own", normal(48, 48)), out="minus"))
    choice = graph.input("choice", [], TensorProto.BOOL)
    graph.output(graph.op("If", choice, then_branch=plus.proto(), else_branch=minus.proto()))
    source, result = convert(graph, mode)
    codes = [name for name, a in result.tensors.items() if a.dtype == np.uint8 and a.size > 1]
    assert sorted(name.partition(".")[0] for name in codes) == ["own", "w"]
    assert result.skipped == {}
    for branch in attributes(result.nodes("If")[0]).values():
        assert "MatMul" not in [node.op_type for node in branch.node]
        assert not branch.initializer
    for choice in (True, False):
        inputs = {"x": normal(3, 64), "choice": np.array(choice)}
        assert error(run(result.path, **inputs), run(source, **inputs)) < 2 * WEIGHT_ERROR[mode]


def test_a_float16_graph_stays_float16(convert):
    weight, x = normal(16, 64).astype(np.float16), normal(3, 64).astype(np.float16)
    source, result = convert(linear(weight), "q8w")
    y = run(result.path, x=x)
    assert y.dtype == np.float16
    assert error(y, run(source, x=x)) < WEIGHT_ERROR["q8w"]


def test_a_weight_in_a_constant_node(convert):
    graph, x = Graph(), normal(2, 3, 64)
    weight = graph.op("Constant", value=numpy_helper.from_array(normal(64, 16)))
    graph.output(graph.op("MatMul", graph.input("x", x.shape), weight))
    source, result = convert(graph, "q8w", save={"external": False})
    assert not result.nodes("Constant")
    assert error(run(result.path, x=x), run(source, x=x)) < WEIGHT_ERROR["q8w"]


def test_an_old_file_that_lists_its_weights_as_inputs(convert):
    graph, x = linear(normal(16, 64)), normal(3, 64)
    graph.opset = 8
    graph.input("w", [64, 16])
    source, result = convert(graph, "q8w", save={"ir_version": 3})
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert error(run(result.path, x=x), run(source, x=x)) < WEIGHT_ERROR["q8w"]


def test_q8w_keeps_small_activations_beside_an_outlier(convert):
    weight, x = normal(16, 32), normal(8, 32)
    weight[:, 0], x[:, 0] = 0, 1000
    _, result = convert(linear(weight), "q8w")
    assert error(run(result.path, x=x), x @ weight.T) < WEIGHT_ERROR["q8w"]


def test_what_is_skipped_is_listed_with_its_reason_and_kept(convert):
    graph = linear(normal(16, HIDDEN))
    positions = graph.input("positions", [2], INT64)
    graph.input("replaceable", [HIDDEN, 8])
    doubled = graph.op("Cast", "x", to=TensorProto.DOUBLE)
    double = graph.store("double", normal(HIDDEN, 8).astype(np.float64))
    graph.output(graph.op("MatMul", doubled, double), TensorProto.DOUBLE)
    graph.output(graph.op("MatMul", "x", graph.store("replaceable", normal(HIDDEN, 8))))
    graph.output(graph.op("MatMul", "x", graph.store("stack", normal(2, HIDDEN, 8))))
    graph.output(graph.op("Gather", graph.store("angles", normal(9, 32)), positions))
    graph.output(graph.op("Gather", graph.store("wide", normal(9, 32)), positions, axis=1))
    graph.output(graph.op("Add", "x", graph.store("offsets", normal(3, HIDDEN))))
    graph.output(graph.op("ReduceSum", "w"))
    _, result = convert(graph)
    reasons = {name: reason for reason, names in result.skipped.items() for name in names}
    expected = {
        "double": "used as double",
        "replaceable": "input of the graph",
        "stack": "not a matrix",
        "angles": "input_ids does not index",
        "wide": "gathered by column",
        "offsets": "read by Add",
        "w": "read by ReduceSum",
    }
    assert reasons.keys() == expected.keys()
    for name, reason in expected.items():
        assert reason in reasons[name]
        np.testing.assert_array_equal(result.tensors[name], graph.tensors[name])
    assert run(result.path, x=normal(3, HIDDEN), positions=np.array([0, 8])).shape == (3, 16)
