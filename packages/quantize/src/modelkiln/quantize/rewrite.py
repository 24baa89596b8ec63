"""Replacing each site's node by a quantized operator. Weights are computed as they are saved."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.quantize import bnb4
from modelkiln.quantize.blocks import Matrix, pack
from modelkiln.quantize.dynamic import Dynamic
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.lookup import look_up
from modelkiln.quantize.modes import BLOCKS, BNB4, DYNAMIC
from modelkiln.quantize.sites import Site, Survey

UINT8, FLOAT, HALF = ir.DataType.UINT8, ir.DataType.FLOAT, ir.DataType.FLOAT16


def rewrite(editor: Editor, found: Survey, accuracy_level: int | None, pool: Executor) -> None:
    dynamic, readers = Dynamic(editor, pool), found.readers()
    stored = {
        matrix: dynamic.store(matrix, sites)
        if matrix.scheme == DYNAMIC
        else _STORES[matrix.scheme](editor, matrix, pool)
        for matrix, sites in readers.items()
    }
    for site in found.sites:
        node, tensors = site.node, list(stored[site.matrix])
        integers = site.matrix.scheme == DYNAMIC
        if not integers and tensors[1].dtype != site.dtype:
            tensors[1] = editor.add(node, "Cast", [tensors[1]], {"to": int(site.dtype)})
        if not site.is_linear:
            core, result = (
                dynamic.look_up(site, tensors) if integers else look_up(editor, site, *tensors)
            )
        elif integers:
            by_row = not all(other.is_linear for other in readers[site.matrix])
            core, result = dynamic.multiply(site, _activations(editor, node), tensors, by_row)
        else:
            core = result = _linear(editor, site, tensors, accuracy_level)
        if node.op_type == "Gemm":
            result = _gemm_terms(editor, site, result)
        successor = core.producer()
        assert successor is not None
        successor.name = node.name
        successor.metadata_props.update(node.metadata_props)
        editor.supersede(node, result)
    editor.sweep()


def _store_blocks(editor: Editor, matrix: Matrix, pool: Executor) -> list[ir.Value]:
    def compute() -> list[npt.NDArray[Any]]:
        rounded = matrix.finish(pool)
        zeros = [] if rounded.zero_points is None else [pack(rounded.zero_points, matrix.bits)]
        return [rounded.codes, rounded.scales, *zeros]

    name, rows, blocks = f"{matrix.name}.q{matrix.bits}", matrix.rows, matrix.blocks
    tensors = [
        (f"{name}.codes", UINT8, (rows, blocks, matrix.block * matrix.bits // 8)),
        (f"{name}.scales", HALF, (rows, blocks)),
        (f"{name}.zero_points", UINT8, (rows, matrix.zero_point_bytes)),
    ]
    return editor.store_together(compute, tensors[:2] if matrix.symmetric else tensors)


def _store_bnb4(editor: Editor, matrix: Matrix, pool: Executor) -> list[ir.Value]:
    name, (codes, blocks) = f"{matrix.name}.bnb4", bnb4.sizes(matrix)
    tensors = [(f"{name}.codes", UINT8, (codes,)), (f"{name}.absmax", FLOAT, (blocks,))]
    return editor.store_together(lambda: bnb4.quantize(matrix, pool), tensors)


_STORES = {BLOCKS: _store_blocks, BNB4: _store_bnb4}


def _activations(editor: Editor, node: ir.Node) -> ir.Value:
    activations = node.inputs[0]
    assert activations is not None
    if node.attributes.get_int("transA", 0):
        return editor.add(node, "Transpose", [activations], {"perm": [1, 0]})
    return activations


def _linear(
    editor: Editor, site: Site, stored: list[ir.Value], accuracy_level: int | None
) -> ir.Value:
    matrix, inputs = site.matrix, [_activations(editor, site.node), *stored]
    attributes = {"K": matrix.columns, "N": matrix.rows}
    if matrix.scheme == BNB4:
        attributes |= {"block_size": matrix.block, "quant_type": int(matrix.nf4)}
        return editor.add(site.node, "com.microsoft::MatMulBnb4", inputs, attributes)
    attributes |= {"bits": matrix.bits, "block_size": matrix.block}
    if accuracy_level:
        attributes["accuracy_level"] = accuracy_level
    return editor.add(site.node, "com.microsoft::MatMulNBits", inputs, attributes)


def _gemm_terms(editor: Editor, site: Site, product: ir.Value) -> ir.Value:
    """alpha * product + beta * C."""
    node = site.node

    def times(attribute: str, value: ir.Value) -> ir.Value:
        factor = node.attributes.get_float(attribute, 1.0)
        if factor == 1.0:
            return value
        stored = editor.store(f"{site.module}.{attribute}", np.array(factor, site.dtype.numpy()))
        return editor.add(node, "Mul", [value, stored])

    product, addend = times("alpha", product), input_at(node, 2)
    return product if addend is None else editor.add(node, "Add", [product, times("beta", addend)])
