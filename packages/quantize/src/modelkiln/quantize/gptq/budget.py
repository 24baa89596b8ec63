"""Choosing each matrix's format so that the file fits a size, with the least error."""

from collections.abc import Collection, Sequence
from copy import copy

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_files import outline
from modelkiln.contract.onnx_weights import find_weight
from modelkiln.quantize.blocks import Matrix
from modelkiln.quantize.gptq.solver import Format
from modelkiln.quantize.modes import BLOCKS
from modelkiln.quantize.sites import Survey

# A runtime may round activations in blocks of the same size, and past these sizes that costs more
# than the few bytes buy. So does a zero point at 8 bits.
_BLOCKS = {4: (16, 32, 64, 128), 8: (32, 64)}
_UNITS = 1 << 16  # that the spare bytes are counted in

# The most that the graph grows by: for a site, a number of names and their fields; for a stored
# tensor, its place in the data file; for a column, its folded scale in base 64.
_NAMES = {True: 16, False: 160}  # by whether the site is a linear
_NAME_FIELDS, _TENSOR_BYTES, _COLUMN_BYTES = 32, 192, 3


def formats(block: int | None, symmetric: bool | None) -> list[Format]:
    """The formats to choose among. What the user has set holds for all."""
    sides = {4: (True, False), 8: (True,)}
    return [
        Format(bits, size, side)
        for bits, sizes in _BLOCKS.items()
        for size in (sizes if block is None else (block,))
        for side in (sides[bits] if symmetric is None else (symmetric,))
    ]


def format_of(matrix: Matrix) -> Format:
    return Format(matrix.bits, matrix.block, matrix.symmetric)


def set_format(matrix: Matrix, form: Format) -> Matrix:
    matrix.bits, matrix.block, matrix.symmetric = form
    return matrix


def sizes(matrices: Sequence[Matrix], choices: Sequence[Format]) -> npt.NDArray[np.int64]:
    """Bytes [matrices, formats]."""
    table = [[set_format(copy(matrix), form).nbytes for form in choices] for matrix in matrices]
    return np.array(table, np.int64).reshape(len(matrices), len(choices))


def other_bytes(model: ir.Model, found: Survey, free: Collection[Matrix]) -> int:
    """The most that the written files can hold besides the matrices `free`."""
    (proto, tensors), sites = outline(model), found.sites
    halved = {id(weight.tensor) for weight in found.halved}
    nodes = {site.node for site in sites}
    weights = {site.matrix.weight for site in sites}
    gone = {id(weight.tensor) for weight in weights if _only_feeds(weight.source, nodes)}
    total = proto.ByteSize()
    for tensor in tensors:
        if id(tensor) in halved:
            total += _TENSOR_BYTES + 2 * tensor.size
        elif id(tensor) not in gone:
            total += _TENSOR_BYTES + tensor.nbytes * (1 + (tensor.dtype == ir.DataType.BFLOAT16))
    for site in sites:
        longest = _longest_name(site.node, site.module, site.matrix.name)
        total += _NAMES[site.is_linear] * (longest + _NAME_FIELDS) + 3 * _TENSOR_BYTES
    for weight in found.halved:  # a Cast for each reader
        readers = weight.source.consumers()
        total += sum(_NAMES[True] * (_longest_name(node) + _NAME_FIELDS) for node in readers)
    inputs = {site.node.inputs[0]: site.matrix.columns for site in sites if site.is_linear}
    total += _COLUMN_BYTES * sum(inputs.values())
    return total + sum(_most_bytes(matrix) for matrix in {s.matrix for s in sites} - {*free})


def _longest_name(node: ir.Node, *others: str) -> int:
    return max(len((name or "").encode()) for name in (node.name, node.outputs[0].name, *others))


def _most_bytes(matrix: Matrix) -> int:
    if matrix.scheme == BLOCKS:
        return matrix.nbytes
    return matrix.nbytes + matrix.rows * (2 * matrix.blocks + 4)  # with float32 scales


def _only_feeds(value: ir.Value, nodes: set[ir.Node]) -> bool:
    return not value.is_graph_output() and all(
        node in nodes or (find_weight(node.outputs[0]) and _only_feeds(node.outputs[0], nodes))
        for node in value.consumers()
    )


def choose(errors: npt.NDArray[np.float64], sizes: npt.NDArray[np.int64], budget: int) -> list[int]:
    """A column for each row, with the least sum of `errors` whose `sizes` fit. The least must."""
    extra = sizes - sizes.min(1, keepdims=True)
    spare = min(budget - int(sizes.min(1).sum()), int(extra.max(1).sum()) * 2)
    unit = spare // _UNITS + 1
    costs, best = -(-extra // unit), np.zeros(spare // unit + 1)  # by the units spent, at most
    picks = []
    for row_errors, row_costs in zip(errors, costs, strict=True):
        trials = np.full((len(row_costs), len(best)), np.inf)
        order = np.argsort(row_costs, kind="stable")  # of equals, the smaller wins
        for trial, error, cost in zip(trials, row_errors[order], row_costs[order], strict=True):
            trial[cost:] = best[: max(len(best) - cost, 0)] + error
        picks.append(order.astype(np.uint8)[trials.argmin(0)])
        best = trials.min(0)
    chosen, left = [], len(best) - 1
    for pick, row_costs in zip(picks[::-1], costs[::-1], strict=True):
        chosen.append(int(pick[left]))
        left -= row_costs[chosen[-1]]
    return chosen[::-1]
