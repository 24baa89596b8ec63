"""Graphs that do not lower. The error names the node, and nothing in a node is ignored."""

import numpy as np
import pytest
from engine_graphs import Graph, decoder
from onnx import TensorProto

from modelkiln.contract import DamagedFileError, UnsupportedError


def assert_stops(built, graph, node, reason):
    with pytest.raises(UnsupportedError) as caught:
        built(graph, backend="native")
    assert f"node {node!r}" in str(caught.value)
    assert reason in str(caught.value)


def full():
    """A decoder with every operator but the float ones."""
    return decoder(storage="q4", layers=1, hidden=72, rotary="node", head_norms=True)


@pytest.mark.parametrize(
    ("node", "attribute", "value", "reason"),
    [
        ("attention0", "softcap", -30.0, "soft cap is negative"),
        ("attention0", "smooth_softmax", 1, "smooth_softmax=1"),
        ("attention0", "qk_output", 1, "qk_output=1"),
        ("attention0", "local_window_size", 0, "window is empty"),
        ("attention0", "num_heads", 0, "0 heads"),
        ("attention0", "num_heads", 5, "5 heads"),
        ("attention0", "kv_num_heads", 3, "group evenly"),
        ("attention0", "kv_num_heads", 1, "32 wide, not 16"),
        ("attention0", "do_rotary", 1, "input 7"),
        ("attention0", "scale", float("nan"), "scale=nan"),
        ("attention0", "softcap", 3e38, "soft cap, 3e+38, is out of range"),
        ("attention0", "softcap", 1e-42, "its scale"),
        ("q0_rotary", "scale", 2.0, "scale=2"),
        ("q0_rotary", "is_packed_batching", 1, "is_packed_batching=1"),
        ("q0_rotary", "rotary_embedding_dim", 8, "another width"),
        ("norm", "axis", 1, "last axis"),
        ("norm", "stash_type", 10, "stash_type=10"),
        ("norm", "epsilon", float("inf"), "epsilon=inf"),
        ("norm", "epsilon", -1.0, "epsilon, -1, is out of range"),
        ("q0_norm.join", "allowzero", 1, "allowzero=1"),
        ("q0", "bits", 2, "2-bit"),
        ("q0", "bits", 8, "64 rows of 72"),
        ("q0", "block_size", 512, "blocks of 512"),
        ("q0", "N", 63, "63 rows"),
        ("q0", "N", "64", "N='64'"),
        ("q0", "K", 70, "72 wide, not 70"),
        ("embed", "gather_axis", 1, "gather_axis=1"),
        ("embed", "quantize_axis", 0, "quantize_axis=0"),
        ("embed", "block_size", 8, "blocks of 8"),
    ],
)
def test_attributes_that_a_plan_cannot_express(built, node, attribute, value, reason):
    graph = full()
    graph.set(node, **{attribute: value})
    assert_stops(built, graph, node, reason)


@pytest.mark.parametrize(
    "node", ["attention0", "q0_rotary", "norm", "middle0", "q0_norm.join", "q0", "embed"]
)
def test_an_attribute_from_a_later_opset(built, node):
    graph = full()
    graph.set(node, causal=0)
    assert_stops(built, graph, node, "causal=0")


@pytest.mark.parametrize(
    ("node", "index", "meaning"),
    [
        ("attention0", 9, "positions"),
        ("attention0", 10, "an attention bias"),
        ("attention0", 11, "head sinks"),
        ("middle0", 3, "a bias"),
        ("q0", 3, "zero points"),
        ("q0", 5, "a bias"),
        ("embed", 3, "zero points"),
        ("unpad", 4, "steps"),
    ],
)
def test_optional_inputs(built, node, index, meaning):
    graph = full()
    graph.connect(node, index, graph.store([2]))
    assert_stops(built, graph, node, meaning if meaning == "zero points" else f"input {index}")


REWIRED = {
    "packed qkv": ("attention0", 1, lambda g: "", "input 1"),
    "computed cache": ("attention0", 3, lambda g: "v0", "cache is computed"),
    "stored positions": ("q0_rotary", 1, lambda g: g.store([[3]]), "position_ids"),
    "tokens as positions": ("q0_rotary", 1, lambda g: "input_ids", "position_ids"),
    "unequal tables": ("q0_rotary", 3, lambda g: g.store(np.ones((9, 8), "f")), "differ"),
    "stored tokens": ("embed", 1, lambda g: g.store([[3]]), "input_ids"),
    "a group order": ("q0", 4, lambda g: g.store([2]), "g_idx"),
    "scalar norm weight": ("norm", 1, lambda g: g.store(np.ones(1, "f")), "72 floats"),
    "slice from 1": ("unpad", 1, lambda g: g.store([1]), "padding"),
    "slice of a whole block": ("unpad", 2, lambda g: g.store([64]), "padding"),
    "slice of tokens": ("unpad", 3, lambda g: g.store([1]), "padding"),
    "tokens joined": ("q0_norm.join", 1, lambda g: g.store([0, -1, 128]), "[0, -1, 128]"),
    "four axes": ("q0_norm.join", 1, lambda g: g.store([0, -1, 4, 16]), "[0, -1, 4, 16]"),
    "heads left split": ("q0_rotary", 0, lambda g: "q0_norm", "split into heads"),
}


@pytest.mark.parametrize(("node", "index", "value", "reason"), REWIRED.values(), ids=REWIRED)
def test_inputs_of_another_kind(built, node, index, value, reason):
    graph = full()
    graph.connect(node, index, value(graph))
    assert_stops(built, graph, node, reason)


def bias_on_a_shared_linear(g, x):
    y = g.linear("y", x, 8, 8)
    return g.op("Mul", y, g.op("Add", g.op("Identity", y), g.vector("b", 8), name="odd"))


def slice_of_a_shared_embedding(g, x):
    x = g.embed(9, 40, "q4", "codes")
    g.nodes["odd"] = g.nodes.pop("unpad")
    g.nodes["odd"].name = "odd"
    return g.op("Mul", g.linear("a", x, 40, 8), g.linear("b", "embed", 64, 8))


SMALL = {
    "unknown operator": (lambda g, x: g.op("Erf", x, name="odd"), "(Erf)"),
    "cast": (lambda g, x: g.op("Cast", x, to=TensorProto.INT32, name="odd"), "(Cast)"),
    "infinite factor": (
        lambda g, x: g.op("Mul", x, g.store(np.float32("inf")), name="odd"),
        "multiplies by inf",
    ),
    "factor past float32": (
        lambda g, x: g.op("Mul", x, g.store(np.float64(1e39)), name="odd"),
        "multiplies by 1e+39",
    ),
    "another GELU": (lambda g, x: g.op("Gelu", x, approximate="quick", name="odd"), "'quick'"),
    "GELU with a bias": (lambda g, x: g.op("FastGelu", x, g.vector("b", 8), name="odd"), "input 1"),
    "stored factor": (lambda g, x: g.op("Mul", x, g.vector("w", 8), name="odd"), "input 1"),
    "bias on no linear": (lambda g, x: g.op("Add", x, g.vector("b", 8), name="odd"), "bias"),
    "second bias": (
        lambda g, x: g.op("Add", g.linear("y", x, 8, 8, bias=True), g.vector("b", 8), name="odd"),
        "bias",
    ),
    "bias on a shared linear": (bias_on_a_shared_linear, "bias"),
    "slice of a shared embedding": (slice_of_a_shared_embedding, "padding"),
    "broadcast": (lambda g, x: g.op("Mul", x, g.linear("y", x, 8, 1), name="odd"), "1 wide"),
    "product of activations": (lambda g, x: g.op("MatMul", x, x, name="odd"), "stored tensor"),
    "float64 weight": (lambda g, x: g.op("MatMul", x, g.store(np.eye(8)), name="odd"), "floats"),
    "gathered columns": (
        lambda g, x: g.op("Gather", "table", "input_ids", axis=1, name="odd"),
        "axis=1",
    ),
}


@pytest.mark.parametrize(("compute", "reason"), SMALL.values(), ids=SMALL)
def test_arithmetic_with_no_native_form(built, compute, reason):
    g = Graph()
    assert_stops(built, g.finish(compute(g, g.embed(9, 8))), "odd", reason)


def test_heads_over_the_limit(built):
    assert_stops(
        built, decoder(head_size=272, layers=1), "attention0", "272, over the limit of 256"
    )


def test_a_graph_that_is_no_decoder(built):
    g = Graph()
    g.outputs = [g.embed(9, 8)]
    with pytest.raises(UnsupportedError, match="no output called logits"):
        built(g, backend="native")


def test_logits_that_no_token_affects(built):
    g = Graph()
    ids = g.input("position_ids", TensorProto.INT64, [1, "tokens"])
    with pytest.raises(UnsupportedError, match="do not depend on input_ids"):
        built(g.finish(g.op("Gather", g.matrix("table", 9, 8, "fp32"), ids)), backend="native")


def test_logits_split_into_heads(built):
    g = Graph()
    g.finish(g.op("Reshape", g.embed(9, 8), g.store([0, -1, 4])))
    with pytest.raises(UnsupportedError, match="one line for each token"):
        built(g, backend="native")


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("storage", "tensor"),
    [
        *(("fp32", name) for name in ("table", "k0.weight", "k0.bias", "end0.weight", "sin")),
        *((storage, name) for storage in ("fp16", "bf16") for name in ("up0.weight", "up0.bias")),
        ("q4", "v0.weight.scales"),
        ("q8", "table.scales"),
    ],
)
def test_weights_that_are_not_finite(built, storage, tensor, value):
    graph = decoder(storage=storage, layers=1, bias=True, vocabulary=3000)
    graph.tensors[tensor].reshape(-1)[-1] = value
    name = tensor.removesuffix(".scales")
    with pytest.raises(DamagedFileError, match=f"'{name}' hold NaN or infinity"):
        built(graph)
