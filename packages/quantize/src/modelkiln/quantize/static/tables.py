"""A token table as int8 with a scale for each row. Only the rows looked up are widened."""

import numpy as np
import onnx_ir as ir

from modelkiln.quantize.editing import Editor
from modelkiln.quantize.layers import LayerRecord
from modelkiln.quantize.sites import Site
from modelkiln.quantize.tensors import not_finite

_PIECE_VALUES = 1 << 20


def round_table(editor: Editor, sites: list[Site]) -> LayerRecord:
    """`sites` are the Gathers of one table."""
    matrix = sites[0].matrix
    codes, scales = np.empty(matrix.shape, np.int8), np.empty((matrix.rows, 1), np.float32)
    read, squared_error, squared_norm = matrix.reader(), 0.0, 0.0
    for rows in matrix.pieces(_PIECE_VALUES):
        values = read(rows).astype(np.float32)
        if not np.isfinite(values).all():
            raise not_finite(matrix.name)
        scales[rows] = np.maximum(np.abs(values).max(1, keepdims=True) / 127, 1e-30)
        codes[rows] = np.rint(values / scales[rows])
        squared_error += float(np.square(codes[rows] * scales[rows] - values).sum())
        squared_norm += float(np.square(values).sum())
    stored = [
        editor.store(f"{matrix.name}.int8", codes),
        editor.store(f"{matrix.name}.scale", scales),
    ]
    result = sites[0].node.outputs[0].name or ""
    for site in sites:
        node = site.node
        levels, steps = (editor.add(node, "Gather", [table, node.inputs[1]]) for table in stored)
        levels = editor.add(node, "Cast", [levels], {"to": int(ir.DataType.FLOAT)})
        editor.replace(node, editor.add(node, "Mul", [levels, steps]))
    return LayerRecord(sites[0].module, "embedding", 8, squared_error, squared_norm, result)
