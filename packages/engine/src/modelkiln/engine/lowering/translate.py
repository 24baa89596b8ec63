"""Translating the nodes that the logits depend on, each by the rule for its operator."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from modelkiln.contract.errors import UnsupportedError
from modelkiln.contract.onnx_weights import LAYER_KEY, find_weight
from modelkiln.engine.lowering import attention, layers, norms, splitting
from modelkiln.engine.lowering.casts import bypass_casts, redirect
from modelkiln.engine.lowering.nibbles import restate_nibbles
from modelkiln.engine.lowering.operands import Refusal
from modelkiln.engine.lowering.pieces import join_pieces
from modelkiln.engine.lowering.program import Program, Step, Value
from modelkiln.engine.lowering.raising import raised
from modelkiln.engine.lowering.translator import Activation, Translator

_EMBEDS = "inputs_embeds"


class NotLowered(UnsupportedError):
    """The graph may be sound, but a plan cannot express it."""


class Rule(NamedTuple):
    translate: Callable[[Translator, ir.Node], None]
    activations: int  # how many of the node's leading inputs may be computed from the tokens


RULES = {
    "Add": Rule(layers.add, 2),
    "Cast": Rule(layers.cast, 1),
    "Concat": Rule(layers.concat, 2),
    "Div": Rule(layers.divide, 1),
    "Gather": Rule(layers.gather, 0),
    "Gelu": Rule(layers.gelu, 1),
    "Identity": Rule(layers.identity, 1),
    "LayerNormalization": Rule(partial(norms.norm, centred=True), 1),
    "MatMul": Rule(layers.matmul, 1),
    "Mul": Rule(layers.multiply, 2),
    "Reshape": Rule(layers.reshape, 1),
    "Sigmoid": Rule(layers.sigmoid, 1),
    "SimplifiedLayerNormalization": Rule(partial(norms.norm, centred=False), 1),
    "Slice": Rule(layers.slice_table, 1),
    "Split": Rule(splitting.split, 1),
    "Tanh": Rule(layers.tanh, 1),
    "com.microsoft::FastGelu": Rule(layers.fast_gelu, 1),
    "com.microsoft::GatherBlockQuantized": Rule(layers.gather_blocks, 0),
    "com.microsoft::GroupQueryAttention": Rule(attention.grouped_attention, 3),
    "com.microsoft::MatMulNBits": Rule(layers.matmul_blocks, 1),
    "com.microsoft::RotaryEmbedding": Rule(attention.rotary, 1),
    "com.microsoft::SkipLayerNormalization": Rule(partial(norms.add_and_norm, centred=True), 2),
    "com.microsoft::SkipSimplifiedLayerNormalization": Rule(
        partial(norms.add_and_norm, centred=False), 2
    ),
}


def translate(
    graph: ir.Graph, source: str, embedding: tuple[ir.Graph, str] | None = None, named: bool = False
) -> Program:
    """`source` names the graph in errors. The graph is rewritten on the way.

    A decoder that takes `inputs_embeds` needs `embedding`: the graph that makes them from tokens,
    and its source. The program then starts with that graph's table, which a row may bypass.

    With `named`, each step has the names of its nodes.
    """
    state = Translator(named)
    embeds = next((value for value in graph.inputs if value.name == _EMBEDS), None)
    if embeds is not None:
        if embedding is None:
            raise UnsupportedError(
                f"{source} takes {_EMBEDS}, but there is no embed_tokens graph to make them. "
                "Export the model again."
            )
        state.known[embeds] = Activation(_embedding(state, *embedding))
    logits = translate_output(state, graph, source, "logits")
    if embeds is not None:
        _share_table(state.steps)
    if not any(step.op.kind == "embed" for step in state.steps):
        raise NotLowered(f"The logits of {source} do not depend on input_ids.")
    return Program(state.steps, logits, state.long_rope_after or 0)


def _embedding(state: Translator, graph: ir.Graph, source: str) -> Value:
    value = translate_output(state, graph, source, _EMBEDS)
    if [step.op.kind for step in state.steps] != ["embed"]:
        raise UnsupportedError(f"{source} does more than look tokens up in a table.")
    state.makers.clear()  # what the decoder does to embeddings, it does to those that rows bring
    return value


def _share_table(steps: list[Step]) -> None:
    """The two graphs each hold a copy of a tied table."""
    (table,) = steps[0].matrices
    for step in steps[1:]:
        if step.op.kind == "linear" and step.matrices[0].equals(table):
            step.matrices = (table,)


def translate_output(state: Translator, graph: ir.Graph, source: str, name: str) -> Value:
    bypass_casts(graph)
    restate_nibbles(graph)
    join_pieces(graph)
    output = next((value for value in graph.outputs if value.name == name), None)
    if output is None or output.producer() is None:
        raise NotLowered(
            f"{source} computes no output called {name}. The native back end runs decoders only."
        )
    output, needed = _needed(output, source)
    for node in graph:
        if node not in needed:
            continue
        state.node = node.name or node.op_type
        with _naming(node, source):
            if _operator(node) not in RULES:
                raise Refusal("there is no native operation for it")
            RULES[_operator(node)].translate(state, node)
        if step := state.makers.get(state.results[node]):
            state.name(step)
        if layer := node.metadata_props.get(LAYER_KEY):
            state.results[node].layer = layer
    result = state.known.get(output)
    if result is None or result.group != result.value.width:
        raise NotLowered(f"The {name} of {source} are not one line for each token.")
    return result.value


@contextmanager
def _naming(node: ir.Node, source: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        culprit = refusal.node or node
        part = "" if culprit is node else f", which node {node.name!r} needs"
        raise NotLowered(
            f"{source} does not lower to the native back end. It stops at node {culprit.name!r} "
            f"({_operator(culprit)}){part}: {refusal}."
        ) from None


def _operator(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def _needed(output: ir.Value, source: str) -> tuple[ir.Value, set[ir.Node]]:
    """The nodes that `output` depends on, once raised, and the value that then stands for it."""
    needed: set[ir.Node] = set()
    replaced: set[ir.Value] = set()
    pending = deque([output])
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in needed or value in replaced:
            continue
        with _naming(node, source):
            fused = raised(node)
        if fused is not None:
            redirect(value, fused)
            output = fused if value is output else output
            replaced.add(value)
            pending.appendleft(fused)
            continue
        needed.add(node)
        rule = RULES.get(_operator(node))
        followed = node.inputs[: rule.activations] if rule else ()
        pending += [value for value in followed if value is not None and not find_weight(value)]
    return output, needed
