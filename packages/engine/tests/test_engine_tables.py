"""Learned positions, a decoder whose table is another graph's, names of layers, old engines."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from engine_graphs import Graph, decoder, error, logits_of, plan_of, tokens
from onnx import TensorProto
from spelled_graphs import LongRope, spelled

from modelkiln.contract import LimitError, UnsupportedError
from modelkiln.engine.lowering.fusion import fuse
from modelkiln.engine.lowering.translate import translate


def with_learned_positions(g, x, width):
    ids = g.input("position_ids", TensorProto.INT64, [1, "tokens"])
    rows = g.op("Gather", g.widened(g.matrix("positions", 70, width, "bf16")), ids, name="learned")
    return g.op("Add", x, rows)


def test_learned_positions_are_added_and_limit_the_length(built):
    g = Graph()
    g.finish(with_learned_positions(g, g.embed(200, 40), 40))
    assert error(logits_of(built(g), tokens(70)), g.reference(tokens(70))) < 1e-6
    with pytest.raises(LimitError, match="has 70 positions"):
        built(g, max_kv_cache_capacity=71)


def test_learned_positions_do_not_go_with_long_rope(built):
    g = spelled(LongRope, layers=1)
    del g.nodes["logits"]
    with pytest.raises(UnsupportedError, match=r"'learned'.*long rotary factors"):
        built(g.finish(with_learned_positions(g, "head", 200)))


def embedding_graph(storage="fp32", seed=0, then=lambda g, x: g.times(x, 3)):
    g = Graph(seed)
    g.outputs = [g.op("Identity", then(g, g.embed(300, 40, storage)), name="inputs_embeds")]
    return ir.from_proto(g.model()).graph, "E"


def head_graph(storage="fp32"):
    """Its head is the table of an embedding graph of seed 0."""
    g = Graph()
    x = g.times(g.input("inputs_embeds", TensorProto.FLOAT, [1, "tokens", 40]), 5)
    return ir.from_proto(g.finish(g.linear("head", x, 40, 300, storage)).model()).graph, "D"


@pytest.mark.parametrize("storage", ["bf16", "q4"])
@pytest.mark.parametrize("seed", [0, 1], ids=["tied", "untied"])
def test_a_decoder_of_embeddings_starts_with_the_other_graphs_table(storage, seed):
    program = translate(*head_graph(storage), embedding_graph(storage, seed))
    fuse(program)
    _, embed, scale, head = program.steps
    # The decoder's own factor also applies to embeddings that rows bring, so it stays apart.
    assert [(s.op.kind, s.op.scale) for s in (embed, scale)] == [("embed", 3), ("map", 5)]
    assert (head.matrices == embed.matrices) == (seed == 0)


def test_an_embedding_graph_must_be_there_and_be_a_table():
    with pytest.raises(UnsupportedError, match="no embed_tokens graph"):
        translate(*head_graph())
    with pytest.raises(UnsupportedError, match="E does more than look tokens up"):
        translate(*head_graph(), embedding_graph(then=Graph.silu))


@pytest.mark.parametrize(("make", "suffix"), [(decoder, ""), (spelled, "+")])
def test_the_plan_names_the_operation_that_ends_each_layer(built, make, suffix):
    graph = make()
    for i in range(2):
        graph.nodes[f"end{i}{suffix}"].metadata_props.add(key="modelkiln.layer", value=f"h.{i}")
    named = {op["layer"]: op["modules"] for op in plan_of(built(graph))["ops"] if "layer" in op}
    assert named == {"h.0": ["down0"], "h.1": ["down1"]}


def test_an_engine_in_the_first_format_still_runs():
    """The folder must never be built again: its plan has no activations, shifts or caps."""
    folder = Path(__file__).with_name("first_format")
    stored = json.loads((folder / "onnxruntime.json").read_text())
    logits = logits_of(folder / "engine", stored["ids"])
    assert error(logits[-1], np.array(stored["last_logits"])) < 1e-5
