"""Translating the nodes that the logits depend on, each by the rule for its operator."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from modelkiln.contract.errors import UnsupportedError
from modelkiln.contract.onnx_weights import find_weight
from modelkiln.engine.lowering import attention, layers
from modelkiln.engine.lowering.operands import Refusal
from modelkiln.engine.lowering.program import Program
from modelkiln.engine.lowering.translator import Translator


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


def translate(graph: ir.Graph, source: str) -> Program:
    logits = next((value for value in graph.outputs if value.name == "logits"), None)
    if logits is None or logits.producer() is None:
        raise UnsupportedError(
            f"{source} computes no output called logits. The native back end runs decoders only."
        )
    state, needed = Translator(), _needed(logits)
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
    result = state.known.get(logits)
    if result is None or result.group != result.value.width:
        raise UnsupportedError(f"The logits of {source} are not one line for each token.")
    return Program(state.steps, result.value)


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
