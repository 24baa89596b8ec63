"""Rotary tables, stored or computed from constants, and which of their rows a token takes."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_weights import find_weight, input_at
from modelkiln.engine.lowering.operands import Refusal, float_matrix, require
from modelkiln.engine.lowering.patterns import (
    Anything,
    Either,
    Found,
    Input,
    Integers,
    Named,
    Node,
    Number,
    Pattern,
)
from modelkiln.engine.lowering.program import Floats, Table

_POSITIONS = Input("position_ids")
_MOST_POSITIONS = 2**24  # that fp32 counts exactly

# LongRoPE: a call that reaches the threshold takes all its rows from the second part of the table.
_THRESHOLD = Number("threshold")
_IS_LONG = Node("GreaterOrEqual", Node("ReduceMax", _POSITIONS, keepdims=0), _THRESHOLD)
_LONG_ROPE = Node("Add", _POSITIONS, Node("Where", _IS_LONG, _THRESHOLD, Number(0)))

# M-RoPE: each pair's position is on an axis of its own, so the graph picks a row for each token.
BY_AXIS = Node("Gather", Node("Transpose", _POSITIONS, perm=(1, 2, 0)), Anything("axes"), axis=2)
_ROWS = Node("Reshape", BY_AXIS, Integers(-1, "pairs"))
_IN_ORDER = Node("Reshape", Node("Range", Number(0), Anything(), Number(1)), Anything())

# onnxruntime-genai's LongRoPE: an If gives the long tables to a sequence over the threshold.
_LENGTH = Node("Gather", Node("Shape", Input("attention_mask")), Number(1))
_IS_OVER = Node("Greater", Either(_LENGTH, Node("Cast", _LENGTH, to=ir.DataType.INT32)), _THRESHOLD)

_STEPS = Node("Unsqueeze", Node("Range", Number(0), Number("rows"), Number(1)), Integers(1))
_ANGLES = Node("Mul", Anything("one factor"), Anything("other factor"))
_WAVES = {"Cos": np.cos, "Sin": np.sin}
_WAVE = Either(*(Node(name, Anything("angles")) for name in _WAVES))
_AMPLIFIED = Node("Mul", Anything("wave"), Number("amplitude"))


class Rotation(NamedTuple):
    cos: Table
    sin: Table
    axis_ends: tuple[int, int]
    long_rope_after: int = 0


def picked(name: str) -> Pattern:
    """A table's rows for M-RoPE, [batch * tokens, pairs]."""
    return Named(name, Node("GatherElements", Anything(), _ROWS))


def in_sequence(node: ir.Node, first_table: int) -> Rotation:
    """For a node that counts positions itself."""
    tables = [input_at(node, index) for index in (first_table, first_table + 1)]
    choice = tables[0] and tables[0].producer()
    threshold = long_rope_choice(choice) if choice else 0
    if choice and threshold and tables[1] and tables[1].producer() is choice:
        cos, sin = (_chosen(choice, table, threshold) for table in tables if table)
        return _plain(cos, sin)._replace(long_rope_after=threshold)
    return _plain(*(_table(node, index) for index in (first_table, first_table + 1)))


def long_rope_choice(node: ir.Node) -> int:
    """The length past which the node chooses the long tables, or 0 if it does no such thing."""
    found = _IS_OVER.find(node.inputs[0]) if (node.domain, node.op_type) == ("", "If") else None
    return int(found["threshold"]) if found else 0


def at_positions(node: ir.Node) -> Rotation:
    """For a RotaryEmbedding. One that was raised has no positions if its tables are picked."""
    ids = input_at(node, 1)
    if ids is None or _IN_ORDER.find(ids) is not None:
        return _by_axis(node)
    rotation = in_sequence(node, 2)
    if _POSITIONS.find(ids) is not None:
        return rotation
    found = _LONG_ROPE.find(ids)
    if found is None:
        raise Refusal("its positions are not the input position_ids")
    threshold = int(found["threshold"])
    require(0 < threshold < rotation.cos.rows, f"its tables have no row {threshold}")
    return rotation._replace(long_rope_after=threshold)


def _plain(cos: Table, sin: Table) -> Rotation:
    same = (sin.rows, sin.pairs) == (cos.rows, cos.pairs)
    require(same, "its two rotary tables differ in shape")
    return Rotation(cos, sin, (cos.pairs, cos.pairs))


def _by_axis(node: ir.Node) -> Rotation:
    found: Found = {}
    for index, name in ((2, "cosines"), (3, "sines")):
        found = picked(name).match(input_at(node, index), found)
    rotation = _plain(*(_table(found[name].producer(), 0) for name in ("cosines", "sines")))
    stored = find_weight(found["axes"])
    axes = stored.read().tolist() if stored and stored.shape == (rotation.cos.pairs,) else []
    require(
        len(axes) == found["pairs"] and axes == sorted(axes) and set(axes) <= {0, 1, 2},
        "its pairs do not take the three axes of position_ids one after the other",
    )
    return rotation._replace(axis_ends=(axes.count(0), len(axes) - axes.count(2)))


def _table(node: ir.Node, index: int) -> Table:
    value = input_at(node, index)
    if value is not None and not value.is_graph_input() and find_weight(value) is None:
        return _computed(value)
    matrix = float_matrix(node, index)

    def read(rows: int) -> Floats:
        return matrix.read()[0][:rows].astype(np.float32, copy=False)

    return Table(matrix.key, matrix.rows, matrix.columns, read, matrix.name)


def _chosen(choice: ir.Node, value: ir.Value, threshold: int) -> Table:
    """One table of the short branch's first rows and then the long one's, as a plan has it."""
    short, long = (
        find_weight(choice.attributes[name].as_graph().outputs[value.index() or 0])
        for name in ("else_branch", "then_branch")
    )
    if not short or not long or len(short.shape) != 2 or short.shape[1:] != long.shape[1:]:
        raise Refusal("its branches are not two stored rotary tables", choice)
    require(0 < threshold <= short.shape[0], f"its tables have no row {threshold}")

    def read(rows: int) -> Floats:
        parts = [short.read()[:threshold], long.read()[:rows]]
        return np.concatenate(parts)[:rows].astype(np.float32)

    return Table(value, threshold + long.shape[0], long.shape[1], read, value.name or "")


def _computed(value: ir.Value) -> Table:
    """Only the rows that an engine needs are ever computed."""
    scaling = _AMPLIFIED.find(value) or {"wave": value, "amplitude": 1}
    angles = _WAVE.match(scaling["wave"], {})["angles"]
    wave = _WAVES[scaling["wave"].producer().op_type]
    halves = Node("Concat", Anything("short"), Anything("long"), axis=0).find(angles)
    parts = [_ramp(part) for part in (halves.values() if halves else [angles])]
    require(len({len(rates) for _, rates in parts}) == 1, "its rotary table is ragged")

    def read(rows: int) -> Floats:
        ramps = [steps[:rows] * rates for steps, rates in parts]
        table: Floats = wave(np.concatenate(ramps)[:rows]) * np.float32(scaling["amplitude"])
        return table

    return Table(
        value, sum(len(steps) for steps, _ in parts), len(parts[0][1]), read, value.name or ""
    )


def _ramp(angles: ir.Value) -> tuple[Floats, Floats]:
    """The two factors of a table of angles: a column of positions, and each pair's frequency."""
    factors = _ANGLES.match(angles, {}).values()
    frequencies, steps = sorted(factors, key=lambda factor: _stored(factor, 1) is None)
    rates, column = _stored(frequencies, 1), _stored(steps, 2)
    if rates is None:
        raise Refusal("its frequencies are not a stored fp32 vector", angles.producer())
    if column is None or column.shape[1] != 1:  # slimming stores a short one
        rows = _STEPS.match(steps, {})["rows"]
        require(0 < rows <= _MOST_POSITIONS, f"its table has {rows} positions")
        column = np.arange(rows, dtype=np.float32)[:, None]
    return column, rates


def _stored(value: ir.Value, rank: int) -> Floats | None:
    weight = find_weight(value)
    fits = weight and weight.tensor.dtype == ir.DataType.FLOAT and len(weight.shape) == rank
    return weight.read() if weight and fits else None
