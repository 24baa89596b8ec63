"""Rotary positions: the tables of cosines and sines, each token's row of them, and the rotation."""

from functools import cached_property

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.export.graph.builder import FLOAT, MICROSOFT, Builder
from modelkiln.export.graph.layers import scaled
from modelkiln.export.rope import Rope

Pair = tuple[ir.Value, ir.Value]  # cosines and sines
Floats = npt.NDArray[np.float32]

# Larger tables are written as a formula of constants, which a runtime evaluates once, on loading.
_MAX_STORED_BYTES = 4 << 20


class Rotary:
    """The nodes that all layers with one `Rope` share. Each is added when first needed."""

    def __init__(self, graph: Builder, rope: Rope, positions: int, ids: ir.Value | None) -> None:
        self._graph, self._rope, self._position_ids = graph, rope, ids
        # Runs of rows, each counting from position 0: its length and its frequencies.
        self._runs = [(rope.long_from or positions, _frequencies(rope, rope.stretches))]
        if rope.long_from:
            self._runs.append((positions, _frequencies(rope, rope.long_stretches)))

    @cached_property
    def tables(self) -> Pair:
        """fp32 [rows, pairs]."""
        graph, shape = self._graph, (sum(rows for rows, _ in self._runs), self._rope.pairs)
        if 2 * FLOAT.itemsize * shape[0] * shape[1] > _MAX_STORED_BYTES:
            return self._formula()
        return (
            graph.computed("cos_cache", FLOAT, shape, lambda: self._table(np.cos)),
            graph.computed("sin_cache", FLOAT, shape, lambda: self._table(np.sin)),
        )

    def rotate_fused(self, scope: str, x: ir.Value, heads: int) -> ir.Value:
        """`x` is [batch, tokens, heads * head size]."""
        return self._graph.op(
            "RotaryEmbedding",
            scope,
            x,
            *self._fused_inputs,
            domain=MICROSOFT,
            interleaved=0,
            num_heads=heads,
            rotary_embedding_dim=2 * self._rope.pairs,
        )

    def rotate(self, scope: str, x: ir.Value, size: int) -> ir.Value:
        """`x` is [batch, tokens, heads, size]."""
        return rotate(self._graph, scope, x, *self._token_rows, self._rope.pairs, size)

    def _table(self, function: np.ufunc) -> Floats:
        angles = [np.outer(np.arange(rows, dtype=np.float32), run) for rows, run in self._runs]
        table: Floats = function(np.concatenate(angles)) * np.float32(self._rope.amplitude)
        return table

    def _formula(self) -> Pair:
        graph, scope, runs = self._graph, "rotary/table", []

        def stored(name: str, values: float | Floats) -> ir.Value:
            tensor = ir.Tensor(np.array(values, np.float32), name=f"{scope}/{name}")
            return graph.initializer(tensor)

        for rows, frequencies in self._runs:
            limits = (stored("start", 0), stored("rows", rows), stored("step", 1))
            column = graph.unsqueeze(scope, graph.op("Range", scope, *limits), 1)
            runs.append(graph.op("Mul", scope, column, stored("frequencies", frequencies)))
        angles = graph.op("Concat", scope, *runs, axis=0) if runs[1:] else runs[0]
        cos, sin = (graph.op(function, scope, angles) for function in ("Cos", "Sin"))
        amplitude = self._rope.amplitude
        return scaled(graph, scope, cos, amplitude), scaled(graph, scope, sin, amplitude)

    @cached_property
    def _rows(self) -> ir.Value:
        """Each token's row of the tables: [batch, tokens], or for M-RoPE [batch, tokens, pairs]."""
        graph, rope, ids, scope = self._graph, self._rope, self._position_ids, "rotary/rows"
        assert ids is not None
        if rope.axes:
            by_token = graph.op("Transpose", scope, ids, perm=[1, 2, 0])
            return graph.op(
                "Gather", scope, by_token, graph.integers("axis_of_pair", rope.axes), axis=2
            )
        if not rope.long_from:
            return ids
        short = graph.constant(rope.long_from)
        long = graph.op(
            "GreaterOrEqual", scope, graph.op("ReduceMax", scope, ids, keepdims=0), short
        )
        return graph.op("Add", scope, ids, graph.op("Where", scope, long, short, graph.constant(0)))

    def _picked(self) -> list[ir.Value]:
        """M-RoPE's cosines and sines, [batch * tokens, pairs]."""
        graph, scope = self._graph, "rotary/picked"
        rows = graph.reshape(scope, self._rows, -1, self._rope.pairs)
        return [graph.op("GatherElements", scope, table, rows, axis=0) for table in self.tables]

    @cached_property
    def _fused_inputs(self) -> tuple[ir.Value, ...]:
        """RotaryEmbedding knows one position, so M-RoPE gives it tables with a row per token."""
        if not self._rope.axes:
            return self._rows, *self.tables
        graph, scope = self._graph, "rotary/tokens"
        shape = graph.op("Shape", scope, self._rows, end=2)
        count = graph.op("ReduceProd", scope, shape, keepdims=0)
        numbers = graph.op("Range", scope, graph.constant(0), count, graph.constant(1))
        return graph.op("Reshape", scope, numbers, shape), *self._picked()

    @cached_property
    def _token_rows(self) -> Pair:
        """[batch, tokens, 1, pairs]."""
        graph, scope = self._graph, "rotary/tokens"
        if self._rope.axes:
            shape = graph.op("Shape", scope, self._rows)
            cos, sin = (graph.op("Reshape", scope, picked, shape) for picked in self._picked())
        else:
            cos, sin = (graph.op("Gather", scope, table, self._rows) for table in self.tables)
        return graph.unsqueeze(scope, cos, 2), graph.unsqueeze(scope, sin, 2)


def rotate(
    graph: Builder, scope: str, x: ir.Value, cos: ir.Value, sin: ir.Value, pairs: int, size: int
) -> ir.Value:
    """Turn elements i and i + `pairs` of the last axis, of `size`, by the angles' element i."""
    widths = [width for width in (pairs, pairs, size - 2 * pairs) if width]
    names = ("first", "second", "rest")[: len(widths)]
    split = graph.node("Split", scope, x, graph.constant(widths), outputs=names, axis=-1)
    first, second, *rest = split.outputs

    def turned(op_type: str, own: ir.Value, other: ir.Value) -> ir.Value:
        terms = graph.op("Mul", scope, own, cos), graph.op("Mul", scope, other, sin)
        return graph.op(op_type, scope, *terms)

    halves = turned("Sub", first, second), turned("Add", second, first)
    return graph.op("Concat", scope, *halves, *rest, axis=-1)


def _frequencies(rope: Rope, stretches: tuple[float, ...]) -> Floats:
    # Each step rounds to fp32 where transformers' does: at position 100,000 the last bit of a
    # frequency is worth a hundredth of a radian.
    exponents = np.arange(rope.pairs, dtype=np.float32) / np.float32(rope.pairs)
    periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    periods *= np.array(stretches or 1, np.float32)
    frequencies: Floats = (1 / periods * np.array(rope.rates)).astype(np.float32)
    return frequencies
