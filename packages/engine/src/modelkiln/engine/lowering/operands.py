"""Reading a node's attributes and weights, and refusing those that a plan cannot express."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import Weight, find_weight, input_at
from modelkiln.engine.lowering.program import Floats, Matrix, not_finite
from modelkiln.engine.plan import BLOCK, Storage

_STORAGE: dict[ir.DataType, Storage] = {
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
}


class Refusal(Exception):
    """Why the node at hand does not lower, or else `node`, which it depends on."""

    def __init__(self, reason: str, node: ir.Node | None = None) -> None:
        super().__init__(reason)
        self.node = node


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def only_inputs(node: ir.Node, count: int) -> None:
    for index, value in enumerate(node.inputs[count:], count):
        require(value is None, f"its input {index} is not supported")


def attributes(node: ir.Node, free: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The `free` attributes, with those defaults. Any other must have its value in `fixed`."""
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    for name, value in given.items():
        if name in free:
            allowed = type(value) is type(free[name])
            allowed = allowed and (isinstance(value, str) or math.isfinite(value))
        else:
            allowed = name in fixed and fixed[name] == value
        require(allowed, f"{name}={value!r} is not supported")
    return {**free, **given}


def weight_at(node: ir.Node, index: int) -> Weight:
    weight = find_weight(input_at(node, index))
    if weight is None:
        raise Refusal(f"its input {index} is not a stored tensor")
    return weight


def scalar_of(value: ir.Value | None) -> float | None:
    """The number in a stored tensor of one element, which broadcasts without adding an axis."""
    weight = find_weight(value)
    return weight.read().item() if weight and weight.shape in ((), (1,)) else None


def vector_at(node: ir.Node, index: int, size: int) -> Floats:
    weight = weight_at(node, index)
    require(
        weight.tensor.dtype in _STORAGE and weight.shape == (size,),
        f"its input {index} is not a vector of {size} floats",
    )
    values = weight.read().astype(np.float32)
    if not np.isfinite(values).all():
        raise not_finite(weight.source.name)
    return values


def float_matrix(node: ir.Node, index: int, transposed: bool = False) -> Matrix:
    weight = weight_at(node, index)
    storage = _STORAGE.get(weight.tensor.dtype)
    if storage is None or len(weight.shape) != 2 or 0 in weight.shape:
        raise Refusal(f"its input {index} is not a matrix of floats")
    flipped = weight.transposed != transposed
    rows, columns = weight.shape[::-1] if flipped else weight.shape

    def read() -> tuple[npt.NDArray[Any]]:
        return (weight.read().T if transposed else weight.read(),)

    return Matrix((weight.source, flipped), storage, rows, columns, read, weight.source.name or "")


def block_matrix(
    codes: Weight, scales: Weight, settings: Mapping[str, Any], rows: int, columns: int
) -> Matrix:
    bits, blocks = settings["bits"], -(-columns // BLOCK)
    require(bits in (4, 8), f"it has {bits}-bit weights, not 4 or 8")
    require(settings["block_size"] == BLOCK, f"it has blocks of {settings['block_size']}, not 32")
    require(scales.tensor.dtype == ir.DataType.FLOAT16, "its scales are not stored as fp16")
    require(
        codes.tensor.dtype == ir.DataType.UINT8
        and codes.tensor.size == rows * blocks * BLOCK * bits // 8 > 0
        and scales.tensor.size == rows * blocks
        and not (codes.transposed or scales.transposed),
        f"its weights are not uint8 codes and scales for {rows} rows of {columns}",
    )

    def read() -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
        return codes.read().reshape(rows, blocks, -1), scales.read().reshape(rows, blocks)

    storage: Storage = "q4" if bits == 4 else "q8"
    key = (codes.source, scales.source)
    return Matrix(key, storage, rows, columns, read, codes.source.name or "")
