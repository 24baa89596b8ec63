"""Reading a node's attributes and weights, and refusing those that a plan cannot express."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import Weight, find_weight, input_at
from modelkiln.engine.lowering.program import Floats, Matrix, not_finite
from modelkiln.engine.plan import BLOCK_SIZES, Blocks, Storage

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
    node: ir.Node, codes: Weight, settings: Mapping[str, Any], rows: int, columns: int
) -> Matrix:
    """For MatMulNBits and GatherBlockQuantized, whose inputs 2 and 3 are scales and zero points."""
    bits, size = settings["bits"], settings["block_size"]
    require(bits in (4, 8), f"it has {bits}-bit weights, not 4 or 8")
    require(size in BLOCK_SIZES, f"it has blocks of {size}, not 16, 32, 64, 128 or 256")
    blocks, scales = -(-columns // size), weight_at(node, 2)
    zeros = None if input_at(node, 3) is None else weight_at(node, 3)
    require(scales.tensor.dtype in _STORAGE, "its scales are not floats")
    require(
        codes.tensor.dtype == ir.DataType.UINT8
        and codes.tensor.size == rows * blocks * size * bits // 8 > 0
        and scales.tensor.size == rows * blocks
        and not (codes.transposed or scales.transposed),
        f"its weights are not uint8 codes and scales for {rows} rows of {columns}",
    )
    require(
        zeros is None
        or (zeros.tensor.dtype, zeros.tensor.size, zeros.transposed)
        == (ir.DataType.UINT8, rows * -(-blocks * bits // 8), False),
        f"its zero points are not packed as uint8 for {rows} rows of {blocks} blocks",
    )
    halves = scales.tensor.dtype == ir.DataType.FLOAT16

    def read() -> tuple[npt.NDArray[Any], ...]:
        steps = scales.read().reshape(rows, blocks)
        found = (
            codes.read().reshape(rows, blocks, -1),
            steps if halves else steps.astype(np.float32, copy=False),
        )
        if zeros is None:
            return found
        points = zeros.read().reshape(rows, -1)
        if bits == 4:
            points = np.stack([points & 15, points >> 4], axis=-1).reshape(rows, -1)
        return *found, points[:, :blocks]

    storage: Storage = "q4" if bits == 4 else "q8"
    key = (codes.source, scales.source, zeros and zeros.source)
    form = Blocks(size, "fp16" if halves else "fp32", zeros is not None)
    return Matrix(key, storage, rows, columns, read, codes.source.name or "", form)
