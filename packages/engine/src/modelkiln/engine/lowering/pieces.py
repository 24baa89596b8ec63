"""Putting together the weights that a graph holds in pieces, as `graph fix-gpu-buffers` cuts them.

The nodes of all pieces become one node on the whole weight, which is read only when it is packed.
What is not exactly such a cut is left as it is, for the rules to refuse.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_weights import Weight, input_at
from modelkiln.engine.lowering.casts import redirect
from modelkiln.engine.lowering.operands import Refusal, require, weight_at
from modelkiln.engine.lowering.patterns import (
    Anything,
    Found,
    Integers,
    Named,
    Node,
    Number,
    Pattern,
    reshaped,
)

# The inputs that are cut, the weight first. Every piece takes the same other ones.
_LINEARS = {"MatMul": (1,), "MatMulNBits": (1, 2, 3, 5)}
_LOOKUPS = {"Gather": (0,), "GatherBlockQuantized": (0, 2, 3)}

_Wholes = dict[tuple[object, ...], ir.Value]  # by their pieces, so that a tied table stays one


def join_pieces(graph: ir.Graph) -> None:
    wholes: _Wholes = {}
    for node in reversed(list(graph)):  # the root of a tree of Concats comes first
        join = _JOINS.get(node.op_type) if not node.domain else None
        if join is None or not (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
            continue
        try:
            new = join(node, wholes)
        except Refusal:
            continue
        old = node.outputs[0]
        new.name = old.name
        for index in [index for index, output in enumerate(graph.outputs) if output is old]:
            graph.outputs[index] = new
        redirect(old, new)


def _side_by_side(root: ir.Node, wholes: _Wholes) -> ir.Value:
    """A Concat of linears of one input, or of one lookup in some columns of a table each."""
    axis = root.attributes.get_int("axis", 0)
    parts = list(_leaves(root, axis))
    kind = parts[0].op_type
    if kind == "Gather":
        rank = len(weight_at(parts[0], 0).shape)
        require(-rank < axis < 0 == parts[0].attributes.get_int("axis", 0), "it joins no columns")
        return _merged(root, parts, _LOOKUPS[kind], rank + axis, wholes)
    require(kind in _LINEARS and axis == -1, "it does not join the outputs of linears")
    require(kind != "MatMul" or len(weight_at(parts[0], 1).shape) == 2, "it has no matrices")
    return _merged(root, parts, _LINEARS[kind], int(kind == "MatMul"), wholes)


def _leaves(node: ir.Node, axis: int) -> Iterator[ir.Node]:
    if (node.domain, node.op_type, node.attributes.get_int("axis")) != ("", "Concat", axis):
        yield node
        return
    for value in node.inputs or [None]:
        yield from _leaves(_maker(value), axis)


def _maker(value: ir.Value | None) -> ir.Node:
    node = None if value is None else value.producer()
    if node is None:
        raise Refusal("a piece is not computed")
    return node


# ---- A table cut between rows. Each id is looked up in every piece, and the right row is kept.

_KEPT = Node("Gather", Node("Concat", Anything("earlier"), Anything("last"), axis=0), Anything())
_GIVEN = Node("Cast", Anything("ids"), to=ir.DataType.INT64)
_FLAT = Node("Reshape", _GIVEN, Integers(-1))
_NEGATIVE = Node("Cast", Node("Less", _FLAT, Number(0)), to=ir.DataType.INT64)
_ROW = Named("row", Node("Add", _FLAT, Node("Mul", _NEGATIVE, Number("rows"))))
_PLACES = Node("Range", Number(0), Node("Size", _ROW), Number(1))


def _one_above_another(root: ir.Node, wholes: _Wholes) -> ir.Value:
    parts: list[ir.Node] = []
    choices: list[ir.Value | None] = []
    value = root.outputs[0]
    while kept := _KEPT.find(value):
        parts.insert(0, _maker(kept["last"]))
        choices.insert(0, _maker(value).inputs[1])
        value = kept["earlier"]
    parts.insert(0, first := _maker(value))
    axis = first.attributes.get_int("axis" if first.op_type == "Gather" else "gather_axis", 0)
    require(choices and first.op_type in _LOOKUPS and axis == 0, "it does not choose among rows")
    starts = [0, *accumulate(math.prod(weight_at(part, 0).shape[:1]) for part in parts)]
    found: Found = {"rows": starts[-1]}
    reached = [Number(1), *map(_from_row, starts[1:-1]), Number(0)]
    for index, part in enumerate(parts):
        inside = Node("Sub", reached[index], reached[index + 1])
        own_row = Node("Mul", Node("Sub", _ROW, Number(starts[index])), inside)
        found = own_row.match(input_at(part, 1), found)
        choice: Pattern = Node("Add", _PLACES, Node("Mul", inside, Node("Size", _ROW)))
        if part is parts[-1]:
            choice = reshaped(choice, Node("Shape", _GIVEN))
        if index:
            found = choice.match(choices[index - 1], found)
    return _merged(root, parts, _LOOKUPS[first.op_type], 0, wholes, found["ids"])


def _from_row(start: int) -> Pattern:
    return Node("Cast", Node("Greater", _ROW, Number(start - 1)), to=ir.DataType.INT64)


_JOINS = {"Concat": _side_by_side, "Gather": _one_above_another}


# ---- One node for all pieces


def _merged(
    root: ir.Node,
    parts: Sequence[ir.Node],
    cut: Sequence[int],
    axis: int,
    wholes: _Wholes,
    ids: ir.Value | None = None,
) -> ir.Value:
    """With `ids`, those take the place of the ones that each part looks up."""

    def shared(part: ir.Node) -> tuple[object, ...]:
        given = [ids if ids and index == 1 else value for index, value in enumerate(part.inputs)]
        others = [None if index in cut else value for index, value in enumerate(given)]
        settings = {name: found.value for name, found in part.attributes.items() if name != "N"}
        return part.domain, part.op_type, others, settings

    first = parts[0]
    cut = [index for index in cut if index == cut[0] or input_at(first, index) is not None]
    require(all(shared(part) == shared(first) for part in parts), "its pieces are used differently")
    inputs = [ids if ids and index == 1 else value for index, value in enumerate(first.inputs)]
    outputs = [part.attributes.get_int("N", 0) for part in parts]
    shares = outputs if any(outputs) else [weight_at(part, cut[0]).tensor.size for part in parts]
    for index in cut:
        pieces = [weight_at(part, index) for part in parts]
        # Codes and scales may be stored flat, so it is their sizes that must be in step.
        sizes = [piece.tensor.size for piece in pieces]
        alike = [size * shares[0] for size in sizes] == [share * sizes[0] for share in shares]
        require(alike, "its codes and scales are not cut alike")
        inputs[index] = _whole(pieces, axis, wholes)
    settings = {name: found.value for name, found in first.attributes.items()}
    if "N" in settings:
        settings["N"] = sum(outputs)
    node = ir.node(first.op_type, inputs, settings, domain=first.domain, name=root.name)
    node.metadata_props.update(root.metadata_props)
    root.prepend(node)
    return node.outputs[0]


def _whole(pieces: Sequence[Weight], axis: int, wholes: _Wholes) -> ir.Value:
    first = pieces[0]
    axis = 1 - axis if first.transposed else axis
    forms = {
        (p.tensor.dtype, p.transposed, len(p.shape), p.shape[:axis], p.shape[axis + 1 :])
        for p in pieces
    }
    require(len(forms) == 1 and axis < len(first.shape), "its pieces do not fit together")
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    shape = [*before, sum(piece.shape[axis] for piece in pieces), *after]
    lines = math.prod(before)
    require(math.prod(shape), "its pieces are empty")

    def read() -> ir.TensorProtocol:
        whole, start = np.empty((lines, math.prod(shape) // lines), first.tensor.dtype.numpy()), 0
        for piece in pieces:  # one at a time, so that they are not all in memory twice
            stored = (piece.read().T if piece.transposed else piece.read()).reshape(lines, -1)
            whole[:, start : start + stored.shape[1]] = stored
            start += stored.shape[1]
        return ir.Tensor(whole, first.tensor.dtype)

    key = (lines, *(piece.source for piece in pieces))
    if key not in wholes:
        stored = ir.Shape([lines, math.prod(shape) // lines])
        tensor = ir.LazyTensor(read, first.tensor.dtype, stored)
        wholes[key] = ir.Value(name=first.source.name, const_value=tensor)
    sizes = ir.Value(const_value=ir.Tensor(np.array(shape, np.int64)))
    value = ir.node("Reshape", [wholes[key], sizes]).outputs[0]
    return ir.node("Transpose", [value]).outputs[0] if first.transposed else value
