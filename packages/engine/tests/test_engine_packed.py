"""Spellings of other exporters: packed linears, and weights of ONNX's 4-bit types."""

import numpy as np
import pytest
from engine_graphs import Graph, error, logits_of, plan_of, tokens
from onnx import TensorProto, helper

from modelkiln.contract import UnsupportedError


def check(built, graph, **options):
    folder = built(graph, backend="native", kv_dtype="fp32", **options)
    assert error(logits_of(folder, tokens(20)), graph.reference(tokens(20))) < 1e-5
    return [op["kind"] for op in plan_of(folder)["ops"]]


@pytest.mark.parametrize("storage", ["fp32", "q4"])
def test_packed_queries_keys_and_values_stay_one_linear(built, storage):
    g = Graph()
    packed = g.linear("qkv", g.embed(200, 64), 64, 128, storage, bias=True)
    g.finish(g.attention("attention", packed, "", "", 4, 2, 16, g.tables(64, 8)))
    assert check(built, g).count("linear") == 1


@pytest.mark.parametrize("sizes", [True, False])
def test_a_split_gate_is_fused(built, sizes):
    g = Graph()
    both = g.linear("both", g.embed(200, 64), 64, 96, bias=True)
    given, settings = ([g.store([48, 48])], {}) if sizes else ([], {"num_outputs": 2})
    g.op("Split", both, *given, outputs=["gate", "up"], axis=-1, **settings)
    g.finish(g.op("Div", g.op("Mul", g.silu("gate"), "up"), g.store(np.float32(3))))
    assert check(built, g).count("linear") == 1


def test_a_split_of_a_result_that_is_also_read_whole_is_refused(built):
    g = Graph()
    both = g.linear("both", g.embed(200, 64), 64, 64)
    g.op("Split", both, name="cut", outputs=["a", "b"], axis=-1, num_outputs=2)
    g.finish(g.op("Add", g.linear("wide", "a", 32, 64), both))
    with pytest.raises(UnsupportedError, match=r"node 'cut'.*nothing else reads"):
        built(g, backend="native")


def nibbles(g, kind, shape):
    low = -8 if kind == TensorProto.INT4 else 0
    values = g.random.integers(low, low + 16, shape)
    return g.store(values.astype(helper.tensor_dtype_to_np_dtype(kind)))


@pytest.mark.parametrize(
    ("kind", "zero_points"),
    [(TensorProto.INT4, False), (TensorProto.INT4, True), (TensorProto.UINT4, True)],
)
def test_tables_and_dequantized_linears_of_four_bits(built, kind, zero_points):
    g = Graph()

    def stored(shape, blocks):
        scales = g.store(g.random.uniform(0.05, 0.2, blocks).astype(np.float32))
        return nibbles(g, kind, shape), scales, *[nibbles(g, kind, blocks)] * zero_points

    table, *rest = stored((200, 96), (200, 3))
    axes = {"gather_axis": 0, "quantize_axis": 1}
    x = g.op("GatherBlockQuantized", table, "input_ids", *rest, block_size=32, **axes)
    weights = g.op("DequantizeLinear", *stored((96, 50), (3, 50)), axis=0, block_size=32)
    g.op("MatMul", x, weights, name="logits")
    assert sorted(check(built, g)) == ["embed", "linear", "select"]
