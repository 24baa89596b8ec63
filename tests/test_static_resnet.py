"""A small run of benchmarks/static_int8.py, and image preparation against transformers."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
from quantize_graphs import Graph

from modelkiln.export.checkpoint import locate
from modelkiln.quantize.running.pictures import Preprocessor, made_up_image

IMAGE = ir.val("pixel_values", ir.DataType.FLOAT, ir.Shape(["batch", 3, 224, 224]))
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "resample": 3}


def resnet(checkpoint):
    """Written by hand, as tracing it takes longer than all the rest."""
    from safetensors.numpy import load_file

    graph, tensors = Graph(), load_file(checkpoint / "model.safetensors")

    def stored(module, *names):
        return [graph.store(f"{module}.{name}", tensors[f"{module}.{name}"]) for name in names]

    def conv(module, x, stride=1):
        (weight,) = stored(f"resnet.{module}.convolution", "weight")
        pads, names = [tensors[weight].shape[2] // 2] * 4, ("running_mean", "running_var")
        x = graph.op("Conv", x, weight, pads=pads, strides=[stride] * 2)
        norm = stored(f"resnet.{module}.normalization", "weight", "bias", *names)
        return graph.op("BatchNormalization", x, *norm)

    x = conv("embedder.embedder", graph.input("pixel_values", ["batch", 3, 224, 224]), 2)
    x = graph.op("MaxPool", graph.op("Relu", x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 1 + (stage > 0 == block)
            inner = graph.op("Relu", conv(f"{name}.layer.0", x))
            inner = graph.op("Relu", conv(f"{name}.layer.1", inner, stride))
            inner = conv(f"{name}.layer.2", inner)
            x = x if block else conv(f"{name}.shortcut", x, stride)
            x = graph.op("Relu", graph.op("Add", inner, x))
    x = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    head = stored("classifier.1", "weight", "bias")
    return graph.output(graph.op("Gemm", x, *head, transB=1, out="logits"))


@pytest.mark.slow
@pytest.mark.hub
def test_resnet_50_keeps_its_classes_on_other_photographs(tmp_path):
    pytest.importorskip("skimage", reason="the photographs come with scikit-image")
    from benchmarks import static_int8 as benchmark

    checkpoint = locate(benchmark.MODEL, prefer_cached=True, check=None).folder
    source = resnet(checkpoint).save(tmp_path / "fp32/model.onnx")
    shutil.copy(checkpoint / "preprocessor_config.json", source.parent)
    photographs = benchmark.scikit_photographs()
    result = benchmark.calibrated(source.parent, photographs[::2], 3, tmp_path)
    prepare = Preprocessor.of(source.parent, IMAGE)
    crops = benchmark.crops(photographs[1::2], 5, seed=1)
    images = np.concatenate([prepare(np.asarray(crop)) for crop in crops])
    exact, rounded = (
        benchmark.logits(benchmark.open_session(g, 1), images) for g in (source, result)
    )
    assert set(exact[:5].argmax(1)) <= {281, 282, 285}  # ImageNet's cats: the graph is right
    # Ten crops, half of them near a tie, cannot show a rate of 95%. The benchmark measures that.
    second, first = np.sort(exact)[:, -2:].T
    decided = first - second > 1
    assert decided.sum() >= 4
    assert (exact.argmax(1) == rounded.argmax(1))[decided].all()
    assert (rounded - exact).std() < 0.2 * exact.std()


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ConvNext", {"size": 224, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}),
        ("ViT", {"size": 224}),
        ("CLIP", {"size": 224, "crop_size": 224, "do_center_crop": True}),
        ("DeiT", {"size": {"height": 256, "width": 250}, "crop_size": 224, "do_center_crop": True}),
    ],
)
def test_images_are_prepared_as_transformers_prepares_them(family, config, tmp_path):
    import transformers

    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config | STATISTICS))
    image = (made_up_image(0, 128)[:93] * 255).astype(np.uint8)
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(tmp_path)
    expected = processor(image, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(Preprocessor.of(tmp_path, IMAGE)(image), expected, atol=1e-6)
