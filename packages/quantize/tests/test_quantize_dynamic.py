"""q8, int8, uint8 and bnb4, against onnxruntime's own quantizers."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime.capi._pybind_state import quantize_matmul_bnb4
from onnxruntime.quantization import QuantType, quantize_dynamic
from quantize_graphs import (
    FLOAT,
    HIDDEN,
    INT64,
    MICROSOFT,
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
    session,
)
from tokenizers import Tokenizer

from modelkiln.contract import DamagedFileError
from modelkiln.quantize import quantize

# One scale for a Gaussian tensor costs about 1%, and its activations as much again.
ROUNDING = 0.025


@pytest.fixture
def convert(tmp_path):
    return lambda graph, *mode, **options: converted(graph, tmp_path, *mode, **options)


def by_onnxruntime(source, mode, **options):
    path, kind = (
        source.with_name("peer.onnx"),
        {"int8": QuantType.QInt8}.get(mode, QuantType.QUInt8),
    )
    extra = {"DefaultTensorType": FLOAT}
    quantize_dynamic(onnx.load(source), path, weight_type=kind, extra_options=extra, **options)
    return path


def convolution(opset=21, **options):
    graph = Graph(opset)
    inputs = graph.store("kernel", normal(6, 2, 3, 3)), graph.store("bias", normal(6))
    x = graph.input("x", [2, 4, 8, 8])
    return graph.output(graph.op("Conv", x, *inputs, group=2, pads=[1] * 4, **options))


@pytest.mark.parametrize("mode", ["int8", "uint8"])
@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"reduce_range": True}])
def test_a_linear_is_rounded_as_onnxruntime_rounds_it(convert, mode, options):
    x, weight = normal(5, 100), normal(7, 100) + 0.3
    source, result = convert(linear(weight), mode, **options)
    peer = by_onnxruntime(source, mode, **options)
    theirs = {t.name: numpy_helper.to_array(t) for t in onnx.load(peer).graph.initializer}
    (node,) = result.nodes("MatMulInteger")
    assert result.tensors[node.input[1]].dtype == mode
    np.testing.assert_array_equal(result.tensors[node.input[1]], theirs["w_quantized"])
    np.testing.assert_array_equal(result.tensors[node.input[3]], theirs["w_zero_point"])
    np.testing.assert_allclose(run(result.path, x=x), run(peer, x=x), rtol=1e-5, atol=1e-5)


def test_q8_is_signed_unless_the_graph_has_a_convolution(tmp_path):
    graph = linear(normal(8, 32))
    _, result = converted(graph, tmp_path / "plain", "q8")
    assert result.path.name == "model_quantized.onnx"
    assert result.tensors["w.int8.codes"].dtype == np.int8
    picture, kernel = graph.input("picture", [1, 2, 4, 4]), graph.store("k", normal(2, 2, 1, 1))
    graph.output(graph.op("Conv", picture, kernel))
    _, result = converted(graph, tmp_path / "conv", "q8", op_block_list=["Conv"])
    assert result.tensors["w.int8.codes"].dtype == np.uint8
    assert result.skipped == {"on the operator block list": ["k"]}


@pytest.mark.parametrize(
    ("mode", "per_channel", "opset"), [("q8", False, 9), ("int8", False, 21), ("uint8", True, 21)]
)
def test_a_convolution(convert, mode, per_channel, opset):
    x = normal(2, 4, 8, 8)
    source, result = convert(convolution(opset, strides=[2, 1]), mode, per_channel=per_channel)
    assert len(result.nodes("ConvInteger")) == 1
    assert error(run(result.path, x=x), run(source, x=x)) < ROUNDING
    if mode == "q8":
        assert error(run(result.path, x=x), run(by_onnxruntime(source, mode), x=x)) < 1e-6


def test_an_old_opset_is_raised_with_its_weights_unread(convert):
    graph, x = Graph(opset=7), normal(3, 64)
    product = graph.op("MatMul", graph.input("x", x.shape), graph.store("w", normal(64, 100)))
    shifted = graph.op("Add", product, graph.store("offsets", normal(3, 100)))
    source, result = convert(graph.output(graph.op("Clip", shifted, min=-5.0)), "uint8")
    assert result.model.opset_import[0].version == 11
    assert error(run(result.path, x=x), run(source, x=x)) < ROUNDING


def test_a_graph_that_cannot_leave_opset_6_stays_in_it(convert, caplog):
    graph, x = Graph(opset=6), normal(3, 64)
    product = graph.op("MatMul", graph.input("x", x.shape), graph.store("w", normal(64, 100)))
    source, result = convert(graph.output(graph.op("Affine", product, alpha=2.0)), "q8w")
    assert "cannot be raised from opset 6" in caplog.text
    assert error(run(result.path, x=x), run(source, x=x)) < ROUNDING


def test_per_channel_keeps_a_small_filter_beside_a_large_one(tmp_path):
    graph, x = convolution(), normal(2, 4, 8, 8)
    graph.tensors["kernel"][0] *= 1000
    errors = []
    for per_channel in (False, True):
        source, result = converted(
            graph, tmp_path / str(per_channel), "q8", per_channel=per_channel
        )
        errors.append(error(run(result.path, x=x)[:, 1:], run(source, x=x)[:, 1:]))
    assert errors[0] > 0.5
    assert errors[1] < ROUNDING


@pytest.mark.parametrize(
    ("outlier", "per_channel", "told"), [(50, None, True), (50, False, False), (1, None, False)]
)
def test_a_loss_to_one_scale_is_told(convert, monkeypatch, outlier, per_channel, told):
    said, weight = [], normal(64, 64)
    monkeypatch.setattr("modelkiln.contract.progress.warn", said.append)
    weight[0] *= outlier
    convert(linear(weight), "q8", per_channel=per_channel)
    assert ["1 of 1 weights" in line and "--per_channel" in line for line in said] == [True] * told


@pytest.mark.parametrize(("mode", "per_channel"), [("q8", False), ("uint8", True)])
def test_a_tied_bfloat16_decoder(convert, mode, per_channel):
    source, result = convert(decoder(dtype=ml_dtypes.bfloat16), mode, per_channel=per_channel)
    assert [module(node) for node in result.nodes("MatMulInteger")][-2:] == ["down", "head"]
    assert (
        len(result.nodes("DynamicQuantizeLinear")) == 5
    )  # q, k and v share one, as do gate and up
    large = [array for array in result.tensors.values() if array.size >= VOCABULARY * HIDDEN]
    assert [array.dtype for array in large] == [np.uint8]
    assert result.skipped == {}
    # Its channels are very uneven, and there are eight linears in a row.
    assert error(decode(result.path), decode(source)) < (4 if per_channel else 8) * ROUNDING


@pytest.mark.parametrize("per_channel", [False, True])
def test_every_table_but_the_rotary_angles(convert, per_channel):
    graph = Graph()
    ids = graph.input("positions", [2, "tokens"], INT64)
    for name in ("learned", "rotary.cos"):
        graph.output(graph.op("Gather", graph.store(name, normal(9, 20) + 1), ids))
    _, result = convert(graph, "uint8", per_channel=per_channel)
    assert list(result.skipped.values()) == [["rotary.cos"]]
    ids = np.array([[0, 8], [-1, 3]])
    assert error(run(result.path, positions=ids), graph.tensors["learned"][ids]) < 0.01
    assert run(result.path, positions=ids[:, :0]).shape == (2, 0, 20)


@pytest.mark.parametrize("mode", ["uint8", "bnb4"])
def test_a_float16_graph_stays_float16(convert, mode):
    x = normal(3, 64).astype(np.float16)
    source, result = convert(linear(normal(16, 64).astype(np.float16)), mode)
    assert run(result.path, x=x).dtype == np.float16
    assert error(run(result.path, x=x), run(source, x=x)) < {"bnb4": 0.12}.get(mode, ROUNDING)


@pytest.mark.parametrize("operator", ["LSTM", "Attention"])
def test_onnxruntime_does_its_own_operators(convert, operator):
    graph, x = Graph(), normal(4, 2, 16)
    graph.input("x", x.shape)
    if operator == "LSTM":
        weights = [graph.store(name, normal(2, 64, 16, seed=ord(name)) / 4) for name in "wr"]
        outputs = graph.op(
            "LSTM", "x", *weights, out=["y", "", "c"], hidden_size=16, direction="bidirectional"
        )
    else:
        weights = [graph.store("w", normal(16, 48) / 4), graph.store("b", normal(48))]
        outputs = graph.op("Attention", "x", *weights, out=["y"], num_heads=2, domain=MICROSOFT)
    for name in filter(None, outputs):
        graph.output(graph.op("Neg", name))
    source, result = convert(graph, "uint8", per_channel=True)
    assert result.nodes({"LSTM": "DynamicQuantizeLSTM", "Attention": "QAttention"}[operator])
    assert all(array.size < 200 for array in result.tensors.values() if array.dtype == np.float32)
    found, expected = (session(path).run(None, {"x": x}) for path in (result.path, source))
    assert max(map(error, found, expected)) < ROUNDING


@pytest.mark.parametrize("mode", ["q8", "bnb4"])
def test_nan_is_refused_naming_the_tensor(convert, mode):
    weight = normal(9, 40)
    weight[4, 3] = np.nan
    with pytest.raises(DamagedFileError, match="'w' holds NaN or infinity in output channel 4"):
        convert(linear(weight), mode)


@pytest.mark.parametrize("mode", ["uint8", "bnb4"])
def test_a_weight_of_zeros(convert, mode):
    assert not run(
        convert(linear(np.zeros((4, 32), np.float32)), mode)[1].path, x=normal(2, 32)
    ).any()


@pytest.mark.parametrize(
    ("shape", "block_size", "quant_type"),
    [((7, 8), None, None), ((7, 101), 16, 0), ((300, 100), 128, "nf4"), ((300, 96), 256, "fp4")],
)
def test_bnb4_gives_what_onnxruntimes_quantizer_does(
    convert, monkeypatch, shape, block_size, quant_type
):
    monkeypatch.setattr("modelkiln.quantize.blocks._CHUNK_VALUES", 512)
    weight = normal(*shape)
    _, result = convert(linear(weight), "bnb4", block_size=block_size, quant_type=quant_type)
    (node,) = result.nodes("MatMulBnb4")
    block, kind = block_size or 64, int(quant_type in (None, "nf4"))
    assert attributes(node) == {
        "N": shape[0],
        "K": shape[1],
        "block_size": block,
        "quant_type": kind,
    }
    identity = np.eye(shape[1], dtype=np.float32)
    ours = run(result.path, x=identity)
    assert error(ours.T, weight) < (0.11 if kind else 0.15)

    codes, peaks = (np.zeros_like(result.tensors[name]) for name in node.input[1:])
    quantize_matmul_bnb4(codes, weight.ravel(), peaks, block, kind, *shape)
    for tensor in result.model.graph.initializer:
        theirs = codes if tensor.data_type == TensorProto.UINT8 else peaks
        tensor.CopyFrom(numpy_helper.from_array(theirs, tensor.name))
    assert np.mean(ours != run(result.model, x=identity)) < 1e-4  # a tie may go either way


@pytest.mark.parametrize(("tied", "head_bits"), [(True, 4), (False, 4), (False, 8)])
def test_bnb4_has_the_head_and_the_embedding_of_q4(convert, tied, head_bits):
    source, result = convert(decoder(tied, dtype=ml_dtypes.bfloat16), "bnb4", head_bits=head_bits)
    in_blocks = [attributes(node)["bits"] for node in result.nodes("MatMulNBits")]
    assert in_blocks == ([head_bits] if tied or head_bits == 8 else [])
    assert len(result.nodes("MatMulBnb4")) == 8 - len(in_blocks)
    assert result.skipped == {}
    # NF4 has blocks of 64 and no search for their scales, so it loses somewhat more than q4.
    q4, expected = quantize(source, source.parent / "q4", head_bits=head_bits), decode(source)
    assert error(decode(result.path), expected) < 2 * error(decode(q4.graph()), expected)


@pytest.mark.slow
@pytest.mark.hub
def test_every_mode_of_minilm_as_another_tool_exported_it(tmp_path):
    hub = pytest.importorskip("huggingface_hub", reason="the model comes from the Hub")
    files = ["onnx/model.onnx", "onnx/model_quantized.onnx", "tokenizer.json"]
    *_, last = (hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in files)
    folder = Path(last).parent
    text = "The quick brown fox jumps over the lazy dog, and then it sleeps until the evening."
    ids = np.array([Tokenizer.from_file(str(folder / files[2])).encode(text).ids[:19]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    expected, published = (run(folder / name, **feed) for name in files[:2])

    limits = {"fp16": 0.005, "q4": 0.35, "q4f16": 0.35, "bnb4": 0.35}
    # The published q8 file was made with these two flags.
    limits |= dict.fromkeys(["q8", "uint8"], 1.2 * error(published, expected))
    options = {"per_channel": True, "reduce_range": True, "flat": True, "parts": "*"}
    graphs = quantize(folder / "onnx", tmp_path, list(limits), **options).graphs
    for mode, limit in limits.items():
        assert error(run(graphs[mode], **feed), expected) < limit, mode
    assert graphs["q8"].stat().st_size < 1.01 * (folder / files[1]).stat().st_size
