"""Graphs that were slimmed, quantized, cut to fit a GPU and merged still make engines."""

import json

import numpy as np
import onnx
import onnx_ir
import pytest
from export_reference import CASES, TOLERANCE, write_tiny
from parity_checks import PRECISE, distance, operations, stock, with_float_activations

from modelkiln.contract import UnsupportedError
from modelkiln.engine import Engine, build
from modelkiln.engine.lowering.translate import translate
from modelkiln.export import export, passes
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch


def assert_survives_the_gpu_fix(checkpoint, bundle, mode, binding, folder):
    """Weights over `binding` bytes are cut, and the engine has them whole again."""
    graph = bundle.graph(mode)
    assert passes.check_gpu_buffers(graph, max_binding_size=binding)
    passes.fix_gpu_buffers(graph, max_binding_size=binding)
    passes.merge(graph)
    ids = np.random.default_rng(0).integers(500, size=40).tolist()
    with Engine.load(build(bundle, folder / "engine", **PRECISE)) as engine:
        exact = stock(with_float_activations(bundle, folder / "float"), ids)
        assert distance(engine.logits(ids), exact) < TOLERANCE
    ops = operations(folder / "engine")
    linears = [op for op in ops if op["kind"] == "linear"]
    assert (len(linears), sum("layer" in op for op in ops)) == (4 * 2 + 1, 2)
    (table,) = (op["weight"] for op in ops if op["kind"] == "embed")
    tied = json.loads((checkpoint / "config.json").read_text())["tie_word_embeddings"]
    assert (table == linears[-1]["weight"]) == tied


@pytest.mark.parametrize(
    ("family", "dialect"),
    # Slimming finds most to change in the standard dialect. These four have every fused operator.
    [(family, "standard") for family in CASES]
    + [(family, "onnxruntime") for family in ("llama", "gemma2", "phi3", "gpt2")],
)
def test_every_family_after_the_stages_of_a_recipe(tmp_path, family, dialect):
    settings = CASES[family][2 if family == "phi3" else 0] | {"max_position_embeddings": 40}
    checkpoint = write_tiny(tmp_path / "checkpoint", family, **settings)
    bundle = export(checkpoint, tmp_path / "bundle", dialect=dialect)
    passes.slim(bundle.graph(), compare=False)
    small = quantize(bundle, tmp_path / "small", "q4f16")
    assert_survives_the_gpu_fix(checkpoint, small, "q4f16", 6000, tmp_path)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("mode", "binding"), [("fp32", 12_000), ("fp16", 12_000), ("q4", 3000)])
def test_weights_in_many_pieces(tmp_path, mode, binding, tied):
    settings = {"tie_word_embeddings": tied, "max_position_embeddings": 40, "vocab_size": 509}
    checkpoint = write_tiny(tmp_path / "checkpoint", dtype="bfloat16", **settings)
    bundle = export(checkpoint, tmp_path / "bundle")
    bundle = bundle if mode == "fp32" else quantize(bundle, tmp_path / "small", mode)
    assert_survives_the_gpu_fix(checkpoint, bundle, mode, binding, tmp_path)


def test_a_lookup_in_pieces_with_any_other_number_is_refused(tmp_path):
    checkpoint = write_tiny(tmp_path / "checkpoint", tie_word_embeddings=True, num_hidden_layers=1)
    graph = export(checkpoint, tmp_path / "bundle").graph()
    passes.fix_gpu_buffers(graph, max_binding_size=50_000)
    model = onnx.load(graph)
    translate(onnx_ir.from_proto(model).graph, "G")
    numbers = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    assert len(numbers) >= 10
    for tensor in numbers:
        value = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(value + 1)))
        with pytest.raises(UnsupportedError, match="stops at node"):
            translate(onnx_ir.from_proto(model).graph, "G")
        tensor.CopyFrom(onnx.numpy_helper.from_array(value))
