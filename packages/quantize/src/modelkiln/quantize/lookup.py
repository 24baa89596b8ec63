"""Reading rows of a quantized table with ai.onnx operators.

onnxruntime has GatherBlockQuantized for this, but the wasm build that browsers load lacks it.
"""

import numpy as np
import onnx_ir as ir

from modelkiln.quantize.blocks import BLOCK
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.sites import Site

_NIBBLE = 16


def look_up(
    editor: Editor, site: Site, codes: ir.Value, scales: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The gathered codes, and the rows that they stand for."""
    node, matrix, ids = site.node, site.matrix, site.node.inputs[1]

    def integers(*values: int) -> ir.Value:
        return editor.store(f"{matrix.name}.shape", np.array(values, np.int64))

    def reshaped(value: ir.Value | None, *shape: int) -> ir.Value:
        return editor.add(node, "Reshape", [value, integers(*shape)])

    def apply(operator: str, value: ir.Value, number: float) -> ir.Value:
        stored = editor.store(f"{matrix.name}.{operator}", np.array(number, site.dtype.numpy()))
        return editor.add(node, operator, [value, stored])

    flat = reshaped(ids, -1)
    gathered = editor.add(node, "Gather", [codes, flat])
    levels = editor.add(node, "Cast", [gathered], {"to": int(site.dtype)})  # [ids, blocks, bytes]
    if matrix.bits == 4:
        pairs = reshaped(levels, 0, 0, BLOCK // 2, 1)
        high = editor.add(node, "Floor", [apply("Mul", pairs, 1 / _NIBBLE)])
        low = editor.add(node, "Sub", [pairs, apply("Mul", high, _NIBBLE)])
        levels = reshaped(editor.add(node, "Concat", [low, high], {"axis": 3}), 0, 0, BLOCK)
    levels = apply("Sub", levels, 2 ** (matrix.bits - 1))
    steps = reshaped(editor.add(node, "Gather", [scales, flat]), 0, 0, 1)
    values = editor.add(node, "Mul", [levels, steps])
    sizes = [editor.add(node, "Shape", [ids]), integers(matrix.blocks * BLOCK)]
    shape = editor.add(node, "Concat", sizes, {"axis": 0})
    empty = {"allowzero": 1} if editor.model.opset_imports[""] >= 14 else {}  # for [1, 0] ids
    rows = editor.add(node, "Reshape", [values, shape], empty)

    if matrix.columns % BLOCK == 0:
        return gathered, rows
    if editor.model.opset_imports[""] < 10:
        bounds = {"starts": [0], "ends": [matrix.columns], "axes": [-1]}
        return gathered, editor.add(node, "Slice", [rows], bounds)
    return gathered, editor.add(node, "Slice", [rows, *map(integers, (0, matrix.columns, -1))])
