"""The matrices that a graph stores, who reads them, and why those that stayed floats did."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from modelkiln.quantize.sites import FLOAT_TYPES, Survey, holds_scales

_PREPARING = ("Cast", "Identity", "Reshape", "Transpose")
_QUANTIZED = (
    "MatMulNBits",
    "MatMulBnb4",
    "GatherBlockQuantized",
    "DequantizeLinear",
    "DynamicQuantizeLSTM",
    "QAttention",
)


def skipped_weights(model: ir.Model, found: Survey) -> dict[str, list[str]]:
    """The names of the float matrices that a rewritten model still holds, by reason."""
    skipped, halved = defaultdict(list), {weight.source for weight in found.halved}
    for value, tensor in stored_tensors(model):
        if tensor.dtype not in (*FLOAT_TYPES, ir.DataType.DOUBLE) or value in halved:
            continue
        if not is_matrix(tensor) and value not in found.passed_over:
            continue
        readers = readers_of(value)
        if readers and not any(map(_is_quantized, readers)):
            types = sorted({node.op_type for node in readers})
            usual = f"read by {', '.join(types)}, not as the weight of a linear"
            skipped[found.passed_over.get(value, usual)].append(value.name or "")
    return dict(skipped)


def stored_tensors(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant"]
    for value in values:
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            yield value, tensor


def is_matrix(tensor: ir.TensorProtocol) -> bool:
    return sum(size > 1 for size in tensor.shape.numpy()) > 1 and tensor.size > 0


def readers_of(value: ir.Value) -> list[ir.Node]:
    """Past the nodes that only prepare a weight."""
    readers: list[ir.Node] = []
    for node in value.consumers():
        onward = readers_of(node.outputs[0]) if node.op_type in _PREPARING else None
        readers += onward or [node]
    return readers


def _is_quantized(node: ir.Node) -> bool:
    return node.op_type in _QUANTIZED or (node.op_type == "Gather" and holds_scales(node))
