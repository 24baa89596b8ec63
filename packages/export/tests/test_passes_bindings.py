"""fix-gpu-buffers on large weights, with a lowered limit: the same bits, nothing stored twice."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from passes_graphs import (
    BOOL,
    FLOAT,
    INT64,
    MS,
    RANDOM,
    bits,
    constant,
    files,
    function,
    graph,
    node,
    normal,
    save,
    stored_bytes,
    weights_of,
)

from modelkiln.contract import LimitError
from modelkiln.export.passes import check_gpu_buffers, fix_gpu_buffers

LIMIT, ROWS, WIDTH = 20_000, 1000, 64
IDS = {"ids": (INT64, ["batch", "tokens"])}
# Every row, from either end; then few ids, and none.
LOOKUPS = [
    {"ids": ids}
    for ids in (np.arange(-ROWS, ROWS).reshape(4, -1), np.array([[999]]), np.zeros((2, 0), int))
]
X = {"x": ["n", WIDTH]}
PRODUCTS = [{"x": normal(count, WIDTH)} for count in (1, 7)]


def codes(*shape):
    return RANDOM.integers(256, size=shape, dtype=np.uint8)


def largest_after_folding(path):
    """What onnxruntime would bind, once it has folded the Casts and Transposes of weights."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := path.parent.parent / "folded.onnx")
    options.log_severity_level = 4
    onnxruntime.InferenceSession(onnx.load(path).SerializeToString(), options)
    return max(array.nbytes for array in weights_of(folded))


def assert_split(tmp_path, main, feeds, limit=LIMIT, **settings):
    path = save(tmp_path / "model/g.onnx", main, **settings)
    before, size = [bits(path, feed) for feed in feeds], stored_bytes(path)
    assert check_gpu_buffers(path, max_binding_size=limit)
    fix_gpu_buffers(path, max_binding_size=limit)
    assert [bits(path, feed) for feed in feeds] == before
    assert stored_bytes(path) == size
    assert largest_after_folding(path) <= limit
    fixed = files(path.parent)
    assert not fix_gpu_buffers(path, max_binding_size=limit).changes
    assert files(path.parent) == fixed
    return path


@pytest.mark.parametrize(
    ("shape", "axis", "opset", "data"),
    [
        ((ROWS, WIDTH), 0, 21, "data"),
        ((ROWS, WIDTH), 0, 7, None),
        ((WIDTH, ROWS), -1, 21, None),
        ((3, ROWS, 8), 1, 21, "data"),
        ((ROWS * 10,), 0, 11, "data"),  # too narrow to cut but between rows
        ((2, ROWS * 10), 1, 21, None),
    ],
)
def test_an_embedding_table(tmp_path, shape, axis, opset, data):
    gather = node("Gather", "table ids", "y", axis=axis)
    main = graph([gather], IDS, {"y": None}, {"table": normal(*shape)})
    assert_split(tmp_path, main, LOOKUPS[: 3 if opset >= 14 else 2], opset=opset, data=data)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_tied_table_is_still_stored_once(tmp_path, dtype):
    table = normal(ROWS, WIDTH, dtype=dtype)
    table[::3, 0] = -0.0
    nodes = [
        node("Cast", "table", "wide", to=FLOAT),
        node("Gather", "wide ids", "h"),
        node("Transpose", "wide", "head"),
        node("MatMul", "h head", "logits"),
        node("Shape", "wide", "vocabulary", end=1),
    ]
    outputs = {"logits": None, "h": None, "vocabulary": (INT64, [1])}
    path = assert_split(tmp_path, graph(nodes, IDS, outputs, {"table": table}), LOOKUPS, data="d")
    with pytest.raises(Exception, match="out of data bounds"):
        bits(path, {"ids": np.array([[ROWS]])})


def test_the_size_counts_after_widening(tmp_path):
    nodes = [node("Cast", "w", "wide", to=FLOAT), node("MatMul", "x wide", "y")]
    weight = normal(WIDTH, 128, dtype=np.float16)
    assert weight.nbytes < LIMIT
    assert_split(tmp_path, graph(nodes, X, {"y": None}, {"w": weight}), PRODUCTS)


def packed(size):
    return {"K": WIDTH, "N": ROWS, "bits": size, "block_size": 32, "domain": MS}


LINEARS = {
    "matmul": ([node("MatMul", "x w", "y")], {"w": normal(WIDTH, ROWS)}),
    "batched": ([node("MatMul", "x w", "y")], {"w": normal(2, WIDTH, 300)}),
    "flat": (
        [node("Reshape", "w shape", "matrix"), node("MatMul", "x matrix", "y")],
        {"w": normal(WIDTH * ROWS), "shape": [WIDTH, -1]},
    ),
    "constant": ([constant("w", normal(WIDTH, ROWS)), node("MatMul", "x w", "y")], {}),
    "gemm": (
        [node("Gemm", "x w c", "y", transB=1, alpha=0.3, beta=2.0)],
        {"w": normal(ROWS, WIDTH), "c": normal(1, ROWS)},
    ),
    "gemm with a scalar": (
        [node("Gemm", "x w c", "y")],
        {"w": normal(WIDTH, ROWS), "c": normal(1)},
    ),
    "conv": (
        [node("Unsqueeze", "x axes", "image"), node("Conv", "image w b", "y")],
        {"w": normal(ROWS, WIDTH, 1, 1), "b": normal(ROWS), "axes": [2, 3]},
    ),
    "dequantized": (
        [node("DequantizeLinear", "w s z", "wide", axis=1), node("MatMul", "x wide", "y")],
        {"w": codes(WIDTH, ROWS), "s": normal(ROWS), "z": codes(ROWS)},
    ),
    "integer": (
        [
            node("DynamicQuantizeLinear", "x", "q scale zero"),
            node("MatMulInteger", "q w zero z", "sums"),
            node("Cast", "sums", "y", to=FLOAT),
        ],
        {"w": codes(WIDTH, ROWS), "z": codes(ROWS)},
    ),
    "4 bits, stored flat": (
        [node("MatMulNBits", ["x", "w", "s", "z", "", "b"], "y", **packed(4))],
        {"w": codes(ROWS, 2, 16), "s": normal(ROWS * 2), "z": codes(ROWS), "b": normal(ROWS)},
    ),
}


@pytest.mark.parametrize("kind", LINEARS)
def test_a_linear(tmp_path, kind):
    nodes, weights = LINEARS[kind]
    assert_split(tmp_path, graph(nodes, X, {"y": None}, weights), PRODUCTS, data="scattered")


@pytest.mark.parametrize("size", [4, 8])
def test_a_tied_table_of_blocks(tmp_path, size):
    nodes = [
        node("Cast", "half", "scales", to=FLOAT),
        node("Reshape", "codes shape", "table"),
        node("GatherBlockQuantized", "table ids scales", "h", domain=MS, bits=size, block_size=32),
        node("MatMulNBits", "h codes scales", "logits", accuracy_level=4, **packed(size)),
    ]
    weights = {
        "codes": codes(ROWS, 2, 4 * size),
        "half": normal(ROWS, 2, dtype=np.float16),
        "shape": [ROWS, 8 * size],
    }
    main = graph(nodes, IDS, {"logits": None, "h": None}, weights)
    assert_split(tmp_path, main, LOOKUPS[:2], data="data")


def test_scales_that_a_plain_gather_shares_are_stored_once(tmp_path):
    nodes = [
        node("Cast", "half", "scales", to=FLOAT),
        node("Gather", "codes ids", "rows"),
        node("Cast", "half", "again", to=FLOAT),
        node("Gather", "again ids", "steps"),
        node("MatMulNBits", "x codes scales", "y", **packed(4)),
    ]
    weights = {"codes": codes(ROWS, 2, 16), "half": normal(ROWS, 2, dtype=np.float16)}
    outputs = {"y": None, "rows": (TensorProto.UINT8, None), "steps": None}
    assert_split(tmp_path, graph(nodes, IDS | X, outputs, weights), [LOOKUPS[0] | PRODUCTS[1]])


def test_a_table_of_int4(tmp_path):
    gather = node("GatherBlockQuantized", "table ids scales", "y", domain=MS, block_size=32)
    table = RANDOM.integers(-8, 8, (ROWS, WIDTH)).astype(ml_dtypes.int4)
    main = graph([gather], IDS, {"y": None}, {"table": table, "scales": normal(ROWS, 2)})
    source = save(tmp_path / "g.onnx", main)
    fixed = fix_gpu_buffers(source, tmp_path / "fixed.onnx", max_binding_size=LIMIT).graph
    assert max(len(tensor.raw_data) for tensor in onnx.load(fixed).graph.initializer) <= LIMIT
    assert bits(fixed, LOOKUPS[0]) == bits(source, LOOKUPS[0])


def test_branches_that_share_a_weight_and_one_with_its_own(tmp_path):
    shared = graph([node("MatMul", "x w", "a")], {}, {"a": None})
    steps = [node("MatMul", "x w", "b"), node("MatMul", "x own", "c"), node("Add", "b c", "d")]
    both = graph(steps, {}, {"d": None}, {"own": normal(WIDTH, ROWS)})
    choice = node("If", "flag", "y", then_branch=shared, else_branch=both)
    main = graph([choice], X | {"flag": (BOOL, [])}, {"y": None}, {"w": normal(WIDTH, ROWS)})
    assert_split(tmp_path, main, [PRODUCTS[1] | {"flag": np.array(f)} for f in (True, False)])


def test_a_weight_that_is_passed_to_a_function(tmp_path):
    body = function("Linear", [node("MatMul", "a b", "c")], ["a", "b"], ["c"])
    call = node("Linear", "x w", "y", domain="local")
    main = graph([call], X, {"y": None}, {"w": normal(WIDTH, ROWS)})
    assert_split(tmp_path, main, PRODUCTS, functions=[body])


def test_a_model_from_when_initializers_were_inputs(tmp_path):
    main = graph([node("MatMul", "x w", "y")], X, {"y": ["n", ROWS]}, {"w": normal(WIDTH, ROWS)})
    main.input.append(helper.make_tensor_value_info("w", FLOAT, [WIDTH, ROWS]))
    onnx.checker.check_model(assert_split(tmp_path, main, PRODUCTS, opset=8, ir_version=3))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("Add", "x w", "y", name="add")], "'w' takes 40,000 bytes.*Add 'add' needs it whole"),
        (
            [node("MatMul", "x w", "h"), node("Gemm", "h w", "y", transB=1)],
            "different axes, which would store it twice",
        ),
        ([node("ReduceSum", "x", "s"), node("Expand", "s big", "y")], "'y', which is not a weight"),
    ],
)
def test_what_cannot_be_split_is_reported(tmp_path, nodes, reason):
    weights = {"w": normal(100, 100), "big": [100, 100]}
    path = save(tmp_path / "g.onnx", graph(nodes, {"x": ["n", 100]}, {"y": None}, weights))
    with pytest.raises(LimitError, match=reason):
        fix_gpu_buffers(path, tmp_path / "out/fixed.onnx", max_binding_size=LIMIT)
    assert list(tmp_path.iterdir()) == [path]
