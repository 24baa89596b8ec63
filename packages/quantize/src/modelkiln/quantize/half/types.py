"""The element type of every value, without shape inference, which stops at a fused operator."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import onnx_ir as ir

from modelkiln.quantize.operators import signature

Types = dict[ir.Value, ir.DataType]

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


def results(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each output of an If, Loop or Scan, with the output of a subgraph that it comes from."""
    for graph in subgraphs(node):
        # A Loop's body gives its condition first.
        yield from zip(node.outputs, graph.outputs[node.op_type == "Loop" :], strict=False)


def infer_types(model: ir.Model) -> Types:
    """Sequences, and the undeclared results of unknown operators, are left out."""
    types: Types = {}
    _infer(model.graph, model.opset_imports, types)
    return types


def _infer(graph: ir.Graph, opsets: Mapping[str, int], types: Types) -> None:
    def declare(value: ir.Value) -> None:
        if value.const_value is not None:
            types[value] = value.const_value.dtype
        elif isinstance(value.type, ir.TensorType) and value.type.dtype:
            types[value] = value.type.dtype

    for value in (*graph.inputs, *graph.initializers.values()):
        declare(value)
    for node in graph:
        for inner in subgraphs(node):
            _infer(inner, opsets, types)
        types.update((value, types[inner]) for value, inner in results(node) if inner in types)
        for index, value in enumerate(node.outputs):
            if value not in types and (found := _output_type(node, index, opsets, types)):
                types[value] = found
            declare(value)


def _output_type(
    node: ir.Node, index: int, opsets: Mapping[str, int], types: Types
) -> ir.DataType | None:
    if (known := signature(node, opsets)) is None:
        return None
    if node.op_type in ("Constant", "ConstantOfShape"):
        tensor = held_tensor(node.outputs[0])
        default = ir.DataType.FLOAT if node.op_type == "ConstantOfShape" else None
        return default if tensor is None else tensor.dtype
    parameter = known.output(index)
    if only := known.only_type(parameter):
        return only
    for name in _TYPE_ATTRIBUTES:
        with suppress(TypeError, ValueError):  # another operator may mean another thing by it
            if number := node.attributes.get_int(name):
                return ir.DataType(number)
    if not known.allowed.get(parameter):
        return None
    bound = (value for at, value in enumerate(node.inputs) if known.input(at) == parameter)
    return next((types[value] for value in bound if value in types), None)


def held_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """What an initializer or a Constant holds, or what a ConstantOfShape fills with."""
    node = value.producer()
    if node is not None and node.op_type == "ConstantOfShape":
        return node.attributes.get_tensor("value")
    if node is not None and "sparse_value" in node.attributes:
        return None
    return ir.convenience.get_const_tensor(value)
