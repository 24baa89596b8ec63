"""Replacing each site's node by a quantized operator. Weights are computed as they are saved."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.quantize.blocks import BLOCK, Matrix
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.lookup import look_up
from modelkiln.quantize.sites import Site, Survey


def rewrite(editor: Editor, found: Survey, accuracy_level: int | None, pool: Executor) -> None:
    stored = {matrix: _store(editor, matrix, pool) for matrix in found.matrices}
    for site in found.sites:
        codes, scales = stored[site.matrix]
        if site.dtype != ir.DataType.FLOAT16:
            scales = editor.add(site.node, "Cast", [scales], {"to": int(site.dtype)})
        if site.is_linear:
            core = _linear(editor, site, codes, scales, accuracy_level)
            result = _gemm_terms(editor, site, core)
        else:
            core, result = look_up(editor, site, codes, scales)
        successor = core.producer()
        assert successor is not None
        successor.name = site.node.name
        successor.metadata_props.update(site.node.metadata_props)
        editor.replace(site.node, result)
    editor.sweep()


def _store(editor: Editor, matrix: Matrix, pool: Executor) -> tuple[ir.Value, ir.Value]:
    # One pass gives both tensors. The second waits here for its turn to be written.
    waiting: dict[str, npt.NDArray[Any]] = {}

    def lazy(part: str, dtype: ir.DataType, *shape: int) -> ir.Value:
        def take() -> ir.Tensor[Any]:
            if part not in waiting:
                waiting["codes"], waiting["scales"] = matrix.quantize(pool)
            return ir.Tensor(waiting.pop(part))

        tensor = ir.LazyTensor(take, dtype, ir.Shape(shape))
        return editor.store(f"{matrix.name}.q{matrix.bits}.{part}", tensor)

    return (
        lazy("codes", ir.DataType.UINT8, matrix.rows, matrix.blocks, BLOCK * matrix.bits // 8),
        lazy("scales", ir.DataType.FLOAT16, matrix.rows, matrix.blocks),
    )


def _linear(
    editor: Editor, site: Site, codes: ir.Value, scales: ir.Value, accuracy_level: int | None
) -> ir.Value:
    node, matrix = site.node, site.matrix
    activations = node.inputs[0]
    if node.attributes.get_int("transA", 0):
        activations = editor.add(node, "Transpose", [activations], {"perm": [1, 0]})
    attributes = {"K": matrix.columns, "N": matrix.rows, "bits": matrix.bits, "block_size": BLOCK}
    if accuracy_level is not None:
        attributes["accuracy_level"] = accuracy_level
    return editor.add(node, "com.microsoft::MatMulNBits", [activations, codes, scales], attributes)


def _gemm_terms(editor: Editor, site: Site, product: ir.Value) -> ir.Value:
    """alpha * product + beta * C. A MatMul has none of the three."""
    node = site.node

    def times(attribute: str, value: ir.Value) -> ir.Value:
        factor = node.attributes.get_float(attribute, 1.0)
        if factor == 1.0:
            return value
        stored = editor.store(f"{site.module}.{attribute}", np.array(factor, site.dtype.numpy()))
        return editor.add(node, "Mul", [value, stored])

    product, addend = times("alpha", product), input_at(node, 2)
    return product if addend is None else editor.add(node, "Add", [product, times("beta", addend)])
