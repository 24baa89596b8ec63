"""What each family's graphs promise beside parity: operators, metadata and padded batches."""

import numpy as np
import onnx
import onnxruntime
import pytest
from export_reference import (
    CASES,
    DIALECTS,
    TOLERANCE,
    onnxruntime_logits,
    relative_error,
    transformers_logits,
    write_tiny,
)
from safetensors.numpy import load_file

from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.export import export

pytestmark = pytest.mark.torch

WEBGPU_BUFFERS = 8
LENGTHS = (20, 13, 1)  # of the prompts in a batch
STEPS = 6
RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


@pytest.fixture(scope="module", params=CASES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    """The family's typical checkpoint, and its bundle in each dialect."""
    folder = tmp_path_factory.mktemp(family)
    checkpoint = write_tiny(folder / "checkpoint", family, **CASES[family][0])
    return checkpoint, {name: export(checkpoint, folder / name, dialect=name) for name in DIALECTS}


def test_the_standard_dialect_is_plain_onnx(model):
    path = model[1]["standard"].graph()
    onnx.checker.check_model(path, full_check=True)
    proto = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 21)]
    assert not proto.functions
    assert max(len(node.input) + len(node.output) for node in proto.graph.node) <= WEBGPU_BUFFERS
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer]
    largest = max(np.abs(array).max() for array in arrays if array.dtype.kind == "f")
    assert largest <= np.finfo(np.float16).max


def test_every_linear_names_its_module_and_its_rows(family, model):
    stored = load_file(model[0] / "model.safetensors")
    graph = onnx.load(model[1]["onnxruntime"].graph()).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    transposed = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Transpose"}
    linears = [node for node in graph.node if node.op_type == "MatMul"]
    gated = any(name.endswith(("gate_proj.weight", "gate_up_proj.weight")) for name in stored)
    assert len(linears) == (15 if gated else 13)
    for node in linears[:-1]:  # the head may be tied
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        weight = stored[f"{metadata[MODULE_KEY]}.weight"]
        weight = weight.T if family == "gpt2" else weight
        start, end = map(int, metadata.get("modelkiln.rows", f"0:{len(weight)}").split(":"))
        assert np.array_equal(values[transposed[node.input[1]]], weight[start:end])


def test_each_row_of_a_padded_batch_equals_its_own_run(model):
    checkpoint, bundles = model
    width = max(LENGTHS)
    sequences = np.random.default_rng(0).integers(512, size=(len(LENGTHS), width + STEPS))
    expected = transformers_logits(checkpoint, sequences)
    right = np.arange(width) < np.array(LENGTHS)[:, None]
    # GroupQueryAttention takes padding only on the right, and moves no cache to close the gap.
    for dialect, prompts, steps in [
        ("standard", right, STEPS),
        ("standard", right[:, ::-1], STEPS),
        ("onnxruntime", right, 0),
    ]:
        mask = np.pad(prompts, [(0, 0), (0, steps)], constant_values=True)
        ids = np.take_along_axis(sequences, np.maximum(mask.cumsum(axis=1) - 1, 0), axis=1) * mask
        chunks = [width, *[1] * steps]
        found = onnxruntime_logits(bundles[dialect], ids, chunks, mask=mask.astype(np.int64))
        # Before 1.28, GroupQueryAttention may give a padding token what was in its memory.
        if dialect == "standard" or RELEASE >= (1, 28):
            assert np.isfinite(found).all()  # a token of left padding sees nothing at all
        for row, length in enumerate(LENGTHS):
            assert (
                relative_error(found[row, mask[row]], expected[row, : length + steps]) < TOLERANCE
            )
