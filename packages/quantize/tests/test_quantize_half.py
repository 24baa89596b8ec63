"""The graphs that fp16 and q4f16 write, and operator block lists."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from quantize_graphs import (
    FLOAT,
    HALF,
    HIDDEN,
    VOCABULARY,
    Graph,
    Result,
    attributes,
    command,
    converted,
    decode,
    decoder,
    error,
    linear,
    normal,
    run,
    run_strictly,
    session,
)

from modelkiln.contract import Bundle, DamagedFileError, InputError, UnsupportedError
from modelkiln.quantize import quantize

ROUNDING = 2e-3
PIXELS = normal(2, 3, 8, 8)


def interface(path):
    running = session(path)
    return [(value.name, value.type) for value in (*running.get_inputs(), *running.get_outputs())]


def tower():
    graph = Graph()
    x = graph.input("pixel_values", ["batch", 3, 8, 8])
    x = graph.op("Conv", x, graph.store("kernel", normal(2, 3, 5, 5) / 8))
    x = graph.op("Flatten", graph.op("Max", x, graph.store("floor", np.float32(-0.5))))
    x = graph.op("Gemm", x, graph.store("first", normal(32, 32) / 6))
    return graph.output(graph.op("MatMul", graph.op("Relu", x), graph.store("last", normal(32, 8))))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_fp16_halves_a_decoder_and_keeps_its_interface(tmp_path, dtype):
    source, result = converted(decoder(bias=True, dtype=dtype), tmp_path, "fp16")
    assert interface(result.path) == interface(source)
    assert {array.dtype for array in result.tensors.values()} == {np.dtype(np.float16)}
    # Casts stand only around attention, whose cache is float32, and before the logits.
    assert len(result.nodes("Cast")) == 5
    assert error(decode(result.path), decode(source)) < ROUNDING


def test_q4f16_is_q4_computing_in_float16(tmp_path):
    source, q4 = converted(decoder(bias=True), tmp_path, "q4")
    result = Result(quantize(source, tmp_path / "out", "q4f16"), "q4f16")
    assert interface(result.path) == interface(source)
    for ours, theirs in zip(result.nodes("MatMulNBits"), q4.nodes("MatMulNBits"), strict=True):
        assert result.tensors[ours.input[2]].dtype == np.float16
        np.testing.assert_array_equal(result.weight(ours), q4.weight(theirs))
    # Most of this is onnxruntime's rounding of activations to int8.
    assert error(decode(result.path), decode(q4.path)) < 0.02


@pytest.mark.parametrize("head_bits", [4, 8])
def test_a_q4f16_embedding_gives_the_rows_of_q4(tmp_path, head_bits):
    graph, ids = Graph(), np.arange(VOCABULARY)[None]
    graph.input("input_ids", [1, "tokens"], TensorProto.INT64)
    graph.output(graph.op("Gather", graph.store("table", normal(VOCABULARY, 40)), "input_ids"))
    graph.output(graph.op("Gemm", graph.input("x", [1, 40]), "table", transB=1))
    source, q4 = converted(graph, tmp_path, "q4", head_bits=head_bits)
    path = quantize(source, tmp_path / "out", "q4f16", head_bits=head_bits).graph("q4f16")
    inputs = {"input_ids": ids, "x": normal(1, 40)}
    np.testing.assert_allclose(run(path, **inputs), run(q4.path, **inputs), rtol=2**-11)


@pytest.mark.parametrize("mode", ["fp16", "q4f16"])
def test_the_cache_can_be_float16_too(tmp_path, mode):
    source, plain = converted(decoder(), tmp_path, mode)
    result = Result(quantize(source, tmp_path / "half", mode, fp16_cache=True), mode)
    changed = dict(set(interface(result.path)) - set(interface(source)))
    names = ("past.key", "past.value", "present.key", "present.value")
    assert changed == dict.fromkeys(names, "tensor(float16)")
    assert result.record["kept_fp32"] == {}
    assert error(decode(result.path, np.float16), decode(plain.path)) < 0.02


@pytest.mark.parametrize("mode", ["q4", "q8w", "fp16", "q4f16", "bnb4"])
def test_a_tied_bfloat16_table_is_stored_once_and_no_bfloat16_is_left(tmp_path, mode):
    _, result = converted(decoder(bias=True, dtype=ml_dtypes.bfloat16), tmp_path, mode)
    sizes = [array.size for array in result.tensors.values() if VOCABULARY in array.shape]
    assert sizes == [VOCABULARY * HIDDEN] + [VOCABULARY * HIDDEN // 32] * (mode != "fp16")
    graph = result.model.graph
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {attributes(node)["to"] for node in result.nodes("Cast")}
    assert types <= {FLOAT, HALF, TensorProto.UINT8, TensorProto.INT64}


@pytest.mark.parametrize("mode", ["fp16", "q4f16"])
def test_branches_share_one_copy_of_an_outer_weight(tmp_path, mode):
    graph, plus, minus = Graph(), Graph(), Graph()
    x, weight = graph.input("x", [3, 64]), graph.store("w", normal(64, 48))
    plus.output(plus.op("MatMul", graph.op("Relu", x, out="outer"), weight, out="plus"))
    minus.output(minus.op("MatMul", minus.op("Neg", x), weight, out="minus"))
    choice = graph.input("choice", [], TensorProto.BOOL)
    y = graph.op("If", choice, then_branch=plus.proto(), else_branch=minus.proto())
    source, result = converted(graph.output(graph.op("Abs", y)), tmp_path, mode)
    assert (result.record["fp16_nodes"], result.record["kept_fp32"]) == (5, {})
    stored = sum(array.nbytes for array in result.tensors.values())
    assert stored == 64 * 48 * (16 if mode == "fp16" else 4.5) / 8
    for choice in (True, False):
        inputs = {"x": normal(3, 64), "choice": np.array(choice)}
        limit = ROUNDING if mode == "fp16" else 0.1
        assert error(run(result.path, **inputs), run(source, **inputs)) < limit


def test_outputs_keep_their_names_order_and_types(tmp_path):
    graph, x = linear(normal(16, 64)), normal(3, 64)
    graph.output(graph.op("Relu", "y")).output("x").output(graph.op("Identity", "w"))
    graph.output(graph.op("Shape", "y"), TensorProto.INT64)
    graph.output(graph.op("Cast", "y", to=HALF), HALF)
    source, result = converted(graph, tmp_path, "fp16")
    assert interface(result.path) == interface(source)
    ours, theirs = (session(path).run(None, {"x": x}) for path in (result.path, source))
    assert max(map(error, ours, theirs)) < ROUNDING


def test_a_function_is_converted_where_it_is_called(tmp_path):
    graph, x = Graph(), normal(3, 64)
    graph.op("Apply", graph.input("x", x.shape), graph.store("w", normal(64, 8)), out="y")
    graph.output("y").nodes[0].domain = "local"
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    body = [helper.make_node("MatMul", ["a", "b"], ["c"])]
    function = helper.make_function("local", "Apply", ["a", "b"], ["c"], body, opsets[:1])
    model = helper.make_model(graph.proto(), opset_imports=opsets, functions=[function])
    model.ir_version = 10
    onnx.save(model, tmp_path / "model.onnx")
    result = Result(quantize(tmp_path / "model.onnx", tmp_path / "out", "fp16"), "fp16")
    assert result.computing_in(HALF) == ["MatMul"]
    assert error(run_strictly(result.path, x=x), run(model, x=x)) < ROUNDING


def test_a_block_list_adds_to_the_default_one(tmp_path):
    graph = tower()
    _, plain = converted(graph, tmp_path / "plain", "fp16")
    assert plain.computing_in(FLOAT) == ["Max", "Flatten"]
    source, result = converted(graph, tmp_path, "fp16", op_block_list=["Conv", "Relu"])
    assert result.computing_in(HALF) == ["Gemm", "MatMul"]
    np.testing.assert_array_equal(result.tensors["kernel"], graph.tensors["kernel"])
    expected = run(source, pixel_values=PIXELS)
    assert error(run_strictly(result.path, pixel_values=PIXELS), expected) < ROUNDING


@pytest.mark.parametrize("mode", ["q4", "q8w", "q4f16"])
def test_a_blocked_linear_is_not_rounded(tmp_path, mode):
    graph = tower()
    _, result = converted(graph, tmp_path, mode, op_block_list=["Gemm"])
    assert len(result.nodes("Gemm")) == len(result.nodes("MatMulNBits")) == 1
    np.testing.assert_array_equal(result.tensors["first"], graph.tensors["first"])
    assert result.skipped["on the operator block list"] == ["first"]


def test_the_flag_takes_several_words_before_or_after_the_source(tmp_path):
    source, out = tower().save(tmp_path / "model.onnx"), tmp_path / "out"
    listed = ["--op_block_list", "Conv", "DynamicQuantizeLinear", "DequantizeLinear", "Resize"]
    for mode, words in {"fp16": [source, *listed], "q4f16": [*listed, source]}.items():
        done = command(*words, "-o", out, "--mode", mode)
        assert done.returncode == 0, done.stderr
        result = Result(Bundle(out), mode)
        assert result.record["op_block_list"] == sorted(listed[1:])
        assert "Conv" in result.computing_in(FLOAT)
    assert "modle.onnx does not exist" in command(*listed, "modle.onnx", "-o", out).stderr


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("fp16", {"op_block_list": ["Resize", "conv"]}, "'conv', which is no.*mean Conv"),
        ("q4", {"op_block_list": ["Matmull"]}, "'Matmull', which is no.*mean MatMul"),
        ("fp16", {"head_bits": 4}, "Leave --head-bits out"),
        ("q4", {"fp16_cache": True}, "--fp16-cache is for the modes fp16 and q4f16"),
        ("q8w", {"inputs": "real.npz"}, "--inputs is for the modes"),
        ("fp16", {"fp16_cache": True}, "no input named past"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, mode, options, message):
    with pytest.raises(InputError, match=message):
        converted(tower(), tmp_path, mode, **options)
    assert not (tmp_path / "out").exists()


def test_nan_is_refused_and_so_is_a_graph_that_is_float16_already(tmp_path):
    graph = tower()
    graph.tensors["kernel"].flat[7] = np.nan
    with pytest.raises(DamagedFileError, match="'kernel' holds NaN"):
        converted(graph, tmp_path / "nan", "fp16")
    with pytest.raises(UnsupportedError, match="no float32 node"):
        converted(linear(normal(8, 8).astype(np.float16)), tmp_path, "fp16")
