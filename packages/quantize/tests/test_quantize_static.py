"""Static int8, against the float graph in stock onnxruntime."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gptq_graphs import add_tokenizer, behind_if, correlated, language_model
from onnx import numpy_helper
from PIL import Image
from quantize_graphs import INT64, Graph, error, linear, normal, run

from modelkiln.contract import DamagedFileError, InputError, UnsupportedError
from modelkiln.quantize import pipeline, quantize
from modelkiln.quantize.running.pictures import made_up_image
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.static.observer import Histogram

SEEN, UNSEEN = normal(32, 3, 8, 8), normal(8, 3, 8, 8, seed=1)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(graph, data, **options):
    """The source's path, the result's, and the report."""
    source = graph.save(Path("in/model.onnx"))
    if isinstance(data, dict):
        np.savez("data.npz", **data)
    calibration = Path("data.npz" if isinstance(data, dict) else data)
    settings = Settings.checked("qdq", threads=1, calibration=calibration, **options)
    report = pipeline.run(source, Path("out"), settings)
    return source, report.bundle.graph(), report.as_json()["parts"]["model"]


def kernels(path):
    """The operators that onnxruntime makes of the graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return Counter(n.op_type for n in onnx.load("fused.onnx", load_external_data=False).graph.node)


def tensors(path):
    return {one.name: numpy_helper.to_array(one) for one in onnx.load(path).graph.initializer}


def convnet(opset=21, spread=0.0, classes=100):
    """A residual block and an inverted one. `spread` makes channels uneven, but not the result."""
    graph, sizes = Graph(opset), np.exp(spread * normal(16)).astype(np.float32)

    def conv(name, x, inputs, side=1, group=1, before=1, after=1):
        weight = normal(16, inputs // group, side, side, seed=sum(name.encode()))
        weight *= np.reshape(after, (-1, 1, 1, 1)) / np.reshape(before, (-1, 1, 1))
        stored = graph.store(name, weight / np.float32((inputs // group) ** 0.5 * side))
        return graph.op("Conv", x, stored, group=group, pads=[side // 2] * 4)

    def relu6(x):
        return graph.op("Clip", x, *(graph.store(f"c{n}", np.float32(n)) for n in (0, 6)))

    x = conv("stem", graph.input("x", ["batch", 3, 8, 8]), 3, 3)
    vectors = {"gain": sizes, "shift": normal(16) * sizes / 4, "mean": normal(16, seed=1) / 4}
    stored = [graph.store(*pair) for pair in (*vectors.items(), ("variance", sizes * 0 + 2))]
    x = graph.op("Relu", graph.op("BatchNormalization", x, *stored))
    x = graph.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    inner = graph.op("Relu", conv("first", x, 16, 3, before=sizes, after=sizes[::-1]))
    inner = conv("second", inner, 16, before=sizes[::-1], after=sizes)
    x = graph.op("Relu", graph.op("Add", x, inner))
    x = relu6(conv("depthwise", relu6(conv("wide", x, 16, before=sizes)), 16, 3, group=16))
    x = graph.op("Flatten", graph.op("GlobalAveragePool", conv("grouped", x, 16, group=2)))
    head = graph.store("head", normal(classes, 16)), graph.store("bias", normal(classes) / 4)
    return graph.output(graph.op("Gemm", x, *head, transB=1, out="logits"))


@pytest.mark.parametrize(("opset", "spread"), [(21, 0), (11, 0), (21, 2)])
def test_a_convnet_runs_in_integer_kernels(opset, spread):
    source, result, report = converted(convnet(opset, spread), {"x": SEEN}, evaluate=True)
    assert error(run(result, x=UNSEEN), run(source, x=UNSEEN)) < 0.03
    found = kernels(result)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"]) == (6, 1, 1)
    assert not {"Conv", "Relu", "Clip", "BatchNormalization"} & set(found)
    assert {node.domain for node in onnx.load(result).graph.node} == {""}
    stored = tensors(result)
    assert (stored["first.int8"].dtype, stored["first.scale"].shape) == (np.int8, (16,))
    assert stored["first.int8"].min() >= -127
    assert not stored["first.zero_point"].any()
    assert report["skipped"] == {}
    assert report["eval"]["data"].startswith("the calibration data, 32 samples")
    assert all(layer["result_sqnr_db"] > 20 for layer in report["layers"])


def test_a_small_classifier_stays_float():
    _, result, report = converted(convnet(classes=10), {"x": SEEN})
    found = kernels(result)
    assert (found["QLinearConv"], found["Gemm"], found["QGemm"]) == (6, 1, 0)
    assert [reason.split(",")[0] for reason in report["skipped"]] == ["the classifier"]


@pytest.mark.parametrize("shape", [(4, 64), (4, 7), (4, 8, 3, 3), (4, 3, 3, 3)])
def test_extreme_values_do_not_saturate_16_bit_sums(shape):
    """Equal weights times inputs of 255 are what x86 without VNNI gets wrong."""
    graph, sample = Graph(), (1, shape[1], *[4] * (len(shape) - 2))
    x, weight = graph.input("x", sample), graph.store("w", np.ones(shape, np.float32))
    graph.output(
        graph.op("Conv", x, weight) if shape[2:] else graph.op("Gemm", x, weight, transB=1)
    )
    full = np.ones(sample, np.float32)
    source, result, _ = converted(graph, {"x": full})
    assert error(run(result, x=full), run(source, x=full)) < 0.01
    rows = np.moveaxis(tensors(result)["w.int8"], 1, -1).reshape(4, -1).astype(int)
    assert 255 * np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() <= 32767


@pytest.mark.parametrize("name", ["add", "add_mul"])
def test_graphs_without_weights(name):
    graph = Graph()
    a, x, b = (graph.input(one, [4, 4]) for one in "axb")
    first = graph.op("MatMul" if name == "add_mul" else "Add", a, x)
    graph.output(graph.op("Add", first, b, out="y"))
    data = {one: normal(65, 4, 4, seed=ord(one)) for one in "axb"}
    source, result, report = converted(graph, {one: rows[1:] for one, rows in data.items()})
    feed = {one: rows[0] for one, rows in data.items()}
    assert 0 < error(run(result, **feed), run(source, **feed)) < 0.03
    assert tensors(result)["y.zero_point"].dtype == np.int8
    assert not {"Add", "MatMul"} & set(kernels(result))
    assert (report["activations"], report["weight_error"]) == (5, None)


def test_error_feedback_beats_rounding_each_weight_alone():
    weight, x = normal(32, 64), correlated(64, 64, seed=2)
    _, result, _ = converted(linear(weight), {"x": correlated(512, 64, seed=1)})
    stored = tensors(result)
    scaled = weight.T / stored.get("x.balance", np.ones(64))[:, None]
    plain = np.rint(scaled / stored["w.scale"])
    ours, alone = (
        error(x @ (q * stored["w.scale"]), x @ scaled) for q in (stored["w.int8"], plain)
    )
    assert ours < 0.7 * alone


def test_one_channel_1000_times_the_rest_is_balanced():
    sizes = np.where(np.arange(64) == 5, 1000, 1).astype(np.float32)
    x = normal(8, 64, seed=1) * sizes
    source, result, _ = converted(linear(normal(32, 64) / sizes), {"x": normal(256, 64) * sizes})
    assert error(run(result, x=x), run(source, x=x)) < 0.03


def test_the_histogram_finds_the_range_of_least_error():
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    histogram = Histogram(values.min(), values.max())
    histogram.add(values)

    def noise(low, high):
        step = (high - low) / 255
        return np.mean(np.square(np.rint(np.clip(values, low, high) / step) * step - values))

    least = min(noise(-top, top) for top in np.arange(5, 14, 0.25))
    assert noise(*histogram.best_range()) < 1.02 * least < noise(values.min(), values.max())


def test_first_layers_that_cause_the_noise_stay_float():
    """The second convolution takes the small difference of two large channels."""
    graph = Graph()
    near = np.float32([[1, 0, 0], [1, 0.01, 0]]).reshape(2, 3, 1, 1)
    x = graph.op("Conv", graph.input("x", ["batch", 3, 8, 8]), graph.store("near", near))
    x = graph.op("Conv", x, graph.store("apart", np.float32([-100, 100]).reshape(1, 2, 1, 1)))
    x = graph.op("Conv", x, graph.store("wide", normal(64, 1, 3, 3)))
    source, result, report = converted(graph.output(x), {"x": SEEN})
    assert error(run(result, x=UNSEEN), run(source, x=UNSEEN)) < 0.04
    ((reason, names),) = report["skipped"].items()
    assert "among the first layers" in reason
    assert names == ["near", "apart"]
    assert [layer["name"] for layer in report["layers"]] == ["wide"]


def test_options_are_honoured():
    options = {"reduce_range": True, "per_channel": False, "overrides": ["first=fp32"]}
    source, result, report = converted(convnet(), {"x": SEEN}, op_block_list="Gemm", **options)
    assert error(run(result, x=UNSEEN), run(source, x=UNSEEN)) < 0.06
    reasons = {"named by --override": ["first"], "on the operator block list": ["head"]}
    assert report["skipped"] == reasons
    stored = tensors(result)
    assert (np.abs(stored["wide.int8"]).max(), stored["wide.scale"].shape) == (63, ())


def test_an_encoder_calibrates_on_lines_of_text():
    graph = Graph()
    ids = graph.input("input_ids", ["batch", "tokens"], INT64)
    graph.input("attention_mask", ["batch", "tokens"], INT64)
    x = graph.op("Gather", graph.store("table", normal(96, 32)), ids)
    inner = graph.op("Gelu", graph.op("MatMul", x, graph.store("up", normal(32, 64) / 6)))
    graph.output(graph.op("Add", x, graph.op("MatMul", inner, graph.store("down", normal(64, 32)))))
    Path("in").mkdir()
    add_tokenizer(Path("in"))
    Path("in/config.json").write_text('{"max_position_embeddings": 10}')
    Path("lines.txt").write_text("w1\n\n" + " ".join(f"w{n}" for n in range(96)))
    source, result, report = converted(graph, "lines.txt")
    feed = {"input_ids": np.arange(96)[None], "attention_mask": np.ones((1, 96), int)}
    assert error(run(result, **feed), run(source, **feed)) < 0.03
    assert kernels(result)["MatMulIntegerToFloat"] == 2
    assert [layer["role"] for layer in report["layers"]] == ["embedding", "linear", "linear"]
    assert (report["calibration"], report["skipped"]) == ("2 lines of lines.txt", {})


def test_a_folder_of_images_is_prepared_as_the_config_says():
    images = [(made_up_image(seed, 8) * 255).astype(np.uint8) for seed in range(3)]
    for folder in ("in", "photos/more"):
        Path(folder).mkdir(parents=True)
    for name, image in zip(("a.png", "b.PNG", "more/c.bmp"), images, strict=True):
        Image.fromarray(image).save(Path("photos", name))
    for name in ("labels.csv", "._a.png"):
        Path("photos", name).write_text("not an image")
    config = {"size": 8, "rescale_factor": 2**-8, "image_mean": [0, 0.5, 1], "image_std": 0.25}
    Path("in/preprocessor_config.json").write_text(json.dumps(config))
    _, result, report = converted(convnet(), "photos")
    assert report["calibration"].startswith("3 images in photos")
    from_images = tensors(result)["x.scale"]
    pixels = ((np.stack(images) / 256 - [0, 0.5, 1]) * 4).transpose(0, 3, 1, 2)
    assert from_images == pytest.approx(tensors(converted(convnet(), {"x": pixels})[1])["x.scale"])
    Path("photos/cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(DamagedFileError, match=r"cut\.jpg"):
        converted(convnet(), "photos")


def test_bad_calibration_is_refused():
    broken = SEEN.copy()
    broken[3, 0, 0, 0] = np.nan
    for graph, data, kind, message in [
        (convnet(), {"x": broken}, InputError, "holds NaN"),
        (convnet(), {"x": SEEN * 1e30}, InputError, "overflows or is NaN"),
        (convnet(), {"y": SEEN}, InputError, "Name one array after each input"),
        (convnet(), {"x": SEEN[..., 1:]}, InputError, r"takes x float \[batch,3,8,8\]"),
        (linear(normal(4, 8) * np.inf), {"x": normal(2, 8)}, DamagedFileError, "'w' holds NaN"),
    ]:
        with pytest.raises(kind, match=message):
            converted(graph, data)
    with pytest.raises(UnsupportedError, match="inside an If"):
        converted(behind_if(linear(normal(4, 8))), {"x": normal(1, 8), "flag": np.ones(1, bool)})
    with pytest.raises(UnsupportedError, match="is for vision and encoder models"):
        quantize(language_model(Path("lm")), "out", "qdq", calibration="data.npz")
    with pytest.raises(InputError, match="--calibration"):
        quantize("in", "out", "qdq")
    assert not Path("out").exists()
