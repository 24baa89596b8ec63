"""Rewriting a node with many inputs or outputs as several that each bind few buffers."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.export.passes.editing import CannotFix, Rewrite, integer_attribute, known_integers
from modelkiln.export.passes.shapes import Shapes

Narrow = Callable[[Rewrite, int, Shapes], Sequence[ir.Value]]

_TO_THE_END = 2**62


def buffers(node: ir.Node) -> int:
    return sum(value is not None for value in node.inputs) + len(node.outputs)


def _concat(new: Rewrite, limit: int, _shapes: Shapes) -> list[ir.Value]:
    """A tree, so that each element is copied as few times as can be."""

    def joined(values: Sequence[ir.Value | None]) -> ir.Value | None:
        if len(values) == 1:
            return values[0]
        parts = [joined(values[start:end]) for start, end in _groups(len(values), limit - 1)]
        return new.node("Concat", parts, new.old.attributes).outputs[0]

    result = joined(new.old.inputs)
    assert result is not None
    return [result]


def _chain(new: Rewrite, limit: int, _shapes: Shapes, operator: str = "") -> list[ir.Value]:
    """From left to right, as runtimes do it: a tree would round a sum differently."""
    total, *rest = new.old.inputs
    for start in range(0, len(rest), limit - 2):
        total = new.op(operator or new.old.op_type, total, *rest[start : start + limit - 2])
    assert total is not None
    return [total]


def _mean(new: Rewrite, limit: int, shapes: Shapes) -> list[ir.Value]:
    """The sum times the reciprocal of the count. Dividing would round unlike onnxruntime."""
    values = [value for value in (*new.old.inputs, *new.old.outputs) if value is not None]
    dtype = next(filter(None, (shapes[value].dtype for value in values)), None)
    if dtype is None:
        raise CannotFix("the type of its inputs is not known")
    # onnxruntime computes a 16-bit mean in fp32, reciprocal included.
    wide = ir.DataType.FLOAT if dtype.bitwidth == 16 else dtype
    (total,) = _chain(new, limit, shapes, "Sum")
    factor = new.constant(1 / len(new.old.inputs), wide.numpy())
    if wide == dtype:
        return [new.op("Mul", total, factor)]
    return [
        new.op("Cast", new.op("Mul", new.op("Cast", total, to=int(wide)), factor), to=int(dtype))
    ]


def _split(new: Rewrite, limit: int, shapes: Shapes) -> list[ir.Value]:
    data, count = new.old.inputs[0], len(new.old.outputs)
    assert data is not None
    sizes = _sizes(new, data, shapes)
    if sizes is None:
        return _equal_slices(new, data, count)
    axis = {name: value for name, value in new.old.attributes.items() if name == "axis"}
    fan_out = limit - (1 if new.opset < 13 else 2)

    def parted(value: ir.Value, first: int, last: int) -> list[ir.Value]:
        if last - first == 1:
            return [value]
        groups = [(first + start, first + end) for start, end in _groups(last - first, fan_out)]
        if isinstance(sizes, ir.Value):
            totals = [new.op("ReduceSum", new.slice(sizes, *group)) for group in groups]
            given = new.op("Concat", *totals, axis=0)
            node = new.node("Split", [value, given], axis, len(groups))
        elif new.opset < 13:
            split = {"split": [sum(sizes[start:end]) for start, end in groups]}
            node = new.node("Split", [value], axis | split, len(groups))
        else:
            given = new.constant([sum(sizes[start:end]) for start, end in groups])
            node = new.node("Split", [value, given], axis, len(groups))
        parts = zip(node.outputs, groups, strict=True)
        return [result for part, group in parts for result in parted(part, *group)]

    return parted(data, 0, count)


def _sizes(new: Rewrite, data: ir.Value, shapes: Shapes) -> list[int] | ir.Value | None:
    """Known now, or computed by the graph. None for equal parts before Split took an input."""
    if (given := input_at(new.old, 1)) is not None:
        return known_integers(given) or given
    if (attribute := new.old.attributes.get("split")) is not None:
        if attribute.is_ref():
            raise CannotFix("its sizes are an attribute of the function around it")
        return list(attribute.as_ints())
    # Each part but the last has the size of the axis over the count, rounded up.
    count, axis, shape = len(new.old.outputs), _axis(new), shapes[data].shape
    if shape is not None and (length := shape[axis]) is not None:
        each = -(-length // count)
        return [each] * (count - 1) + [length - each * (count - 1)]
    if new.opset < 13:
        return None
    whole = _length(new, data)
    part = new.op("Div", new.op("Add", whole, new.constant(count - 1)), new.constant(count))
    others = new.op("Mul", part, new.constant([1] * (count - 1) + [1 - count]))
    return new.op("Add", others, new.op("Mul", whole, new.constant([0] * (count - 1) + [1])))


def _equal_slices(new: Rewrite, data: ir.Value, count: int) -> list[ir.Value]:
    axis = _axis(new)
    part = new.op("Div", _length(new, data), new.constant(count))
    if new.opset >= 10:
        bounds = [new.op("Mul", part, new.constant([index])) for index in range(count + 1)]
        axes = new.constant([axis])
        return [new.op("Slice", data, start, end, axes) for start, end in pairwise(bounds)]
    # Slice has fixed bounds here, so the parts are given an axis of their own and picked from it.
    shape = new.op("Shape", data)
    after = [] if axis == -1 else [new.slice(shape, axis + 1, _TO_THE_END)]
    front = new.op("Concat", new.slice(shape, 0, axis), new.constant([count]), part, axis=0)
    stacked = new.op("Reshape", data, new.op("Concat", front, *after, axis=0))
    own = axis - 1 if axis < 0 else axis
    return [new.op("Gather", stacked, new.constant(index), axis=own) for index in range(count)]


def _axis(new: Rewrite) -> int:
    return integer_attribute(new.old, "axis", 0)


def _length(new: Rewrite, data: ir.Value) -> ir.Value:
    axis = _axis(new)
    return new.slice(new.op("Shape", data), axis, axis + 1 or _TO_THE_END)


def _groups(count: int, most: int) -> list[tuple[int, int]]:
    """At most `most` runs that cover `count` items, each of which makes a tree one level lower."""
    size = 1
    while size * most < count:
        size *= most
    return [(start, min(start + size, count)) for start in range(0, count, size)]


def _einsum(_new: Rewrite, _limit: int, _shapes: Shapes) -> list[ir.Value]:
    raise CannotFix("another order of contraction would round differently")


# The operators that bind all of their operands to one shader. Control flow and sequences bind none.
VARIADIC: dict[str, Narrow] = {
    "Concat": _concat,
    "Split": _split,
    "Sum": _chain,
    "Max": _chain,
    "Min": _chain,
    "Mean": _mean,
    "Einsum": _einsum,
}
