"""Seeing a stored tensor through the Cast, Transpose and Reshape before it (the `onnx` extra)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import read_tensor

# Key in a linear or embedding node's metadata: the module's name in the checkpoint.
MODULE_KEY = "modelkiln.module"
# Key in the metadata of the node whose result is that of a layer: the layer's module name.
LAYER_KEY = "modelkiln.layer"
# Key in the metadata of a linear that is part of a fused module: "start:end" among its outputs.
ROWS_KEY = "modelkiln.rows"

_NOT_REAL = (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
_WIDENINGS = {
    (ir.DataType.FLOAT16, ir.DataType.FLOAT),
    (ir.DataType.BFLOAT16, ir.DataType.FLOAT),
}


@dataclass(frozen=True)
class Weight:
    """A graph value that is a stored tensor, perhaps widened, reshaped and then transposed."""

    source: ir.Value
    tensor: ir.TensorProtocol
    shape: tuple[int, ...]  # before the transposition
    transposed: bool = False

    def read(self) -> npt.NDArray[Any]:
        """The values as the graph sees them, but in the stored type. Transposing copies nothing."""
        array = read_tensor(self.tensor).reshape(self.shape)
        return array.T if self.transposed else array


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def find_weight(value: ir.Value | None) -> Weight | None:
    """As `find_stored`, but None for text and complex numbers, on which arithmetic would raise."""
    weight = find_stored(value)
    return None if weight is None or weight.tensor.dtype in _NOT_REAL else weight


def find_stored(value: ir.Value | None) -> Weight | None:
    """The stored tensor behind `value`, or None if the graph computes it."""
    if value is None:
        return None
    node = value.producer()
    if node is None or node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else Weight(value, tensor, tuple(tensor.shape.numpy()))
    if node.domain or node.op_type not in ("Identity", "Cast", "Transpose", "Reshape"):
        return None
    weight = find_stored(node.inputs[0])
    if weight is None or node.op_type == "Identity":
        return weight
    if node.op_type == "Cast":
        cast = (weight.tensor.dtype, node.attributes.get_int("to"))
        return weight if cast in _WIDENINGS or cast[0] == cast[1] else None
    if node.op_type == "Transpose":
        swaps = len(weight.shape) == 2 and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
        return replace(weight, transposed=not weight.transposed) if swaps else None
    return _reshaped(weight, find_weight(node.inputs[1]))


def _reshaped(weight: Weight, target: Weight | None) -> Weight | None:
    if target is None or weight.transposed:
        return None
    if target.tensor.dtype != ir.DataType.INT64 or len(target.shape) != 1:
        return None
    shape = [int(size) for size in target.read()]
    if [size for size in shape if size < 1] not in ([], [-1]):
        return None
    if -1 in shape:
        shape[shape.index(-1)] = weight.tensor.size // -math.prod(shape)
    return replace(weight, shape=tuple(shape)) if math.prod(shape) == weight.tensor.size else None
