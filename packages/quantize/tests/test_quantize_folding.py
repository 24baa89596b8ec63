"""Folded scales leave the function unchanged, are recorded, and lower the error."""

import ml_dtypes
import numpy as np
import pytest
from quantize_graphs import (
    HIDDEN,
    MICROSOFT,
    Graph,
    converted,
    decode,
    decoder,
    error,
    normal,
    q4_0,
    run,
)

FOLDED = {"q", "k", "v", "gate", "up", "down"}


def unrounded(graph, result):
    """The result with each weight replaced by the source's, scaled as the record says."""
    inputs, outputs = result.folds("inputs"), result.folds("outputs")

    def exact(name, unpacked, scales):
        weight = graph.tensors.get(f"{name}.weight", graph.tensors.get("table"))
        weight = ((weight.astype(np.float32) * inputs.get(name, 1)).T / outputs.get(name, 1)).T
        # What was stored is this weight, rounded to the nearest step unless it was clipped.
        step = np.repeat(scales.astype(np.float32), 32, 1)
        inside = np.abs(weight / step) <= 7
        assert np.abs((unpacked - weight) / step)[inside].max() <= 0.5001
        return weight

    return result.in_float(exact)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("tied", "head_bits"), [(True, 8), (True, 4), (False, 8), (False, 4)])
def test_without_rounding_the_function_is_unchanged(tmp_path, dtype, bias, tied, head_bits):
    graph = decoder(tied, bias, dtype)
    source, result = converted(graph, tmp_path, head_bits=head_bits)
    inputs = result.folds("inputs")
    assert inputs.keys() == FOLDED | ({"head"} if (tied, head_bits) == (False, 4) else set())
    assert result.folds("outputs").keys() == {"up"}
    assert all(scales.max() > 2 * scales.min() for scales in inputs.values())
    assert error(decode(unrounded(graph, result)), decode(source)) < 1e-5


@pytest.mark.parametrize(
    ("value", "unfolded"),
    [
        ("norm1.out", {"q", "k", "v"}),
        ("norm2.out", {"gate", "up"}),
        ("up.out", {"down"}),
        ("gated", {"down"}),
    ],
)
def test_a_value_with_another_reader_is_not_rescaled(tmp_path, value, unfolded):
    graph = decoder()
    graph.output(graph.op("Neg", value))
    source, result = converted(graph, tmp_path)
    assert result.folds("inputs").keys() == FOLDED - unfolded
    assert error(decode(unrounded(graph, result)), decode(source)) < 1e-5


@pytest.mark.parametrize(
    ("value", "unfolded"), [("norm2.out", {"gate", "up"}), ("up.out", {"down"})]
)
def test_an_output_of_the_graph_is_not_rescaled(tmp_path, value, unfolded):
    _, result = converted(decoder().output(value), tmp_path)
    assert result.folds("inputs").keys() == FOLDED - unfolded


@pytest.mark.parametrize(
    ("op_type", "inputs", "domain"),
    [
        ("LayerNormalization", ["x", "gain", "offset"], ""),
        ("LayerNormalization", ["x", "gain"], ""),
        ("RMSNormalization", ["x", "gain"], ""),
        ("SkipLayerNormalization", ["x", "x", "gain", "offset", "offset"], MICROSOFT),
    ],
)
def test_other_norms_with_a_gain_that_two_share(tmp_path, op_type, inputs, domain):
    graph, x = Graph(opset=23), normal(1, 5, HIDDEN)
    graph.input("x", x.shape)
    graph.store("gain", np.exp(normal(HIDDEN)))
    graph.store("offset", normal(HIDDEN, seed=1))
    terms = []
    for seed, name in enumerate("ab"):
        weight = normal(8, HIDDEN, seed=seed) * np.exp(normal(HIDDEN, seed=seed + 2) / 2)
        weight = graph.op("Transpose", graph.store(f"{name}.weight", weight))
        normed = graph.op(op_type, *inputs, domain=domain)
        terms.append(graph.op("MatMul", normed, weight, module=name))
    source, result = converted(graph.output(graph.op("Add", *terms)), tmp_path)
    assert result.folds("inputs").keys() == {"a", "b"}
    assert error(run(unrounded(graph, result), x=x), run(source, x=x)) < 1e-5


def test_dead_channels_and_zero_weights(tmp_path):
    graph = decoder()
    graph.tensors["norm1"][:7] = 0
    graph.tensors["v.weight"][3] = graph.tensors["o.weight"][:, 9] = 0
    graph.tensors["norm2"][:] = graph.tensors["down.weight"][:] = 0
    source, result = converted(graph, tmp_path)
    assert error(decode(result.path), decode(source)) < 0.2


def test_q8w_folds_nothing(tmp_path):
    graph = decoder()
    _, result = converted(graph, tmp_path, "q8w")
    assert result.folds("inputs") == {}
    np.testing.assert_array_equal(result.tensors["norm1"], graph.tensors["norm1"])


def test_uneven_channels_lose_less_than_under_q4_0(tmp_path):
    ours, theirs = [], []
    for seed in range(4):
        graph, folder = decoder(seed=seed), tmp_path / str(seed)
        graph.tensors["o.weight"] = normal(HIDDEN, HIDDEN) / 16  # even, as it is never balanced
        source, result = converted(graph, folder)
        for name in FOLDED | {"o"}:
            graph.tensors[f"{name}.weight"] = q4_0(graph.tensors[f"{name}.weight"])
        ours.append(error(decode(result.path), decode(source)))
        theirs.append(error(decode(graph.save(folder / "q4_0/model.onnx")), decode(source)))
    assert np.mean(ours) < 0.85 * np.mean(theirs)
