"""Weights of ONNX's 4-bit types, restated as the bytes that MatMulNBits takes.

What is not exactly such a weight is left as it is, for the rules to refuse.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import Weight, input_at
from modelkiln.engine.lowering.casts import redirect
from modelkiln.engine.lowering.operands import Refusal, attributes, require, weight_at

_OFFSETS = {ir.DataType.INT4: 8, ir.DataType.UINT4: 0}  # that make a code count from 0


def restate_nibbles(graph: ir.Graph) -> None:
    for node in list(graph):
        with suppress(Refusal):
            if (node.domain, node.op_type) == ("com.microsoft", "GatherBlockQuantized"):
                _table(node)
            elif (node.domain, node.op_type) == ("", "MatMul"):
                _dequantized_linear(node)


def _table(node: ir.Node) -> None:
    codes = _four_bits(node)
    zero_points = _zero_points(node, 3, codes, weight_at(node, 2), flipped=False)
    node.replace_input_with(0, _packed(codes, flipped=False))
    node.resize_inputs(4)
    node.replace_input_with(3, zero_points)


def _dequantized_linear(node: ir.Node) -> None:
    weights = input_at(node, 1)
    source = None if weights is None else weights.producer()
    if source is None or (source.domain, source.op_type) != ("", "DequantizeLinear"):
        return
    settings = attributes(source, {"axis": 1, "block_size": 0}, {"output_dtype": 0})
    codes, scales, size = _four_bits(source), weight_at(source, 1), settings["block_size"]
    inputs, outputs = codes.shape
    require(
        settings["axis"] == 0 < size
        and inputs % size == 0
        and scales.shape == (inputs // size, outputs)
        and not scales.transposed,
        "its blocks are not whole runs of inputs",
    )
    stored = (
        _packed(codes, flipped=True),
        _stored(scales, scales.tensor.dtype, scales.shape[::-1], lambda: scales.read().T),
        _zero_points(source, 2, codes, scales, flipped=True),
    )
    shape = {"K": inputs, "N": outputs, "bits": 4, "block_size": size}
    fused = ir.node(
        "MatMulNBits", [node.inputs[0], *stored], shape, domain="com.microsoft", name=node.name
    )
    fused.metadata_props.update(node.metadata_props)
    node.prepend(fused)
    old, new, graph = node.outputs[0], fused.outputs[0], node.graph
    new.name = old.name
    if graph is not None and old.is_graph_output():
        graph.outputs[graph.outputs.index(old)] = new
    redirect(old, new)


def _four_bits(node: ir.Node) -> Weight:
    codes = weight_at(node, 0)
    fits = codes.tensor.dtype in _OFFSETS and len(codes.shape) == 2 and not codes.transposed
    require(fits, "it is no matrix of a 4-bit type")
    return codes


def _zero_points(
    node: ir.Node, index: int, codes: Weight, scales: Weight, flipped: bool
) -> ir.Value | None:
    """None stands for 8, which is what the 0 of a signed code has become."""
    if input_at(node, index) is None:
        require(codes.tensor.dtype == ir.DataType.INT4, "it is unsigned and has no zero points")
        return None
    points = weight_at(node, index)
    alike = (points.tensor.dtype, points.shape) == (codes.tensor.dtype, scales.shape)
    require(alike and not points.transposed, "its zero points do not match its scales")
    return _packed(points, flipped)


def _packed(weight: Weight, flipped: bool) -> ir.Value:
    """Two to a byte, the first in the low half, with each row padded to a whole byte."""
    rows, columns = weight.shape[::-1] if flipped else weight.shape

    def read() -> npt.NDArray[Any]:
        codes = (weight.read().astype(np.int8) + _OFFSETS[weight.tensor.dtype]).view(np.uint8)
        codes = np.pad(codes.T if flipped else codes, [(0, 0), (0, columns % 2)])
        return codes[:, ::2] | codes[:, 1::2] << 4

    return _stored(weight, ir.DataType.UINT8, (rows, -(-columns // 2)), read)


def _stored(
    like: Weight, dtype: ir.DataType, shape: tuple[int, ...], read: Callable[[], npt.NDArray[Any]]
) -> ir.Value:
    tensor = ir.LazyTensor(
        lambda: ir.Tensor(np.ascontiguousarray(read()), dtype), dtype, ir.Shape(shape)
    )
    return ir.Value(name=like.source.name, const_value=tensor)
