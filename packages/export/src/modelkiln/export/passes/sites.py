"""The nodes that can take a weight in pieces, and how their partial results are put together.

No cut crosses a sum, so every element of a result is computed as it was before.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY, input_at
from modelkiln.export.passes.cutting import Cut, Cutter, source_of
from modelkiln.export.passes.editing import CannotFix, Rewrite, integer_attribute, operator_of


@dataclass(frozen=True)
class Way:
    """One way to divide a node's work."""

    cuts: dict[int, Cut]  # by the index of the input; the weight comes first
    axis: int  # of the result, along which the parts lie
    looks_up: bool = False  # whether the cut is along the axis that a Gather indexes

    @property
    def weight(self) -> Cut:
        return next(iter(self.cuts.values()))


def ways(node: ir.Node, cutter: Cutter) -> list[Way]:
    """The best first. Empty if the node is of another kind, or has no stored weight."""
    index, find = _SITES.get(operator_of(node), (0, None))
    weight = input_at(node, index)
    if find is None or weight is None or source_of(weight) is None:
        return []
    return find(node, weight, cutter)


def divide(new: Rewrite, way: Way, bounds: Sequence[tuple[int, int]], cutter: Cutter) -> ir.Value:
    def part(start: int, end: int, ids: ir.Value | None = None) -> ir.Value:
        inputs, attributes = list(new.old.inputs), dict(new.old.attributes)
        for index, cut in way.cuts.items():
            inputs[index] = cutter.piece(cut, start, end)
        if ids is not None:
            inputs[1] = ids
        if "N" in attributes:
            attributes["N"] = ir.AttrInt64("N", end - start)
        node = new.node(operator_of(new.old), inputs, attributes)
        if module := new.old.metadata_props.get(MODULE_KEY):
            node.metadata_props[MODULE_KEY] = module
        return node.outputs[0]

    if way.looks_up:
        return _look_up(new, way, bounds, part)
    return new.op("Concat", *(part(*run) for run in bounds), axis=way.axis)


def _look_up(
    new: Rewrite,
    way: Way,
    bounds: Sequence[tuple[int, int]],
    part: Callable[[int, int, ir.Value], ir.Value],
) -> ir.Value:
    """Look every id up in every piece, and keep the row from the piece that has it.

    Rows are kept by Gather, not by Where, which loses the sign of a zero and lacks many types.
    """
    int64, zero = int(ir.DataType.INT64), new.constant(0)
    given = new.op("Cast", new.old.inputs[1], to=int64)
    ids = new.op("Reshape", given, new.constant([-1]))
    negative = new.op("Cast", new.op("Less", ids, zero), to=int64)
    ids = new.op("Add", ids, new.op("Mul", negative, new.constant(way.weight.rows)))
    count = new.op("Size", ids)
    places = new.op("Range", zero, count, new.constant(1))
    # reached[i] is 1 for the ids in piece i or later. Those in other pieces read row 0.
    beyond = (new.op("Greater", ids, new.constant(start - 1)) for start, _ in bounds[1:])
    reached = [new.constant(1), *(new.op("Cast", past, to=int64) for past in beyond), zero]
    result = None
    for index, (start, end) in enumerate(bounds):
        inside = new.op("Sub", reached[index], reached[index + 1])
        rows = part(start, end, new.op("Mul", new.op("Sub", ids, new.constant(start)), inside))
        if result is not None:
            choice = new.op("Add", places, new.op("Mul", inside, count))
            if index == len(bounds) - 1:  # which also gives the result its shape
                allow_zero = {"allowzero": 1} if new.opset >= 14 else {}
                choice = new.op("Reshape", choice, new.op("Shape", given), **allow_zero)
            both = new.op("Concat", result, rows, axis=way.axis)
            rows = new.op("Gather", both, choice, axis=way.axis)
        result = rows
    assert result is not None
    return result


def _with_columns(way: Way, node: ir.Node, index: int, cutter: Cutter) -> list[Way]:
    """Cut the input `index` too, if it has a value for each column of the result."""
    value = input_at(node, index)
    if value is not None and cutter.shape(value)[-1:] not in ((), (1,)):
        way.cuts[index] = cutter.along(value, -1)
    return [way]


def _matmul(node: ir.Node, weight: ir.Value, cutter: Cutter) -> list[Way]:
    if len(cutter.shape(weight)) < 2:
        return []
    return _with_columns(Way({1: cutter.along(weight, -1)}, -1), node, 3, cutter)  # zero points


def _gemm(node: ir.Node, weight: ir.Value, cutter: Cutter) -> list[Way]:
    axis = 0 if integer_attribute(node, "transB", 0) else 1
    return _with_columns(Way({1: cutter.along(weight, axis)}, 1), node, 2, cutter)


def _conv(node: ir.Node, weight: ir.Value, cutter: Cutter) -> list[Way]:
    if integer_attribute(node, "group", 1) != 1:
        raise CannotFix("its channels are in groups")
    return _with_columns(Way({1: cutter.along(weight, 0)}, 1), node, 2, cutter)


def _matmul_n_bits(node: ir.Node, _weight: ir.Value, _cutter: Cutter) -> list[Way]:
    # Codes, scales, zero points and bias all have N rows, even where they are stored flat.
    rows, given = integer_attribute(node, "N", 1), {i: input_at(node, i) for i in (1, 2, 3, 5)}
    return [Way({i: Cut(value, 1, rows) for i, value in given.items() if value is not None}, -1)]


def _gather(node: ir.Node, table: ir.Value, cutter: Cutter) -> list[Way]:
    rank = len(cutter.shape(table))
    axis = integer_attribute(node, "axis", 0) % rank
    # Counted from the end, an axis behind the indexed one keeps its place whatever the ids' rank.
    others = [other if other < axis else other - rank for other in range(rank) if other != axis]
    across = [Way({0: cutter.along(table, other)}, other) for other in others]
    return [*across, Way({0: cutter.along(table, axis)}, axis, looks_up=True)]


def _gather_blocks(node: ir.Node, table: ir.Value, cutter: Cutter) -> list[Way]:
    shape = cutter.shape(table)
    axis = integer_attribute(node, "gather_axis", 0) % len(shape)
    if axis == integer_attribute(node, "quantize_axis", 1) % len(shape):
        raise CannotFix("it is quantized along the axis that it is indexed by")
    outer, given = math.prod(shape[:axis]), {i: input_at(node, i) for i in (0, 2, 3)}
    cuts = {i: Cut(value, outer, shape[axis]) for i, value in given.items() if value is not None}
    return [Way(cuts, axis, looks_up=True)]


# The index of the weight among the operator's inputs, and what finds the ways.
_SITES: dict[str, tuple[int, Callable[[ir.Node, ir.Value, Cutter], list[Way]]]] = {
    "MatMul": (1, _matmul),
    "MatMulInteger": (1, _matmul),
    "Gemm": (1, _gemm),
    "Conv": (1, _conv),
    "Gather": (0, _gather),
    "com.microsoft::MatMulNBits": (1, _matmul_n_bits),
    "com.microsoft::GatherBlockQuantized": (0, _gather_blocks),
}
