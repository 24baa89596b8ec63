"""Whole decoders through lowering and packing, against stock onnxruntime and NumPy."""

import numpy as np
import pytest
from engine_graphs import Graph, decoder, error, logits_of, plan_of, tokens

from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.engine import Engine

EXACT = {"activations": "float", "kv_dtype": "fp32"}
STORAGES = ["fp32", "fp16", "bf16", "q8", "q4"]
ODD = {"hidden": 72, "inner": 100, "vocabulary": 203, "heads": 3, "kv_heads": 1}
DECODERS = {
    **{storage: {"storage": storage} for storage in STORAGES},
    **{f"{s} odd tied": {"storage": s, "tied": True, "bias": True, **ODD} for s in STORAGES},
    "biases": {"bias": True},
    "head norms": {"head_norms": True},
    "head norms on one kv head": {"head_norms": True, "bias": True, "kv_heads": 1},
    "no grouping": {"kv_heads": 4},
    "wide heads": {"head_size": 256, "heads": 2},
    "scale": {"scale": 0.11},
    "soft cap": {"softcap": 1.5, "windows": [8, -1]},
    "window": {"windows": [8, 8]},
    "window of one, then none": {"windows": [1, -1]},
    "window over a page": {"windows": [33, 32]},
    "interleaved": {"interleaved": 1},
    "partial rotary": {"head_size": 32, "rotated": 16},
    "no rotary": {"rotary": None},
    "rotary node": {"rotary": "node", "head_size": 24},
    "rotary node, interleaved": {"rotary": "node", "head_size": 24, "interleaved": 1},
    "rotary node, partial": {"rotary": "node", "head_size": 24, "rotated": 10},
    "rotary node, head norms": {"rotary": "node", "head_size": 8, "head_norms": True},
}


@pytest.mark.parametrize("settings", DECODERS.values(), ids=DECODERS)
def test_logits_and_cached_steps_match_onnxruntime(built, settings):
    graph, prompt = decoder(**settings), tokens(55)
    with Engine.load(built(graph, **EXACT), threads=2) as engine:
        answer = engine.generate(prompt, max_tokens=16).token_ids
        found = engine.logits(prompt + answer)
    expected = graph.reference(prompt + answer)
    assert error(found, expected) < 1e-4
    assert answer == expected[54:-1].argmax(axis=1).tolist()


def test_a_rotary_node_takes_its_heads_from_the_tables(built):
    graph = decoder(rotary="node", layers=1)
    for node in ("q0_rotary", "k0_rotary"):
        graph.nodes[node].ClearField("attribute")
    assert error(logits_of(built(graph), tokens(9)), graph.reference(tokens(9))) < 1e-4


@pytest.mark.parametrize("node", ["norm", "middle0"])
@pytest.mark.parametrize("epsilon", [None, 0.5])
def test_epsilon_and_its_default(built, node, epsilon):
    graph = decoder(layers=1)
    for name in ("table", "o0.weight"):  # so small that either default matters
        graph.tensors[name] *= 1e-3 if node == "norm" else 1e-6
    graph.nodes[node].ClearField("attribute")
    if epsilon:
        graph.set(node, epsilon=epsilon)
    assert error(logits_of(built(graph), tokens(9)), graph.reference(tokens(9))) < 1e-4


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (8, 7), (96, 7), (100, 7), (33, 33), (64, 31), (576, 2100)]
)
def test_odd_sizes_match_numpy(built, storage, inputs, outputs):
    g, ids = Graph(), list(range(37))
    g.finish(g.linear("y", g.embed(37, inputs, storage), inputs, outputs, storage))
    assert error(logits_of(built(g), ids), g.dense["table"] @ g.dense["y.weight"].T) < 1e-5


@pytest.mark.parametrize("storage", ["fp32", "bf16"])
def test_a_weight_stored_as_inputs_by_outputs(built, storage):
    g = Graph()
    x = g.embed(37, 40)
    g.finish(g.op("MatMul", x, g.widened(g.matrix("w", 40, 50, storage))))
    assert error(logits_of(built(g), range(37)), g.dense["table"] @ g.dense["w"]) < 1e-5


def test_a_square_weight_used_both_ways_round(built):
    g = Graph()
    x = g.linear("y", g.embed(40, 40), 40, 40, weight="table")
    g.finish(g.op("MatMul", x, "table"))
    table = g.dense["table"]
    assert error(logits_of(built(g), range(40)), table @ table.T @ table) < 1e-5


@pytest.mark.parametrize(
    ("storage", "bits"), [("fp32", 32), ("fp16", 16), ("bf16", 16), ("q8", 8.5), ("q4", 4.5)]
)
@pytest.mark.parametrize("hidden", [64, 72])
def test_a_tied_table_is_stored_once_in_its_own_type(built, storage, bits, hidden):
    def size(tied):
        graph = decoder(storage=storage, vocabulary=256, hidden=hidden, layers=1, tied=tied)
        return (built(graph) / "weights.bin").stat().st_size

    columns = -(-hidden // 32) * 32 if storage in ("q4", "q8") else hidden
    assert size(False) - size(True) == 256 * columns * bits / 8


def test_rotary_tables_are_stored_once_and_only_up_to_the_capacity(built):
    small, large = (built(decoder(), max_kv_cache_capacity=n) / "weights.bin" for n in (100, 300))
    assert large.stat().st_size - small.stat().st_size == 2 * 200 * 8 * 4


@pytest.mark.parametrize("storage", ["q4", "q8"])
@pytest.mark.parametrize(
    ("level", "activations", "rounded"),
    [
        (4, "auto", True),
        (None, "auto", False),
        (1, "auto", False),
        (4, "float", False),
        (None, "int8", True),
    ],
)
def test_activations(built, storage, level, activations, rounded):
    g = Graph()
    g.finish(g.linear("y", g.embed(9, 96), 96, 50, storage, accuracy_level=level))
    blocks = g.dense["table"].reshape(9, 3, 32)
    steps = np.abs(blocks).max(axis=2, keepdims=True) / 127
    int8 = (np.rint(blocks / steps) * steps).reshape(9, 96)
    right, wrong = (int8, g.dense["table"]) if rounded else (g.dense["table"], int8)
    found = logits_of(built(g, activations=activations), range(9))
    assert error(found, right @ g.dense["y.weight"].T) < 1e-5
    assert error(found, wrong @ g.dense["y.weight"].T) > 1e-3


def test_int8_activations_leave_float_linears_alone(built):
    g = Graph()
    g.finish(g.linear("b", g.linear("a", g.embed(9, 64), 64, 64, "q4"), 64, 9, "fp16"))
    folder = built(g, activations="int8")
    linears = [op for op in plan_of(folder)["ops"] if op["kind"] == "linear"]
    assert [op.get("int8_input", False) for op in linears] == [True, False]
    assert error(logits_of(folder, range(9)), g.reference(range(9))) < 0.02


@pytest.mark.parametrize(
    ("kv_dtype", "least", "most"), [("fp32", 0, 1e-5), ("fp16", 1e-5, 4e-3), ("int8", 2e-3, 6e-2)]
)
def test_each_cache_type_costs_its_own_precision(built, kv_dtype, least, most):
    graph, ids = decoder(), tokens(70)
    found = logits_of(built(graph, kv_dtype=kv_dtype), ids)
    assert least <= error(found, graph.reference(ids)) < most


def test_the_cache_is_fp16_by_default_only_for_quantized_graphs(built):
    found = [plan_of(built(decoder(storage=s, layers=1)))["kv_dtype"] for s in STORAGES]
    assert found == ["fp32", "fp32", "fp32", "fp16", "fp16"]


def test_nodes_that_the_logits_do_not_need_are_passed_over(built):
    graph = decoder(layers=1)
    graph.outputs.append(graph.op("Erf", "middle0"))
    assert error(logits_of(built(graph), tokens(5)), graph.reference(tokens(5))) < 1e-4


def test_the_plan_keeps_the_checkpoints_module_names(built):
    graph = decoder(layers=1)
    graph.nodes["k0"].metadata_props.add(key=MODULE_KEY, value="model.k_proj")
    modules = [op["modules"] for op in plan_of(built(graph))["ops"] if "modules" in op]
    assert modules[:2] == [["embed"], ["q0", "model.k_proj", "v0"]]
