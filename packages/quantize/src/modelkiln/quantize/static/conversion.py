"""Writing a plan into the graph, in the forms that onnxruntime fuses into integer kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.layers import LayerRecord
from modelkiln.quantize.static.observer import Channels, Grid
from modelkiln.quantize.static.plan import Floats, Layer, Plan
from modelkiln.quantize.static.weights import Surroundings, round_layer


@dataclass
class Calibration:
    """All by the name of a value in the float graph."""

    channels: Mapping[str, Channels]
    grids: dict[str, Grid] = field(default_factory=dict)
    scales: dict[str, Floats] = field(default_factory=dict)  # that its channels are divided by
    headroom: dict[str, float] = field(default_factory=dict)
    exits: list[tuple[ir.Node, int, str]] = field(default_factory=list)  # readers that undo scales

    def spread(self, name: str) -> Floats | np.float32:
        """The value's scales, shaped to broadcast against it."""
        scales = self.scales.get(name)
        return np.float32(1) if scales is None else self.channels[name].spread(scales)


def round_weights(
    editor: Editor, plan: Plan, found: Calibration, top: int, per_channel: bool
) -> list[LayerRecord]:
    records = []
    with progress.stage("Rounding weights", len(plan.layers)) as advance:
        for layer in plan.layers.values():
            records.append(_round_weight(editor, layer, found, top, per_channel))
            advance(1)
    return records


def round_activations(editor: Editor, plan: Plan, found: Calibration) -> None:
    readers = [len(value.uses()) + value.is_graph_output() for value in plan.results]
    readers += [sum(use.node in nodes for use in v.uses()) for v, nodes in plan.operands.items()]
    # On x86 onnxruntime computes with uint8, and converts only the int8 values that have one
    # reader. One that has more leaves every node around it in float. The grid is the same.
    signed = max(readers, default=0) <= 1

    def pair(value: ir.Value, before: ir.Node, name: str) -> ir.Value:
        grid = found.grids[name]
        zero = np.array(grid.zero_point + 128 * (not signed), np.int8 if signed else np.uint8)
        grid_values = [
            editor.store(f"{name}.scale", np.array(grid.scale)),
            editor.store(f"{name}.zero_point", zero),
        ]
        codes = editor.add(before, "QuantizeLinear", [value, *grid_values])
        return editor.add(before, "DequantizeLinear", [codes, *grid_values])

    for value, nodes in plan.operands.items():
        name, uses, divided = value.name or "", value.uses(), value
        if name in found.scales:
            factors = editor.store(f"{name}.balance", np.reciprocal(found.spread(name)))
            divided = editor.add(nodes[0], "Mul", [value, factors])
        rounded = pair(divided, nodes[0], name)
        for node, index in uses:
            if node in nodes:
                node.replace_input_with(index, rounded)
    graph = editor.model.graph
    for value in plan.results:
        name, uses, writer = value.name or "", value.uses(), value.producer()
        assert writer is not None
        rounded = pair(value, writer, name)
        graph.insert_after(writer, _last_two(rounded))
        for node, index in uses:
            node.replace_input_with(index, rounded)
        if value.is_graph_output():
            value.name, rounded.name = rounded.name, name
            rounded.type, rounded.shape = value.type, value.shape
            graph.outputs[:] = [rounded if old is value else old for old in graph.outputs]
    for node, index, name in found.exits:
        factors = editor.store(f"{name}.balance", np.asarray(found.spread(name)))
        node.replace_input_with(index, editor.add(node, "Mul", [node.inputs[index], factors]))


def _last_two(value: ir.Value) -> list[ir.Node]:
    last = value.producer()
    assert last is not None
    return [*last.predecessors(), last]


def _round_weight(
    editor: Editor, layer: Layer, found: Calibration, top: int, per_channel: bool
) -> LayerRecord:
    node, source, result = layer.node, layer.source.name or "", layer.node.outputs[0].name or ""
    step, divisors = found.grids[source].scale, found.scales.get(result) if layer.is_conv else None
    seen = found.channels[source]
    usable = seen if seen.axis == layer.channel_axis else None
    around = Surroundings(step, usable, found.scales.get(source), divisors)
    rounded = round_layer(layer, around, top, per_channel)
    scales = rounded.scales if per_channel else rounded.scales.reshape(())
    name = layer.weight.source.name
    weight = [
        editor.store(f"{name}.int8", rounded.codes),
        editor.store(f"{name}.scale", scales),
        editor.store(f"{name}.zero_point", np.zeros(scales.shape, np.int8)),
    ]
    editor.set_input(node, 1, editor.add(node, "DequantizeLinear", weight, {"axis": layer.axis}))
    if rounded.bias is not None:
        bias = [
            editor.store(f"{name}.bias.int32", rounded.bias),
            editor.store(f"{name}.bias.scale", np.asarray(scales * step)),
        ]
        node.resize_inputs(3)
        editor.set_input(node, 2, editor.add(node, "DequantizeLinear", bias, {"axis": 0}))
    return LayerRecord(
        layer.name,
        "convolution" if layer.is_conv else "linear",
        8,
        rounded.squared_error,
        rounded.squared_norm,
        result,
        None if divisors is None else np.reciprocal(divisors),
        layer.channel_axis,
        None if source in found.scales else f"--override '{layer.name}=fp32'",
    )
