"""Rules for embeddings, linears, activations and arithmetic."""

from dataclasses import replace

import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY, ROWS_KEY, find_weight, input_at
from modelkiln.engine.lowering.casts import changes_precision
from modelkiln.engine.lowering.operands import (
    attributes,
    block_matrix,
    float_matrix,
    only_inputs,
    require,
    scalar_of,
    vector_at,
    weight_at,
)
from modelkiln.engine.lowering.program import Floats, Matrix, Step
from modelkiln.engine.lowering.translator import LARGEST, Translator
from modelkiln.engine.plan import Activation, Kind, Op

_INT8_ACCURACY = 4
_LOOKUPS: dict[str | None, Kind] = {"input_ids": "embed", "position_ids": "position"}
_GELUS: dict[str, Activation] = {"none": "gelu_erf", "tanh": "gelu_tanh"}


def gather(state: Translator, node: ir.Node) -> None:
    attributes(node, {}, {"axis": 0})
    _embed(state, node, float_matrix(node, 0))


def gather_blocks(state: Translator, node: ir.Node) -> None:
    fixed = {"gather_axis": 0, "quantize_axis": 1}
    settings = attributes(node, {"bits": 4, "block_size": 128}, fixed)
    codes = weight_at(node, 0)
    require(len(codes.shape) == 2 and settings["bits"] > 0, "its table is not a matrix")
    rows, columns = codes.shape[0], codes.shape[1] * 8 // settings["bits"]
    _embed(state, node, block_matrix(node, codes, settings, rows, columns))


def slice_table(state: Translator, node: ir.Node) -> None:
    """Drops the padding of a quantized embedding whose width is no multiple of the block."""
    only_inputs(node, 4)
    value = state.value(node, 0)
    starts, ends, axes = (weight_at(node, index).read().tolist() for index in (1, 2, 3))
    step = next(step for step in state.steps if step.out is value)
    require(
        step.op.kind == "embed"
        and _used_once(node.inputs[0])
        and (starts, len(ends)) == ([0], 1)
        and axes in ([-1], [2])
        and value.width - step.matrices[0].blocks.size < ends[0] <= value.width
        and step.matrices[0].storage in ("q4", "q8"),
        "it does more than drop an embedding's padding",
    )
    value.width = ends[0]
    step.matrices = (replace(step.matrices[0], columns=value.width),)
    state.bind(node, value)


def matmul(state: Translator, node: ir.Node) -> None:
    _linear(state, node, float_matrix(node, 1, transposed=True), int8_input=False)


def matmul_blocks(state: Translator, node: ir.Node) -> None:
    free = {"K": 0, "N": 0, "bits": 4, "block_size": 0, "accuracy_level": 0}
    settings = attributes(node, free, {})
    require(input_at(node, 4) is None, "its input 4, g_idx, reorders its blocks")
    only_inputs(node, 6)
    matrix = block_matrix(node, weight_at(node, 1), settings, settings["N"], settings["K"])
    bias = None if input_at(node, 5) is None else vector_at(node, 5, matrix.rows)
    _linear(state, node, matrix, settings["accuracy_level"] == _INT8_ACCURACY, bias)


def add(state: Translator, node: ir.Node) -> None:
    stored = next((i for i in (0, 1) if find_weight(input_at(node, i))), None)
    if stored is None:
        return _binary(state, node, Op("add"))
    value = state.value(node, 1 - stored)
    step = state.makers.get(value)
    require(
        step
        and step.op.kind == "linear"
        and step.biases[0] is None
        and _used_once(node.inputs[1 - stored]),
        "it adds a stored tensor that is not a linear's bias",
    )
    state.makers[value].biases = (vector_at(node, stored, value.width),)
    return state.bind(node, value)


def multiply(state: Translator, node: ir.Node) -> None:
    stored = next((i for i in (0, 1) if scalar_of(input_at(node, i)) is not None), None)
    if stored is None:
        return _binary(state, node, Op("multiply"))
    scale, value = scalar_of(input_at(node, stored)), state.value(node, 1 - stored)
    assert scale is not None
    require(abs(scale) <= LARGEST, f"it multiplies by {scale}")
    step = state.makers.get(value)
    if (
        step
        and (step.op.kind, step.op.scale) == ("embed", 1)
        and _used_once(node.inputs[1 - stored])
    ):
        step.op = replace(step.op, scale=float(scale))
        return state.bind(node, value)
    return _unary(state, node, Op("map", scale=float(scale)), 1 - stored)


def divide(state: Translator, node: ir.Node) -> None:
    divisor, value = scalar_of(node.inputs[-1]), state.value(node, 0)
    require(divisor and 1e-30 < abs(divisor) < 1e30, "it does not divide by a stored number")
    op = Op("map", scale=1 / (divisor or 1))
    state.bind(node, state.emit(Step(op, a=value), value.width))


def concat(state: Translator, node: ir.Node) -> None:
    require(attributes(node, {"axis": 0}, {})["axis"] in (-1, 2), "it does not join the last axis")
    only_inputs(node, 2)
    a, b = state.value(node, 0), state.value(node, 1)
    state.bind(node, state.emit(Step(Op("concat"), a=a, b=b), a.width + b.width))


def sigmoid(state: Translator, node: ir.Node) -> None:
    _unary(state, node, Op("sigmoid"))


def tanh(state: Translator, node: ir.Node) -> None:
    _unary(state, node, Op("map", cap=1.0))


def gelu(state: Translator, node: ir.Node) -> None:
    form = attributes(node, {"approximate": "none"}, {})["approximate"]
    require(form in _GELUS, f"approximate={form!r} is not supported")
    _unary(state, node, Op("map", activation=_GELUS[form]))


def fast_gelu(state: Translator, node: ir.Node) -> None:
    attributes(node, {}, {})
    only_inputs(node, 1)
    _unary(state, node, Op("map", activation="gelu_tanh"))


def reshape(state: Translator, node: ir.Node) -> None:
    attributes(node, {}, {"allowzero": 0})
    value, shape = state.activation(node, 0).value, weight_at(node, 1).read().tolist()
    require(
        len(shape) == 3 and shape[:2] == [0, -1] and shape[2] > 0 and value.width % shape[2] == 0,
        f"the shape {shape} does more than split or join heads",
    )
    state.bind(node, value, shape[2])


def cast(state: Translator, node: ir.Node) -> None:
    require(changes_precision(node), "it casts to a type other than fp32 and fp16")
    identity(state, node)


def identity(state: Translator, node: ir.Node) -> None:
    found = state.activation(node, 0)
    state.bind(node, found.value, found.group)


def _embed(state: Translator, node: ir.Node, table: Matrix) -> None:
    ids = input_at(node, 1)
    name = ids.name if ids and ids.is_graph_input() else None
    require(name in _LOOKUPS, "it does not read input_ids or position_ids")
    if _LOOKUPS[name] == "position":
        state.read_positions()
    step = Step(Op(_LOOKUPS[name], modules=(_module(node),)), matrices=(table,))
    state.bind(node, state.emit(step, table.columns))


def _linear(
    state: Translator, node: ir.Node, matrix: Matrix, int8_input: bool, bias: Floats | None = None
) -> None:
    rows = _module_rows(node, matrix.rows)
    op = Op("linear", modules=(_module(node),), module_rows=rows, int8_input=int8_input)
    step = Step(op, a=state.value(node, 0, matrix.columns), matrices=(matrix,), biases=(bias,))
    state.bind(node, state.emit(step, matrix.rows))


def _unary(state: Translator, node: ir.Node, op: Op, index: int = 0) -> None:
    value = state.value(node, index)
    state.bind(node, state.emit(Step(op, a=value), value.width))


def _binary(state: Translator, node: ir.Node, op: Op) -> None:
    a = state.value(node, 0)
    state.bind(node, state.emit(Step(op, a=a, b=state.value(node, 1, a.width)), a.width))


def _used_once(value: ir.Value | None) -> bool:
    """Whether the step behind `value` may be changed in place: nothing else sees its result."""
    while value is not None and len(value.uses()) == 1 and not value.is_graph_output():
        node = value.producer()
        if node is None or node.op_type not in ("Identity", "Reshape"):
            return True
        value = node.inputs[0]
    return False


def _module_rows(node: ir.Node, rows: int) -> tuple[int, ...]:
    if MODULE_KEY not in node.metadata_props:
        return ()
    start = node.metadata_props.get(ROWS_KEY, "0").partition(":")[0]
    require(start.isdecimal(), f"its {ROWS_KEY} is not start:end")
    return int(start), int(start) + rows


def _module(node: ir.Node) -> str:
    return node.metadata_props.get(MODULE_KEY) or node.name or ""
