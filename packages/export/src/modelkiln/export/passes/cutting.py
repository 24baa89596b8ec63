"""Cutting a weight into pieces at its source, and repeating for each the nodes that prepare it."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import COPY_BYTES, StreamedTensor, file_of
from modelkiln.export.passes.editing import (
    CannotFix,
    Names,
    integer_attribute,
    operator_of,
    stored_tensor,
)
from modelkiln.export.passes.shapes import Shapes

_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_PREPARING = ("Identity", "Cast", "Transpose", "DequantizeLinear", *_RESHAPING)


@dataclass(frozen=True)
class Cut:
    """A value seen as [outer, rows, the rest], which is to be cut between rows."""

    value: ir.Value
    outer: int
    rows: int


def source_of(value: ir.Value) -> ir.Value | None:
    """The stored tensor that `value` is, perhaps converted and rearranged."""
    while stored_tensor(value) is None:
        node = value.producer()
        if node is None or operator_of(node) not in _PREPARING or node.inputs[0] is None:
            return None
        value = node.inputs[0]
    return value


class Cutter:
    def __init__(self, shapes: Shapes, names: Names, listed_as_inputs: bool) -> None:
        self.shapes, self._names, self._listed_as_inputs = shapes, names, listed_as_inputs
        self._pieces: dict[tuple[Cut, int, int], ir.Value] = {}

    def along(self, value: ir.Value, axis: int, rows: int | None = None) -> Cut:
        """The cut of an axis into `rows` equal runs: by default, at every index."""
        shape = self.shape(value)
        return Cut(value, math.prod(shape[: axis % len(shape)]), rows or shape[axis])

    def trace(self, cut: Cut) -> list[Cut]:
        """`cut`, and the cuts of everything that its value is made from."""
        shape = self.shape(cut.value)
        if math.prod(shape) % (cut.outer * cut.rows):
            raise CannotFix(f"the rows of {cut.value.name!r} are packed across one another")
        if (tensor := stored_tensor(cut.value)) is not None:
            if cut.outer > 1 and tensor.size // cut.outer * tensor.dtype.bitwidth % 8:
                raise CannotFix(f"the rows of {cut.value.name!r} do not start at whole bytes")
            return [cut]
        return [cut, *(part for own in self._operands(cut).values() for part in self.trace(own))]

    def piece(self, cut: Cut, start: int, end: int) -> ir.Value:
        """Rows `start` to `end`. Those who ask for the same rows get the same value."""
        if (cut, start, end) not in self._pieces:
            self._pieces[cut, start, end] = self._make(cut, start, end)
        return self._pieces[cut, start, end]

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        if (shape := self.shapes[value].static) is None:
            raise CannotFix(f"the shape of {value.name!r} is not known")
        return shape

    def _operands(self, cut: Cut) -> dict[int, Cut]:
        """The inputs of the value's node that must be cut too, by their index."""
        node = cut.value.producer()
        if node is None or operator_of(node) not in _PREPARING or node.inputs[0] is None:
            raise CannotFix(f"{cut.value.name!r} is not a stored tensor")
        operand, axis = node.inputs[0], self._axis(cut)
        if node.op_type not in ("Transpose", "DequantizeLinear"):
            return {0: Cut(operand, cut.outer, cut.rows)}
        if axis is None:
            raise CannotFix(f"a Reshape mixes the axes of {cut.value.name!r}")
        rank = len(self.shape(operand))
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm", range(rank - 1, -1, -1))
            return {0: self.along(operand, order[axis], cut.rows)}
        cuts = {0: Cut(operand, cut.outer, cut.rows)}
        scaled_axis = integer_attribute(node, "axis", 1) % rank
        for index, factor in enumerate(node.inputs[1:], 1):
            if factor is None or math.prod(self.shape(factor)) == 1:
                continue
            if not integer_attribute(node, "block_size", 0):
                cuts |= {index: self.along(factor, 0, cut.rows)} if axis == scaled_axis else {}
            elif axis == scaled_axis:
                raise CannotFix(f"the cut would cross the blocks of {operand.name!r}")
            else:
                cuts[index] = self.along(factor, axis, cut.rows)
        return cuts

    def _axis(self, cut: Cut) -> int | None:
        shape = self.shape(cut.value)
        for axis, size in enumerate(shape):
            if math.prod(shape[:axis]) == cut.outer and size % cut.rows == 0:
                return axis
        return None

    def _make(self, cut: Cut, start: int, end: int) -> ir.Value:
        shape = list(self.shape(cut.value))
        if (axis := self._axis(cut)) is None:  # a Reshape follows, to which only the order matters
            shape, axis = [cut.outer, cut.rows, math.prod(shape) // cut.outer // cut.rows], 1
        shape[axis] = shape[axis] // cut.rows * (end - start)
        name = self._names.fresh(f"{cut.value.name}.{start}")
        old, graph = cut.value.producer(), cut.value.graph
        assert graph is not None

        def add(op_type: str, inputs: list[ir.Value | None], attributes: list[ir.Attr]) -> ir.Value:
            assert old is not None
            node = ir.Node("", op_type, inputs, attributes, name=self._names.fresh(name))
            node.outputs[0].name = self._names.fresh(f"{name}/{op_type}")
            graph.insert_before(old, node)
            return node.outputs[0]

        if (whole := stored_tensor(cut.value)) is not None:
            part = StreamedTensor(lambda: _rows(whole, cut, start, end), whole.dtype, shape)
            part.name = name
            if old is not None:
                return add("Constant", [], [ir.AttrTensor("value", part)])
            kind = ir.TensorType(part.dtype)
            value = ir.Value(name=name, type=kind, shape=ir.Shape(shape), const_value=part)
            graph.register_initializer(value)
            if self._listed_as_inputs and cut.value.is_graph_input():
                graph.inputs.append(value)
            return value
        assert old is not None
        cuts = self._operands(cut)
        inputs = [
            self.piece(cuts[index], start, end) if index in cuts else value
            for index, value in enumerate(old.inputs)
        ]
        if old.op_type not in _RESHAPING:
            return add(old.op_type, inputs, list(old.attributes.values()))
        target = add("Constant", [], [ir.AttrTensor("value", ir.Tensor(np.array(shape, np.int64)))])
        return add("Reshape", [inputs[0], target], [])


def _rows(tensor: ir.TensorProtocol, cut: Cut, start: int, end: int) -> Iterator[bytes]:
    """The bytes of tensor[:, start:end, :] in the cut's view, a few MB at a time."""
    row_bits = tensor.size // cut.outer // cut.rows * tensor.dtype.bitwidth
    first, width = start * row_bits // 8, -(-(end - start) * row_bits // 8)
    stride = tensor.nbytes // cut.outer
    lines, step = max(1, COPY_BYTES // stride), min(width, COPY_BYTES)
    for line in range(0, cut.outer, lines):
        count = min(lines, cut.outer - line)
        for skip in range(0, width, step):
            offset = line * stride + first + skip
            yield _strided(tensor, offset, count, stride, min(step, width - skip))


def _strided(tensor: ir.TensorProtocol, offset: int, count: int, stride: int, width: int) -> bytes:
    def taken(data: bytes | mmap.mmap, start: int) -> bytes:
        return np.ndarray((count, width), np.uint8, data, start, (stride, 1)).tobytes()

    if not isinstance(tensor, ir.ExternalTensor):
        return taken(tensor.tobytes(), offset)
    # Mapped, so that other pieces' columns are not copied; and briefly, as mapped pages count.
    window, start = divmod((tensor.offset or 0) + offset, mmap.ALLOCATIONGRANULARITY)
    length, base = start + (count - 1) * stride + width, window * mmap.ALLOCATIONGRANULARITY
    with (
        file_of(tensor).open("rb") as file,
        mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=base) as data,
    ):
        return taken(data, start)
