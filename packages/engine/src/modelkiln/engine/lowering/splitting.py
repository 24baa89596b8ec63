"""A linear whose output is cut apart, as packed Q, K and V are, is a linear for each part.

Fusion joins them again, and an adapter can tell them apart.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.engine.lowering.operands import Refusal, attributes, require, weight_at
from modelkiln.engine.lowering.program import Matrix, Step, Value
from modelkiln.engine.lowering.translator import Translator

# Key in a linear's metadata: the checkpoint's names for its parts, with commas between them.
PARTS_KEY = "modelkiln.parts"


def split(state: Translator, node: ir.Node) -> None:
    count = len(node.outputs)
    axis = attributes(node, {"axis": 0}, {"num_outputs": count})["axis"]
    require(axis in (-1, 2), "it does not cut the last axis")
    if input_at(node, 1) is None:
        widths = [state.value(node, 0).width // count] * count
    else:
        widths = weight_at(node, 1).read().ravel().tolist()
    for index, part in enumerate(cut(state, node, widths)):
        state.bind(node, part, output=index)


def cut(state: Translator, node: ir.Node, widths: Sequence[int]) -> list[Value]:
    """The parts of the node's first input."""
    whole, source = state.value(node, 0), node.inputs[0]
    step = state.makers.get(whole)
    names = [value for value, found in state.known.items() if found.value is whole]
    private = all(len(value.uses()) == 1 and not value.is_graph_output() for value in names)
    if source is None or step is None or step.op.kind != "linear" or not private:
        raise Refusal("it cuts something other than a linear's result that nothing else reads")
    fits = min(widths, default=0) > 0 and sum(widths) == whole.width
    require(fits, f"parts of {list(widths)} do not make up its input of {whole.width}")
    maker = names[0].producer()
    modules = maker.metadata_props.get(PARTS_KEY, "").split(",") if maker else []
    state.steps.remove(step)
    parts, start, (bias,) = [], 0, step.biases
    for index, width in enumerate(widths):
        rows = slice(start, start := start + width)
        if len(modules) == len(widths):
            op = replace(step.op, modules=(modules[index],), module_rows=(0, width))
        else:
            edges = [(at + rows.start, at + rows.stop) for at in step.op.module_rows[:1]]
            op = replace(step.op, module_rows=edges[0] if edges else ())
        part = Step(
            op,
            a=step.a,
            matrices=(_rows(step.matrices[0], rows),),
            biases=(None if bias is None else bias[rows],),
        )
        parts.append(state.emit(part, width))
    return parts


def _rows(matrix: Matrix, rows: slice) -> Matrix:
    def read() -> tuple[npt.NDArray[Any], ...]:
        return tuple(array[rows] for array in matrix.read())

    key = (matrix.key, rows.start, rows.stop)
    return replace(matrix, key=key, rows=rows.stop - rows.start, read=read)
