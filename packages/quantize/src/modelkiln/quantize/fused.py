"""LSTM and fused Attention at 8 bits. Their layouts are onnxruntime's own, so it rounds them."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.contract.onnx_weights import Weight, find_weight, input_at
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.formats import prefers_signed
from modelkiln.quantize.modes import MODES
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.sites import seen_type
from modelkiln.quantize.tensors import not_finite

# The inputs that hold each operator's weights.
_WEIGHTS = {("", "LSTM"): (1, 2), ("com.microsoft", "Attention"): (1,)}
_IR_VERSION = 8


def quantize_fused(editor: Editor, settings: Settings, kept: Collection[ir.Node]) -> list[str]:
    """Replace the nodes that onnxruntime has an integer form of. Returns their weights' names."""
    graph, signed, names = editor.model.graph, MODES[settings.mode].signed, list[str]()
    signed = prefers_signed(graph) if signed is None else signed
    stored: dict[tuple[str, str], ir.Value] = {}
    for node in list(graph.all_nodes()):
        if node.op_type in settings.op_block_list or node in kept:
            continue
        if weights := _weights(node):
            done = _in_onnxruntime(_alone(editor.model, node, weights), settings, signed)
            if all(other.op_type != node.op_type for other in done.graph):
                _graft(editor, node, done.graph, stored)
                names += [weight.source.name or "" for weight in weights.values()]
    editor.sweep()
    return list(dict.fromkeys(names))


def _weights(node: ir.Node) -> dict[ir.Value, Weight]:
    """Nothing, unless all of them are stored and are read as float32."""
    weights: dict[ir.Value, Weight] = {}
    if node.attributes.get_int("layout", 0):  # the integer LSTM has no such attribute
        return weights
    for index in _WEIGHTS.get((node.domain, node.op_type), ()):
        value = input_at(node, index)
        if value is None or (weight := find_weight(value)) is None:
            return {}
        if seen_type(value, weight) != ir.DataType.FLOAT or weight.source.is_graph_input():
            return {}
        weights[value] = weight
    return weights


def _alone(model: ir.Model, node: ir.Node, weights: dict[ir.Value, Weight]) -> onnx.ModelProto:
    tensors = []
    for value, weight in weights.items():
        if not np.isfinite(values := weight.read().astype(np.float32)).all():
            raise not_finite(weight.source.name)
        tensors.append(onnx.numpy_helper.from_array(values, value.name))
    inputs = dict.fromkeys(value for value in node.inputs if value and value not in weights)
    taken, given = (
        [
            onnx.helper.make_tensor_value_info(v.name, v.dtype or onnx.TensorProto.FLOAT, None)
            for v in values
            if v.name
        ]
        for values in (inputs, node.outputs)
    )
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "node", taken, given, tensors)
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _in_onnxruntime(model: onnx.ModelProto, settings: Settings, signed: bool) -> ir.Model:
    operator = model.graph.node[0].op_type
    try:
        from onnxruntime.quantization import QuantizationMode, QuantType
        from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
    except ImportError as error:
        raise UnsupportedError(
            f"Quantizing {operator} needs onnxruntime ({error}). "
            f"Install it, or add --op_block_list {operator}."
        ) from None
    # An LSTM's weights are always int8. With every row at full range, its sums would saturate on
    # the CPUs that uint8 is chosen for.
    narrow = operator == "LSTM" and settings.per_channel and not signed
    quantizer: Any = ONNXQuantizer(
        model,
        per_channel=bool(settings.per_channel),
        reduce_range=bool(settings.reduce_range or narrow),
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8 if signed else QuantType.QUInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[operator],
    )
    done = ir.serde.deserialize_model(quantizer.quantize_model())
    done.graph.sort()
    return done


def _graft(
    editor: Editor, node: ir.Node, graph: ir.Graph, stored: dict[tuple[str, str], ir.Value]
) -> None:
    """Put `graph` in the place of `node`, whose names it has at its edges."""
    known = {value.name: value for value in node.inputs if value is not None}
    for name, value in graph.initializers.items():
        if value.uses() and value.const_value is not None:
            if (key := (name, node.op_type)) not in stored:
                stored[key] = editor.store(name, value.const_value.numpy())
            known[name] = stored[key]
    for step in graph:
        inputs = [value and known[value.name] for value in step.inputs]
        operator = f"{step.domain}::{step.op_type}"
        made = editor.add_several(node, operator, inputs, len(step.outputs), dict(step.attributes))
        known.update(zip((value.name for value in step.outputs), made, strict=True))
    editor.replace(node, *(known[value.name] for value in node.outputs))
