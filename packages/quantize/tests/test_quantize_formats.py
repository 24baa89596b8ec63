"""Block sizes, zero points, overrides, and the options that each mode takes."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from quantize_graphs import (
    FLOAT,
    INT64,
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
)

from modelkiln.contract import InputError, UnsupportedError
from modelkiln.contract.onnx_files import save_model
from modelkiln.quantize import pipeline, quantize
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.formats import choose_formats
from modelkiln.quantize.rewrite import rewrite
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.sites import Tables
from modelkiln.quantize.source import open_part


@pytest.fixture
def convert(tmp_path):
    return lambda graph, *mode, **options: converted(graph, tmp_path, *mode, **options)


def formats(result):
    """What each linear has become."""
    nodes = (node for node in result.model.graph.node if module(node))
    return {module(node): attributes(node).get("bits", node.op_type) for node in nodes}


@pytest.mark.parametrize(("mode", "symmetric"), [("q4", True), ("q4", False), ("q8w", False)])
@pytest.mark.parametrize(("width", "block"), [(8, 16), (96, 32), (100, 64), (576, 128), (576, 256)])
def test_every_block_size_matches_unpack_and_multiply(convert, mode, symmetric, width, block):
    weight, x = normal(7, width), normal(5, width)
    options = {"block_size": block, "is_symmetric": symmetric, "accuracy_level": 0}
    _, result = convert(linear(weight), mode, **options)
    (node,) = result.nodes("MatMulNBits")
    assert attributes(node).keys() == {"K", "N", "bits", "block_size"}
    assert (attributes(node)["block_size"], len(node.input)) == (block, 3 if symmetric else 4)
    assert error(result.weight(node), weight) < (0.11 if mode == "q4" else 0.007)
    for rows in (x, x[:1]):
        assert error(run(result.path, x=rows), rows @ result.weight(node).T) < 1e-5


def test_zero_points_lose_less(tmp_path):
    def loss(weight, symmetric):
        _, result = converted(linear(weight), tmp_path, is_symmetric=symmetric)
        return error(result.weight(*result.nodes("MatMulNBits")), weight)

    assert loss(normal(64, 128), False) < 0.95 * loss(normal(64, 128), True)
    one_sided = np.abs(normal(64, 128))
    assert loss(one_sided, False) < 0.6 * loss(one_sided, True)


@pytest.mark.parametrize("opset", [5, 9, 13, 21])
@pytest.mark.parametrize(
    ("mode", "width", "block", "symmetric"),
    [("q4", 40, 32, True), ("q4", 40, 16, False), ("q4", 128, 64, False), ("q8w", 40, 16, False)],
)
def test_an_embedding_gives_the_rows_of_its_tied_linear(
    convert, opset, mode, width, block, symmetric
):
    graph = Graph(opset)
    ids, table = (
        graph.input("input_ids", ["batch", "tokens"], INT64),
        graph.store("t", normal(9, width)),
    )
    rows = graph.op("Gather", table, ids)
    graph.output(rows).output(graph.op("MatMul", rows, graph.op("Transpose", table)))
    head_bits = {"q4": 4, "q8w": 8}[mode]
    _, result = convert(graph, mode, head_bits=head_bits, block_size=block, is_symmetric=symmetric)
    stored, ids = result.weight(*result.nodes("MatMulNBits")), np.array([[0, 8, 3], [3, -1, 2]])
    for some in (ids, ids[:, :0], ids[:0], ids[:0, :0]):
        np.testing.assert_array_equal(run(result.path, input_ids=some), stored[some])


def test_q4f16_with_zero_points(convert):
    source, result = convert(decoder(), "q4f16", head_bits=4, block_size=16, is_symmetric=False)
    assert error(decode(result.path), decode(source)) < 0.25


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("q4", {}),
        ("q4", {"block_size": 16, "is_symmetric": False}),
        ("q8w", {"block_size": 64}),
        ("bnb4", {"quant_type": 0}),
        ("uint8", {"per_channel": True}),
    ],
)
def test_the_recorded_error_is_that_of_what_onnxruntime_computes(tmp_path, mode, options):
    weight = normal(21, 70)
    model = open_part(linear(weight).save(tmp_path / "model.onnx")).model
    found = choose_formats(model.graph, Settings.checked(mode, **options), Tables())
    (matrix,) = found.matrices
    matrix.row_scales, matrix.column_scales = (np.exp(normal(size) / 2) for size in weight.shape)
    with ThreadPoolExecutor(1) as pool:
        rewrite(Editor(model), found, None, pool)
        save_model(model, tmp_path / "out.onnx")
    stored = run(tmp_path / "out.onnx", x=np.eye(70, dtype=np.float32)).T
    lost = stored / matrix.column_scales / matrix.row_scales[:, None] - weight
    assert matrix.error.squared_error == pytest.approx(np.square(lost).sum(), rel=1e-3)
    assert matrix.error.squared_norm == pytest.approx(np.square(weight).sum(), rel=1e-5)


@pytest.mark.parametrize("mode", ["q4", "bnb4", "uint8"])
def test_memory_follows_the_largest_layer(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("modelkiln.quantize.blocks._CHUNK_VALUES", 1 << 13)
    for module_name in ("quantize.source", "contract.manifest"):  # hashing has its own buffer
        monkeypatch.setattr(f"modelkiln.{module_name}.hash_file", lambda path: path.name)
    weight = normal(512, 512)

    def peak(layers):
        graph = Graph()
        x = graph.input("x", [1, 512])
        for layer in range(layers):
            x = graph.op("MatMul", x, graph.store(f"w{layer}", weight))
        source = graph.output(x).save(tmp_path / f"{layers}/model.onnx", external=False)
        tracemalloc.start()
        try:
            quantize(source, tmp_path / f"out{layers}", mode, threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The lesser of two, as Python's table of interned strings may be rebuilt during either.
    peaks = [peak(2), min(peak(10), peak(10))]
    assert weight.nbytes < peaks[1] < 3 * weight.nbytes
    assert peaks[1] - peaks[0] < weight.nbytes / 2  # keeping only the codes would add twice this


def test_an_outlier_is_reported_and_float_activations_can_be_chosen(tmp_path):
    weight, x = normal(16, 64), normal(8, 64)
    weight[:, 0], x[:, 0] = 0, 1000
    source = linear(weight).save(tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=x)

    def outcome(**options):
        settings = Settings.checked("q4", evaluate=tmp_path / "x.npz", **options)
        report = pipeline.run(source, tmp_path / "out", settings)
        found = error(run(report.bundle.graph(), x=x), x @ weight.T)
        reported = report.as_json()["parts"]["model"]["eval"]["sqnr_db"]
        assert reported == pytest.approx(-20 * np.log10(found), abs=0.1)
        return found, str(report)

    found, text = outcome()
    assert found > 0.3
    assert re.search(r"times the rest. For float activations add --accuracy.level", text)
    found, text = outcome(accuracy_level=0)
    assert found < 0.1
    assert "times the rest" not in text


def test_overrides_give_each_weight_its_own_mode(convert):
    overrides = ["[qkv]=q8w", "k=uint8", "o=fp32", "g*=bnb4", "up.weight=fp16", "head=q4"]
    source, result = convert(
        decoder(dtype=ml_dtypes.bfloat16), overrides=overrides, per_channel=True
    )
    assert formats(result) == {
        "q": 8,
        "k": "MatMulInteger",
        "v": 8,
        "o": "MatMul",
        "gate": "MatMulBnb4",
        "up": "MatMul",
        "down": 4,
        "head": 4,
    }
    assert result.skipped == {"named by --override": ["o.weight"]}
    assert [result.tensors[f"{name}.weight"].dtype for name in ("o", "up")] == ["f4", "f2"]
    assert error(decode(result.path), decode(source)) < 0.25


def test_a_pattern_matches_whole_words_of_another_exporters_names(convert):
    graph, layers = Graph(), (1, 12, 2)
    x = graph.input("x", [2, 32])
    for layer in layers:
        weight = graph.store(f"onnx::MatMul_{layer}", normal(32, 32, seed=layer))
        x = graph.op("MatMul", x, weight, name=f"/encoder/layer.{layer}/dense/MatMul")
    source, result = convert(graph.output(x), overrides={"layer.1": "q8w", "layer.2.dense": "fp16"})
    assert [attributes(node)["bits"] for node in result.nodes("MatMulNBits")] == [8, 4]
    assert result.tensors["onnx::MatMul_2"].dtype == np.float16
    assert error(run(result.path, x=normal(2, 32)), run(source, x=normal(2, 32))) < 0.12


def test_overrides_in_fp16(convert):
    source, result = convert(decoder(tied=False), "fp16", overrides={"o": "fp32", "head": "q8w"})
    assert (formats(result)["head"], result.tensors["q.weight"].dtype) == (8, np.float16)
    assert result.tensors["o.weight"].dtype == np.float32
    assert result.record["kept_fp32"]["named by --override"]["MatMul"] == 1
    assert error(decode(result.path), decode(source)) < 0.01


def test_an_override_reaches_a_table_that_would_be_left_alone(convert):
    graph = linear(normal(8, 32))
    ids = graph.input("positions", [2], INT64)
    graph.output(graph.op("Gather", graph.store("learned", normal(9, 32)), ids), FLOAT)
    assert "learned.q8.codes" in convert(graph, overrides={"learned": "q8w"})[1].tensors


def test_a_weight_too_large_for_its_override(convert):
    graph = decoder()
    graph.tensors["o.weight"][0, 0] = 1e5
    with pytest.raises(UnsupportedError, match=r"'o\.weight' holds .* too large for float16"):
        convert(graph, overrides={"o": "fp16"})


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("q4", {"overrides": ["haed=q8w"]}, "'haed=q8w' matches nothing. Did you mean 'head'"),
        ("q4", {"overrides": ["ead=fp32"]}, "matches nothing"),
        ("q4", {"overrides": ["norm3=q8w"]}, "matches only SkipSimplifiedLayerNormalization"),
        ("q4", {"overrides": ["head"]}, "takes PATTERN=MODE"),
        ("q4", {"overrides": ["head=q5"]}, "not 'head=q5'. The modes are q4, q8w"),
        ("q4", {"overrides": ["[z-a]=q4"]}, "bad character range"),
        ("q4", {"block_size": 48}, "--block_size takes 16, 32, 64, 128 or 256, not 48"),
        ("q4", {"block_size": 512}, "not 512"),
        ("q4", {"accuracy_level": 5}, "--accuracy_level takes 0, 1, 2, 3 or 4"),
        ("bnb4", {"quant_type": 2}, "--quant_type takes 0 or 1"),
        ("q4", {"quant_type": 1}, "--quant_type is for the mode bnb4, not q4"),
        ("q4 fp16", {"per_channel": True}, "is for the modes q8, int8, uint8 and qdq, not q4 or"),
        ("bnb4", {"is_symmetric": False}, "--is_symmetric is for"),
        ("q8", {"block_size": 32}, "--block_size is for"),
        ("q8", {"method": "gptq"}, "--method gptq is for"),
        ("q8w", {"target_size": "1MB"}, "--target-size is for the modes q4 and q4f16"),
        ("q4", {"target_size": "big"}, "--target-size must be a size"),
        ("q4", {"calibration": "."}, "--calibration is for --method gptq"),
        ("qdq", {}, "Give it --calibration"),
        ("qdq", {"calibration": ".", "overrides": ["o=q4"]}, "Write --override 'o=fp32'"),
        ([], {}, "no mode ''"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, mode, options, message):
    with pytest.raises(InputError, match=message):
        converted(decoder(), tmp_path, mode, **options)
    assert not (tmp_path / "out").exists()
