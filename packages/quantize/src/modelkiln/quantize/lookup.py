"""Reading rows of a quantized table with ai.onnx operators.

onnxruntime has GatherBlockQuantized for this, but the wasm build that browsers load lacks it.
"""

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.quantize.editing import Editor
from modelkiln.quantize.sites import Site

_NIBBLE = 16


def look_up(
    editor: Editor,
    site: Site,
    codes: ir.Value,
    scales: ir.Value,
    zero_points: ir.Value | None = None,
) -> tuple[ir.Value, ir.Value]:
    """The gathered codes, and the rows that they stand for."""
    matrix, steps = site.matrix, _Steps(editor, site)
    gathered = steps.gather(codes)
    levels = steps.floats(gathered)  # [ids, blocks, bytes]
    if matrix.bits == 4:
        pairs = steps.each(levels, 0, matrix.block // 2, 1)
        levels = steps.each(steps.nibbles(pairs, axis=3), 0, matrix.block)
    if zero_points is None:
        levels = steps.apply("Sub", levels, 2 ** (matrix.bits - 1))
    else:
        zeros = steps.floats(steps.gather(zero_points))
        if matrix.bits == 4:
            zeros = steps.nibbles(steps.each(zeros, matrix.zero_point_bytes, 1), axis=2)
            zeros = steps.each(zeros, 2 * matrix.zero_point_bytes)
            zeros = steps.first(zeros, matrix.blocks) if matrix.blocks % 2 else zeros
        levels = steps.add("Sub", levels, steps.each(zeros, matrix.blocks, 1))
    values = steps.add("Mul", levels, steps.each(steps.gather(scales), 0, 1))
    rows = steps.like_ids(values, matrix.blocks * matrix.block)
    return gathered, steps.first(rows, matrix.columns) if matrix.columns % matrix.block else rows


class _Steps:
    """The nodes of one lookup.

    From opset 14 the ids are flattened, so that every shape but the last is a constant. Before
    that, Reshape takes a size of 0 from its input, so the ids keep their axes: there may be none.
    """

    def __init__(self, editor: Editor, site: Site) -> None:
        self._editor, self._site = editor, site
        self._opset = editor.model.opset_imports.get("", onnx.defs.onnx_opset_version())
        self._flat, self._ids = self._opset >= 14, site.node.inputs[1]
        self._indices = self._ids
        if self._flat:
            self._indices = self.add("Reshape", self._ids, self._integers(-1))

    def add(self, operator: str, *inputs: ir.Value | None, **attributes: object) -> ir.Value:
        return self._editor.add(self._site.node, operator, inputs, attributes)

    def apply(self, operator: str, value: ir.Value, number: float) -> ir.Value:
        name, dtype = f"{self._site.matrix.name}.{operator}", self._site.dtype.numpy()
        return self.add(operator, value, self._editor.store(name, np.array(number, dtype)))

    def gather(self, table: ir.Value) -> ir.Value:
        return self.add("Gather", table, self._indices)

    def floats(self, value: ir.Value) -> ir.Value:
        return self.add("Cast", value, to=int(self._site.dtype))

    def nibbles(self, pairs: ir.Value, axis: int) -> ir.Value:
        """Both halves of each byte, along the last axis. That is `axis` where the ids are flat."""
        high = self.add("Floor", self.apply("Mul", pairs, 1 / _NIBBLE))
        low = self.add("Sub", pairs, self.apply("Mul", high, _NIBBLE))
        return self.add("Concat", low, high, axis=axis if self._flat else -1)

    def each(self, value: ir.Value, *shape: int) -> ir.Value:
        """Reshape what each id has. A size of 0 stays as it is."""
        if self._flat:
            return self.add("Reshape", value, self._integers(0, *shape))
        return self.like_ids(value, *shape)

    def like_ids(self, value: ir.Value, *shape: int) -> ir.Value:
        sizes = self.add("Concat", self.add("Shape", self._ids), self._integers(*shape), axis=0)
        return self.add("Reshape", value, sizes, **({"allowzero": 1} if self._flat else {}))

    def first(self, value: ir.Value, count: int) -> ir.Value:
        """That many along the last axis."""
        if self._opset < 10:
            return self.add("Slice", value, starts=[0], ends=[count], axes=[-1])
        return self.add("Slice", value, *map(self._integers, (0, count, -1)))

    def _integers(self, *values: int) -> ir.Value:
        return self._editor.store(f"{self._site.matrix.name}.shape", np.array(values, np.int64))
