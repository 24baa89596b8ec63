"""Giving values the types that were chosen, with a Cast wherever two types meet."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.quantize.editing import Editor
from modelkiln.quantize.half import kinds
from modelkiln.quantize.half.choice import Choice, choose
from modelkiln.quantize.half.risks import Risks
from modelkiln.quantize.half.types import Types, held_tensor, infer_types
from modelkiln.quantize.overrides import OVERRIDDEN
from modelkiln.quantize.tensors import store_as

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


@dataclass(frozen=True)
class Converted:
    nodes: int  # that now compute in float16
    kept: dict[str, dict[str, int]]  # the others' count, by reason and operator type


def to_float16(
    editor: Editor,
    peaks: Mapping[str, float],
    block_list: Collection[str],
    fp16_cache: bool,
    overridden: Collection[ir.Node] = (),
) -> Converted:
    model = editor.model
    types = infer_types(model)
    risks = Risks(model, types, peaks, fp16_cache)
    risks.kept.update(dict.fromkeys(overridden, OVERRIDDEN))
    choice = choose(model, types, risks, block_list, fp16_cache)
    for value in choice.values:
        _retype(value)
    _cast_inputs(editor, types, choice)
    for graph in model.graphs():
        for value in dict.fromkeys(graph.outputs):
            cached = value in risks.cache or (value.name or "").startswith("present")
            half = fp16_cache and cached and graph is model.graph
            if types.get(value) == FLOAT and half != (value in choice.values):
                editor.cast_output(graph, value, HALF if half else FLOAT)
    editor.sweep()

    kept: dict[str, Counter[str]] = defaultdict(Counter)
    for node, reason in choice.kept.items():
        kept[reason][node.op_type] += 1
    return Converted(len(choice.nodes), {why: dict(n.most_common()) for why, n in kept.items()})


def _retype(value: ir.Value) -> None:
    if (tensor := held_tensor(value)) is not None:
        store_as(value, tensor, HALF)
    elif value.type is not None:
        value.type = ir.TensorType(HALF)


def _cast_inputs(editor: Editor, types: Types, choice: Choice) -> None:
    # Each graph casts for itself, so that a branch that is not taken costs nothing.
    casts: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node in list(editor.model.graph.all_nodes()):
        if node.op_type in kinds.ANY_TYPE:
            continue
        for index, value in enumerate(node.inputs):
            half = (node, index) in choice.reads
            if value is None or types.get(value) != FLOAT or half == (value in choice.values):
                continue
            if (key := (value, node.graph)) not in casts:
                origin = _before_widening(value, types, choice) if half else None
                to = {"to": int(HALF if half else FLOAT)}
                casts[key] = origin or editor.add(node, "Cast", [value], to)
            editor.set_input(node, index, casts[key])


def _before_widening(value: ir.Value, types: Types, choice: Choice) -> ir.Value | None:
    node = value.producer()
    origin = node.inputs[0] if node is not None and node.op_type == "Cast" else None
    return origin if origin and (origin in choice.values or types.get(origin) == HALF) else None
