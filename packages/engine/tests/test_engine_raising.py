"""Spelled-out graphs lower to the plans of fused ones. One that means something else does not."""

import copy

import numpy as np
import onnx_ir as ir
import pytest
from engine_graphs import decoder, error, logits_of, plan_of, tokens
from onnx import TensorProto, helper
from spelled_graphs import LongRope, Spelled, ThreeAxes, spelled

from modelkiln.contract import LimitError, UnsupportedError
from modelkiln.engine import Engine
from modelkiln.engine.lowering.translate import translate

EXACT = {"activations": "float", "kv_dtype": "fp32"}
DECODERS = {
    "plain": {},
    "q4 with biases and head norms": {"storage": "q4", "bias": True, "head_norms": True},
    "q8, tied and padded": {"storage": "q8", "tied": True, "hidden": 72},
    "no grouping, no rotary": {"kv_heads": 4, "rotary": None},
    "windows, scale and soft cap": {"windows": [8, -1], "scale": 0.4, "softcap": 1.5},
    "partial rotary": {"head_size": 32, "rotated": 16},
}


def operations(folder):
    """Without the two numbers that each spelling rounds in its own way."""
    return [op | {"scale": 0, "epsilon": 0} for op in plan_of(folder)["ops"]]


@pytest.mark.parametrize("settings", DECODERS.values(), ids=DECODERS)
def test_a_spelled_out_decoder_has_the_plan_of_the_fused_one(built, settings):
    graph = spelled(**settings)
    folder = built(graph, **EXACT)
    assert error(logits_of(folder, tokens(40)), graph.reference(tokens(40))) < 1e-4
    assert operations(folder) == operations(built(decoder(**settings), **EXACT))


def test_operands_may_come_in_either_order(built):
    graph = spelled(LongRope, windows=[8, -1], softcap=1.5)
    expected = operations(built(graph))
    for node in graph.nodes.values():
        if node.op_type in ("Add", "And", "Mul"):
            node.input.reverse()
    assert operations(built(graph)) == expected


@pytest.mark.parametrize("make", [decoder, spelled])
def test_casts_between_precisions_may_stand_on_any_edge(built, make):
    graph = make(bias=True, head_norms=True, softcap=1.5)
    expected = logits_of(built(graph), tokens(9))
    types = ir.from_proto(graph.model())
    whole = {name for name, array in graph.tensors.items() if array.dtype == np.int64}
    whole |= {value.name for value in types.graph.inputs if value.dtype != ir.DataType.FLOAT}
    nodes, graph.nodes = graph.nodes, {}
    for name, node in nodes.items():
        if node.op_type == "Shape" or whole.issuperset(node.input):
            whole.update(node.output)
        for index, source in enumerate(node.input):
            if source not in whole:
                half = graph.op("Cast", source, to=TensorProto.FLOAT16, name=f"{name}/{index}/16")
                node.input[index] = graph.op("Cast", half, to=TensorProto.FLOAT, name=f"{half}/32")
        graph.nodes[name] = node
    np.testing.assert_array_equal(logits_of(built(graph), tokens(9)), expected)


def test_long_rope_switches_for_prompts_and_in_the_middle_of_an_answer(built):
    graph = spelled(LongRope, positions=64)
    with Engine.load(built(graph), threads=2) as engine:
        for length in (20, 21, 64):
            assert error(engine.logits(tokens(length)), graph.reference(tokens(length))) < 1e-4
        ids = tokens(17) + engine.generate(tokens(17), max_tokens=8).token_ids
    assert ids[17:] == [graph.reference(ids[:end])[-1].argmax() for end in range(17, 25)]
    with pytest.raises(LimitError, match="has 64 positions"):
        built(graph, max_kv_cache_capacity=65)


def test_a_range_of_positions_may_be_folded_into_a_stored_column(built):
    graph = spelled(LongRope, layers=1)
    expected = logits_of(built(graph), tokens(20))
    short = next(node for node in graph.nodes.values() if node.op_type == "Mul")
    short.input[0] = graph.store(np.arange(20, dtype=np.float32)[:, None])
    np.testing.assert_array_equal(logits_of(built(graph), tokens(20)), expected)


def test_three_axes_of_positions_reach_the_rotary_operations(built):
    graph = spelled(ThreeAxes)
    folder, positions = built(graph), np.tile(np.arange(9), (3, 1, 1))
    assert [op["axis_ends"] for op in operations(folder) if op["kind"] == "rotary"] == [[2, 5]] * 4
    expected = graph.reference(tokens(9), position_ids=positions)
    assert error(logits_of(folder, tokens(9)), expected) < 1e-4


def refusal(graph):
    with pytest.raises(UnsupportedError) as caught:
        translate(ir.from_proto(graph.model()).graph, "G")
    return str(caught.value)


def test_refusals_name_the_node_at_fault():
    graph = spelled(layers=1)
    graph.nodes["causal-1"].op_type = "LessOrEqual"
    assert "node 'causal-1' (LessOrEqual), which node 'attention0' needs" in refusal(graph)
    graph = spelled(layers=1)
    graph.tensors["filler"] = np.float32(-100)
    assert "node 'attention0' (Reshape): a masked score is -100" in refusal(graph)
    graph = spelled(layers=1, storage="q8")
    graph.tensors["zero"] = np.uint8(128)
    assert "subtracts from codes in integers" in refusal(graph)
    assert "window is empty" in refusal(spelled(layers=1, windows=[0]))
    graph = spelled(ThreeAxes, layers=1)
    graph.tensors["axes"] = np.arange(8) % 3
    assert "one after the other" in refusal(graph)


OTHER_OPERATORS = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "And": "Or"}
OTHER_OPERATORS |= {"Less": "LessOrEqual", "GreaterOrEqual": "Greater", "Softmax": "LogSoftmax"}
OTHER_OPERATORS |= {"ReduceMean": "ReduceSum", "ReduceMax": "ReduceMin", "Cos": "Tan"}
UNSET = {"CumSum": "exclusive", "Softmax": "axis", "Shape": "end", "Reshape": "allowzero"}


def changes(graph, node):
    """Ways to change one node. Each yields after making its change, and then undoes it."""
    original = copy.deepcopy(node)
    node.op_type = OTHER_OPERATORS.get(node.op_type, "Abs")
    yield "operator"
    node.CopyFrom(original)
    if len(node.input) > 1 and node.op_type not in ("Add", "And", "Mul"):
        node.input[:2] = node.input[1::-1]
        yield "order"
        node.CopyFrom(original)
    settings = {found.name: helper.get_attribute_value(found) for found in node.attribute}
    for name, value in ({UNSET.get(node.op_type, "novel"): 0} | settings).items():
        if name != "novel":
            graph.set(node.name, **{name: value[::-1] if isinstance(value, list) else value + 1})
            yield name
            node.CopyFrom(original)
    for name in node.input:
        stored = graph.tensors.get(name)
        if stored is not None and stored.dtype == np.int64 and name != "axes":
            for at in range(stored.size):
                graph.tensors[name] = stored - (np.arange(stored.size) == at).reshape(stored.shape)
                yield f"constant {at}"
            graph.tensors[name] = stored


@pytest.mark.parametrize("kind", [Spelled, LongRope, ThreeAxes])
def test_no_change_to_a_spelling_goes_unnoticed(kind):
    """Each node, changed in each way, is refused or changes the plan."""

    def meaning():
        try:
            program = translate(ir.from_proto(graph.model()).graph, "G")
        except UnsupportedError:
            return None
        return [(step.op, step.out.width) for step in program.steps], program.long_rope_after

    graph = kind()
    tables = graph.tables(30, 8)
    rows = graph.embed(9, 36, "q4")
    x = graph.norm("norm", rows, 36)
    settings = {"scale": 0.3, "softcap": 2.0, "local_window_size": 5}
    graph.finish(graph.attention("attention", x, x, x, 2, 2, 18, tables, **settings))
    original = meaning()
    # The later kinds differ from the first only in how they find their angles.
    own = ("Range", "Cos", "Sin", "ReduceMax", "GreaterOrEqual", "Where", "Gather", "Shape")
    nodes = [n for n in graph.nodes.values() if kind is Spelled or n.op_type.startswith(own)]
    noticed = {(n.name, how): meaning() != original for n in nodes for how in changes(graph, n)}
    assert original and meaning() == original and len(noticed) > 30
    # This one matters only where there are no tokens, and both values are written.
    padded = next(n.input[0] for n in graph.nodes.values() if rows in n.output)
    harmless = [(n.name, "allowzero") for n in nodes if padded in n.output]
    assert [change for change, seen in noticed.items() if not seen] == harmless
