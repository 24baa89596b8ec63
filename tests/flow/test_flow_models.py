"""Export, quantize, and run with and without the library: `nox -s test-quantize-flow -- mv2`."""

import gc
import json
from collections import Counter

import numpy as np
import onnx
import pytest

pytestmark = pytest.mark.torch

ADD, LINEAR, EMBEDDING = "com_microsoft_QLinearAdd", "modelkiln_MixedLinear", "modelkiln_Embedding"

# The least SQNR in dB, and the model's own nodes that must run in the library, by its function.
# The counts are the architecture's: residual connections, linear layers and token tables.
# A CNN's small classifier stays float.
CASES = {
    "linear": (35, {LINEAR: 1}),
    "add": (33, {ADD: 1}),
    "add_mul": (32, {ADD: 1}),
    "mv2": (18, {ADD: 10}),
    "resnet50": (18, {ADD: 16}),
    "vit": (31, {LINEAR: 13}),
    "bert": (28, {LINEAR: 12, EMBEDDING: 1}),
}
MAIN_NODES = {LINEAR: ("MatMul", "Gemm"), EMBEDDING: ("Cast",)}


@pytest.fixture(scope="module", autouse=True)
def rare_collections():
    """Importing torch and tracing make millions of objects, which each full collection visits."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*usual)


def sqnr(expected, found):
    """The signal is only what differs between samples, so a constant answer scores 0 dB at best."""
    signal = expected - expected.mean(0)
    return 10 * np.log10(np.square(signal).sum() / np.square(found - expected).sum())


def adds_in(path):
    """The graph's adds before its first rounding, where a CNN may stay float, and those after."""
    before, after, rounded = [], [], set()
    for node in onnx.load(path, load_external_data=False).graph.node:
        if node.op_type == "QuantizeLinear" or rounded.intersection(node.input):
            rounded.update(node.output)
        if node.op_type == "Add":
            (after if node.output[0] in rounded else before).append(node.name or node.output[0])
    return before, after


@pytest.mark.parametrize("name", CASES)
def test_flow(name, quantized_ops, command, work):
    import torch
    from flow_models import MODELS

    from modelkiln.export import export

    least, counts = CASES[name]
    torch.manual_seed(0)
    module, inputs = MODELS[name].module().eval(), MODELS[name].inputs
    held_out = inputs(8)
    np.savez("calibration.npz", **inputs(128))
    np.savez("inputs.npz", **held_out)
    with torch.no_grad():
        expected = module(**held_out).numpy()

    export(module, "float", example_inputs=held_out, output_names=["output"])
    library = ("--so-library", quantized_ops)
    command("quantize", "float", "-oint8", "--mode=qdq", "--calibration=calibration.npz", *library)
    command("build", "--onnx-dir=int8", "--engine-dir=engine", *library)

    def run(*arguments):
        report = command("exec", *arguments, "--inputs=inputs.npz", "-oout.npz", "--json").stdout
        with np.load("out.npz") as saved:
            return saved["output"], json.loads(report)["nodes"]

    plain, delegated = run("int8")
    native, nodes = run("int8", *library)
    carried, engine_nodes = run("engine")

    assert not any(node["function"] for node in delegated)
    rounding = [node for node in nodes if node["operator"].endswith("uantizeLinear")]
    assert rounding and all(node["function"] for node in rounding)
    fused = (n["function"] for n in nodes if n["operator"] in MAIN_NODES.get(n["function"], ()))
    scores = sqnr(expected, plain), sqnr(expected, native)
    print(f"\n{name}: {scores[0]:.1f} dB in onnxruntime, {scores[1]:.1f} dB with the library")
    assert Counter(fused) == {key: count for key, count in counts.items() if key != ADD}
    adds = [n["node"] for n in nodes if (n["operator"], n["function"]) == ("Add", ADD)]
    if ADD in counts:
        before, after = adds_in("int8/onnx/model_qdq.onnx")
        assert adds and adds == after and len(before) + len(after) == counts[ADD]
    else:
        assert not adds  # a transformer's residual stream stays float
    assert engine_nodes == nodes and np.array_equal(carried, native)
    assert min(scores) >= least
    assert sqnr(expected, np.roll(native, 1, 0)) < 0  # the answer to another input would fail


def test_a_decoder_with_the_library(chat_bundle, quantized_ops, command):
    """The native kernels, on the same weights, are the reference."""
    command("quantize", chat_bundle, "-oq4", "--mode=q4")
    command(
        "build", "--onnx-dir=q4", "--engine-dir=native", "--activations=float", "--kv-dtype=fp32"
    )
    command("build", "--onnx-dir=q4", "--engine-dir=divided", "--so-library", quantized_ops)
    np.savez("ids.npz", input_ids=[[5, 9, 2, 7, 7, 30]])
    command("exec", "native", "--inputs=ids.npz", "-onative.npz")
    report = command("exec", "divided", "--inputs=ids.npz", "-odivided.npz", "--json").stdout
    nodes = json.loads(report)["nodes"]
    assert {node["function"] for node in nodes} == {None, "com_microsoft_MatMulNBits", EMBEDDING}
    with np.load("native.npz") as native, np.load("divided.npz") as divided:
        assert sqnr(native["logits"][0], divided["logits"][0]) > 80
