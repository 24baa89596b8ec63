"""Choosing the type of every node and stored tensor."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from modelkiln.quantize.half import kinds
from modelkiln.quantize.half.risks import Risks
from modelkiln.quantize.half.types import Types, held_tensor, subgraphs
from modelkiln.quantize.operators import Signature, signature
from modelkiln.quantize.sites import BLOCKED, FLOAT_TYPES

FLOAT = ir.DataType.FLOAT

# A tensor that float32 nodes read too stays as it is, unless it has more values than this.
_SMALL = 1 << 16


@dataclass
class Choice:
    nodes: list[ir.Node] = field(default_factory=list)  # that compute in float16
    reads: set[tuple[ir.Node, int]] = field(default_factory=set)  # their inputs that change type
    values: set[ir.Value] = field(default_factory=set)  # that become float16
    kept: dict[ir.Node, str] = field(default_factory=dict)


def choose(
    model: ir.Model, types: Types, risks: Risks, block_list: Collection[str], fp16_cache: bool
) -> Choice:
    choice = Choice()
    if fp16_cache:
        choice.values.update(risks.cache.intersection(model.graph.inputs))
    stored = _stored_values(model, types)
    waiting: dict[ir.Value, Signature] = {}
    for node in model.graph.all_nodes():
        floats = [value for value in node.inputs if value and types.get(value) == FLOAT]
        if not floats or node.op_type in kinds.ANY_TYPE or any(True for _ in subgraphs(node)):
            continue
        known = signature(node, model.opset_imports)
        if reason := _obstacle(node, known, types, block_list) or risks.kept.get(node):
            if node.outputs[0] not in stored:
                choice.kept[node] = reason
            continue
        assert known is not None
        computed = [value for value in floats if value not in stored]
        computes = node.op_type not in kinds.MOVING and FLOAT in map(types.get, node.outputs)
        if node.outputs[0] in stored:
            waiting[node.outputs[0]] = known
        # What only moves or compares values takes them as they are, which saves two casts.
        elif computes or not computed or not choice.values.isdisjoint(computed):
            _take(choice, node, known, types)

    # Readers come first, so a weight's type is chosen after that of everything that reads it.
    wanted: set[ir.Value] = set()
    for value in reversed(stored):
        halves = [_reads_half(choice, use.node, use.idx, wanted) for use in value.uses()]
        if not any(halves) or value in risks.exact or value.is_graph_output():
            continue
        if not all(halves) and (stored[value] <= _SMALL or not _may_narrow(value, types)):
            continue
        producer = value.producer()
        if producer is not None and producer.op_type == "Cast":
            wanted.add(value)
        elif producer is not None and value in waiting:
            _take(choice, producer, waiting[value], types)
        elif held_tensor(value) is not None and types[value] != ir.DataType.FLOAT16:
            choice.values.add(value)
    return choice


def _stored_values(model: ir.Model, types: Types) -> dict[ir.Value, int]:
    """Float tensors, and what only widens or reshapes them, in order and with their sizes."""
    stored = {
        value: value.const_value.size
        for graph in model.graphs()
        for value in graph.initializers.values()
        if value.const_value and types[value] in FLOAT_TYPES and not value.is_graph_input()
    }
    for node in model.graph.all_nodes():
        value = node.outputs[0]
        if node.domain or types.get(value) not in FLOAT_TYPES:
            continue
        if node.op_type == "Constant" and (tensor := held_tensor(value)) is not None:
            stored[value] = tensor.size
        elif node.op_type in kinds.RESHAPING | {"Cast"} and (source := node.inputs[0]) in stored:
            assert source is not None
            if types[value] == FLOAT:
                stored[value] = stored[source]
    return stored


def _obstacle(
    node: ir.Node, known: Signature | None, types: Types, block_list: Collection[str]
) -> str | None:
    if node.op_type in block_list or node.op_type in kinds.DEFAULT_BLOCK_LIST:
        return BLOCKED
    if known is None:
        return "an operator that is not known"
    if any(value and value.name and value not in types for value in (*node.inputs, *node.outputs)):
        return "a sequence, or a value of unknown type"
    bound = {known.input(at) for at, v in enumerate(node.inputs) if v and types.get(v) == FLOAT}
    made = {known.output(at) for at, v in enumerate(node.outputs) if types.get(v) == FLOAT}
    if not any(map(known.takes_half, bound)) or any(map(known.takes_half, made - bound)):
        return "an operator with no float16 form"
    return None


def _take(choice: Choice, node: ir.Node, known: Signature, types: Types) -> None:
    choice.nodes.append(node)
    for index, read in enumerate(node.inputs):
        if read and types.get(read) == FLOAT and known.takes_half(known.input(index)):
            choice.reads.add((node, index))
    for index, value in enumerate(node.outputs):
        if types.get(value) == FLOAT and known.takes_half(known.output(index)):
            choice.values.add(value)


def _reads_half(choice: Choice, node: ir.Node, index: int, wanted: set[ir.Value]) -> bool:
    return (node, index) in choice.reads or (node.op_type == "Cast" and node.outputs[0] in wanted)


def _may_narrow(value: ir.Value, types: Types) -> bool:
    """A node that computes in bfloat16 would get a weight of the wrong type."""
    return types[value] == FLOAT or all(node.op_type == "Cast" for node in value.consumers())
