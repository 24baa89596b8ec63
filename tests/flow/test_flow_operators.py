"""The example library's operators, against NumPy and onnxruntime's own kernels."""

import importlib.util
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from modelkiln.contract.errors import RunnerError
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.sessions import Session
from modelkiln.contract.variants import usable_variants
from modelkiln.quantize import quantize

random = np.random.default_rng(0)
BYTES = (np.int8, np.uint8)


def floats(*shape):
    return random.standard_normal(shape, np.float32)


def steps(*shape):
    return random.uniform(0.01, 0.05, shape).astype(np.float32)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def model_of(nodes, feed, outputs, **stored):
    def declared(name, array):
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, array.shape)

    graph = helper.make_graph(
        nodes,
        "graph",
        [declared(*pair) for pair in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def node(op_type, inputs, outputs="y", **attributes):
    return helper.make_node(op_type, inputs.split(" "), outputs.split(" "), **attributes)


@pytest.fixture(scope="module")
def tiers(quantized_ops):
    found = usable_variants(quantized_ops / "variants")
    assert "cpu" in [variant.name for variant in found]
    return [OperatorLibrary.load(variant.library) for variant in found]


@pytest.fixture
def check(tiers):
    """Every tier must give what onnxruntime does, node by node. Returns where the nodes ran."""

    def compare(model, feed, tolerance=0):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        expected = onnxruntime.InferenceSession(model, options).run(None, feed)
        for library in tiers:
            session = Session(model, library, threads=1, quiet=True)
            for got, wanted in zip(session.run(None, feed), expected, strict=True):
                margin = tolerance * float(np.abs(wanted).max(initial=0))
                np.testing.assert_allclose(got, wanted, rtol=0, atol=margin, strict=True)
        return [one.function or one.reason for one in session.placement]

    return compare


@pytest.fixture(scope="module")
def package(quantized_ops):
    spec = importlib.util.spec_from_file_location("quantized_ops", quantized_ops / "__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_quantize_and_dequantize(check, dtype, axis):
    x = floats(3, 5, 37) * 3  # some saturate
    size, along = ((), {}) if axis is None else ((x.shape[axis],), {"axis": axis})
    nodes = [
        node("QuantizeLinear", "x s z", "q", **along),
        node("DequantizeLinear", "q s z", **along),
    ]
    model = model_of(nodes, {"x": x}, "qy", s=steps(*size), z=codes(dtype, *size))
    assert check(model, {"x": x}) == ["onnx_QuantizeLinear", "onnx_DequantizeLinear"]


@pytest.mark.parametrize("named", [{}, {"output_dtype": onnx.TensorProto.INT8}])
def test_ties_round_to_even_and_extremes_saturate(check, named):
    x = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 126.5, 300, 1e30, -1e30, np.inf, -np.inf], "f")
    model = model_of([node("QuantizeLinear", "x s", **named)], {"x": x}, "y", s=np.float32(1))
    assert check(model, {"x": x}) == ["onnx_QuantizeLinear"]


def test_a_bias_is_dequantized_from_32_bits(check):
    feed = {"x": codes(np.int32, 9)}
    model = model_of([node("DequantizeLinear", "x s", axis=0)], feed, "y", s=steps(9))
    assert check(model, feed) == ["onnx_DequantizeLinear"]


@pytest.mark.parametrize("x", [floats(4, 33), abs(floats(9)), -abs(floats(9)), floats(5) * 0])
def test_dynamic_quantization_chooses_the_same_grid(check, x):
    model = model_of([node("DynamicQuantizeLinear", "x", "q s z")], {"x": x}, "qsz")
    assert check(model, {"x": x}) == ["onnx_DynamicQuantizeLinear"]


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    "shapes", [((7, 19), (7, 19)), ((2, 1, 5), (3, 1)), ((), (4,)), ((), ()), ((0, 3), (3,))]
)
@pytest.mark.parametrize("relu", [None, "redundant", "needed"])
def test_add(check, dtype, shapes, relu):
    feed = {"a": codes(dtype, *shapes[0]), "b": codes(dtype, *shapes[1])}
    nodes = [
        node("DequantizeLinear", "a sa za", "left"),
        node("DequantizeLinear", "b sb zb", "right"),
        node("Add", "left right", "sum"),
        *([node("Relu", "sum", "positive")] if relu else []),
        node("QuantizeLinear", f"{'positive' if relu else 'sum'} s z"),
    ]
    zero = dtype(np.iinfo(dtype).min if relu == "redundant" else 70)
    grids = {"sa": steps(), "za": codes(dtype), "sb": steps(), "zb": codes(dtype)}
    places = check(model_of(nodes, feed, "y", s=steps() * 2, z=zero, **grids), feed)
    if relu == "needed":
        assert places[2:] == [None, None, "onnx_QuantizeLinear"]
    else:
        assert set(places) == {"com_microsoft_QLinearAdd"}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("product", "axis", "fused"),
    [
        (node("MatMul", "x w"), 1, True),
        (node("MatMul", "x w"), None, True),
        (node("Gemm", "x w bias", transB=1), 0, True),
        (node("MatMul", "x w"), 0, False),  # a scale for each input
        (node("Gemm", "x w bias", alpha=2.0), 1, False),
    ],
)
def test_mixed_linear(check, dtype, product, axis, fused):
    feed, size = {"x": floats(5, 37)}, () if axis is None else (37,)
    nodes = [node("DequantizeLinear", "q s z", "w", axis=axis or 0), product]
    stored = {"q": codes(dtype, 37, 37), "s": steps(*size), "z": codes(dtype, *size)}
    places = check(model_of(nodes, feed, "y", bias=floats(37), **stored), feed, 1e-5)
    assert places == (["modelkiln_MixedLinear"] * 2 if fused else ["onnx_DequantizeLinear", None])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "block"), [(8, 32), (96, 32), (101, 16), (576, 128)])
@pytest.mark.parametrize("inputs", ["x q s", "x q s z  bias"])
def test_mixed_linear_in_blocks(check, bits, k, block, inputs):
    feed, n, blocks = {"x": floats(2, 3, k)}, 7, -(-k // block)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    stored = {
        "q": codes(np.uint8, n, blocks, block * bits // 8),
        "s": steps(n, blocks),
        "z": codes(np.uint8, n, -(-blocks * bits // 8)),
        "bias": floats(n),
    }
    nodes = [node("MatMulNBits", inputs, domain="com.microsoft", **sizes)]
    places = check(model_of(nodes, feed, "y", **stored), feed, 1e-5)
    assert places == ["com_microsoft_MatMulNBits"]


@pytest.mark.parametrize("mode", ["q4", "q8w"])
@pytest.mark.parametrize(("symmetric", "block"), [(True, 32), (False, 32), (False, 64)])
def test_embeddings_as_quantize_writes_them(check, tiers, tmp_path, mode, symmetric, block):
    feed = {"input_ids": np.array([[0, 49, 7], [-1, 3, 3]])}
    source = model_of([node("Gather", "table input_ids")], feed, "y", table=floats(50, 72))
    (tmp_path / "model.onnx").write_bytes(source)
    graph = quantize(
        tmp_path / "model.onnx", tmp_path / "out", mode, is_symmetric=symmetric, block_size=block
    ).graph()
    assert "modelkiln_Embedding" in check(str(graph), feed)
    session = Session(graph, tiers[0])
    left = {one.operator for one in session.placement if not one.function}
    assert not left & {"Gather", "Sub", "Mul"}
    with pytest.raises(RunnerError, match="the id 50 is outside a table of 50 rows"):
        session.run(None, {"input_ids": feed["input_ids"] + 1})


@pytest.mark.parametrize(
    ("attributes", "stored", "reason"),
    [
        ({}, {"s": steps(), "z": np.int16(3)}, "zero_point must be int8 or uint8, not int16"),
        (
            {"block_size": 4},
            {"s": steps(2, 2), "z": codes("u1", 2, 2)},
            "block_size is not supported",
        ),
    ],
)
def test_what_is_declined_runs_in_onnxruntime(check, attributes, stored, reason):
    feed = {"x": floats(2, 8)}
    model = model_of([node("QuantizeLinear", "x s z", **attributes)], feed, "y", **stored)
    assert check(model, feed) == [reason]


def test_the_python_package(package):
    x = floats(6, 40)
    scale, zero = package.choose_qparams(x)
    assert scale == pytest.approx(np.ptp(x) / 255) and zero == round(-128 - x.min() / scale)
    q = package.quantize_per_tensor(x, scale, zero)
    np.testing.assert_array_equal(q, np.clip(np.rint(x / scale) + zero, -128, 127))
    assert abs(package.dequantize_per_tensor(q, scale, zero) - x).max() <= scale * 0.501
    doubled = package.add(q, scale, zero, q, scale, zero, scale * 2, zero)
    np.testing.assert_array_equal(doubled, q)

    scales, zeros = abs(x).max(1) / 127, np.zeros(6, np.int8)
    rows = package.quantize_per_channel(x, scales, zeros, 0)
    np.testing.assert_array_equal(rows, np.rint(x / scales[:, None]))
    weight, ids = rows * scales[:, None], np.array([[5, 0]], np.int32)
    np.testing.assert_array_equal(package.dequantize_per_channel(rows, scales, zeros, 0), weight)
    np.testing.assert_allclose(package.mixed_linear(x, rows, scales), x @ weight.T, atol=1e-4)
    np.testing.assert_array_equal(package.embedding_byte(rows, scales, ids), weight[ids])

    packed, blocks = codes(np.uint8, 6, 2, 4), steps(6, 2)
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(6, 2, 8).astype(np.float32)
    table = ((nibbles - 8) * blocks[..., None]).reshape(6, 16)
    np.testing.assert_array_equal(package.embedding_4bit(packed, blocks, ids), table[ids])


I8, ZERO = codes(np.int8, 4, 6), np.int8(0)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("choose_qparams", (floats(3), -128, 255), "must be a range of int8 or of uint8"),
        ("choose_qparams", (np.ones(3),), "x must be float32, not float64"),
        ("quantize_per_channel", (floats(4, 6), steps(4), I8[0, :4], 1), "must hold 6 values"),
        ("quantize_per_channel", (floats(4, 6), steps(4), I8[0, :4], 2), "x has no axis 2"),
        ("dequantize_per_channel", (I8, steps(4), I8[0, :3], 0), "zero_point must hold 4"),
        ("dequantize_per_tensor", (I8, 1, np.uint8(0)), "zero_point must be int8, not uint8"),
        ("add", (I8, 1, ZERO, I8[:3], 1, ZERO, 1, ZERO), "a and b do not broadcast"),
        ("mixed_linear", (floats(2, 5), I8, steps(4)), "x must have 6 columns, not 5"),
        ("mixed_linear", (floats(2, 6), I8, steps(4), None, floats(5)), "bias must hold 4"),
        ("mixed_linear", (floats(2, 6), I8, None), "scale is missing"),
        ("embedding_byte", (I8, steps(3), [0]), "scales must hold 4 values, not 3"),
        ("embedding_byte", (I8, steps(4), [-5]), "the id -5 is outside a table of 4 rows"),
        ("embedding_4bit", (I8.view(np.uint8), steps(4), [0]), r"\[rows, blocks, bytes\]"),
    ],
)
def test_bad_arguments(package, function, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(package, function)(*arguments)
