"""Translating the nodes that the logits depend on, each by the rule for its operator."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from modelkiln.contract.errors import UnsupportedError
from modelkiln.contract.onnx_weights import find_weight
from modelkiln.engine.lowering import attention, layers
from modelkiln.engine.lowering.operands import Refusal
from modelkiln.engine.lowering.program import Program, Step, Value
from modelkiln.engine.lowering.translator import Activation, Translator

_EMBEDS = "inputs_embeds"


class Rule(NamedTuple):
    translate: Callable[[Translator, ir.Node], None]
    activations: int  # how many of the node's leading inputs may be computed from the tokens


RULES = {
    "Add": Rule(layers.add, 2),
    "Gather": Rule(layers.gather, 0),
    "Identity": Rule(layers.identity, 1),
    "MatMul": Rule(layers.matmul, 1),
    "Mul": Rule(layers.multiply, 2),
    "Reshape": Rule(layers.reshape, 1),
    "Sigmoid": Rule(layers.sigmoid, 1),
    "SimplifiedLayerNormalization": Rule(layers.rms_norm, 1),
    "Slice": Rule(layers.slice_table, 1),
    "com.microsoft::GatherBlockQuantized": Rule(layers.gather_blocks, 0),
    "com.microsoft::GroupQueryAttention": Rule(attention.grouped_attention, 3),
    "com.microsoft::MatMulNBits": Rule(layers.matmul_blocks, 1),
    "com.microsoft::RotaryEmbedding": Rule(attention.rotary, 1),
    "com.microsoft::SkipSimplifiedLayerNormalization": Rule(layers.add_and_rms_norm, 2),
}


def translate(
    graph: ir.Graph, source: str, embedding: tuple[ir.Graph, str] | None = None
) -> Program:
    """`source` names the graph in errors.

    A decoder that takes `inputs_embeds` needs `embedding`: the graph that makes them from tokens,
    and its source. The program then starts with that graph's table, which a row may bypass.
    """
    state = Translator()
    embeds = next((value for value in graph.inputs if value.name == _EMBEDS), None)
    if embeds is not None:
        if embedding is None:
            raise UnsupportedError(
                f"{source} takes {_EMBEDS}, but there is no embed_tokens graph to make them. "
                "Export the model again."
            )
        state.known[embeds] = Activation(_embedding(state, *embedding))
    logits = _output(state, graph, source, "logits")
    if embeds is not None:
        _share_table(state.steps)
    return Program(state.steps, logits)


def _embedding(state: Translator, graph: ir.Graph, source: str) -> Value:
    value = _output(state, graph, source, _EMBEDS)
    if [step.op.kind for step in state.steps] != ["embed"]:
        raise UnsupportedError(f"{source} does more than look tokens up in a table.")
    return value


def _share_table(steps: list[Step]) -> None:
    """The two graphs each hold a copy of a tied table."""
    (table,) = steps[0].matrices
    for step in steps[1:]:
        if step.op.kind == "linear" and step.matrices[0].equals(table):
            step.matrices = (table,)


def _output(state: Translator, graph: ir.Graph, source: str, name: str) -> Value:
    output = next((value for value in graph.outputs if value.name == name), None)
    if output is None or output.producer() is None:
        raise UnsupportedError(
            f"{source} computes no output called {name}. The native back end runs decoders only."
        )
    needed = _needed(output)
    for node in graph:
        if node not in needed:
            continue
        try:
            if _operator(node) not in RULES:
                raise Refusal("there is no native operation for it")
            RULES[_operator(node)].translate(state, node)
        except Refusal as refusal:
            raise UnsupportedError(
                f"{source} does not lower to the native back end. It stops at node {node.name!r} "
                f"({_operator(node)}): {refusal}. Graphs from `modelkiln export` and "
                "`modelkiln quantize` do lower."
            ) from None
        _mark_layer(state, node)
    result = state.known.get(output)
    if result is None or result.group != result.value.width:
        raise UnsupportedError(f"The {name} of {source} are not one line for each token.")
    return result.value


def _mark_layer(state: Translator, node: ir.Node) -> None:
    if layer := node.metadata_props.get("modelkiln.layer"):
        # A Skip*LayerNormalization gives the layer's result, the sum, last.
        found = state.known.get(node.outputs[-1])
        if found is not None:
            found.value.layer = layer


def _operator(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def _needed(logits: ir.Value) -> set[ir.Node]:
    needed: set[ir.Node] = set()
    pending = [logits]
    while pending:
        node = pending.pop().producer()
        if node is None or node in needed:
            continue
        needed.add(node)
        rule = RULES.get(_operator(node))
        followed = node.inputs[: rule.activations] if rule else ()
        pending += [value for value in followed if value is not None and not find_weight(value)]
    return needed
