"""WebGPU's limits on the buffers that a shader binds: finding what is over them, and fixing it."""

from collections.abc import Mapping

import onnx_ir as ir

from modelkiln.contract.onnx_functions import inline_functions
from modelkiln.export.passes.bindings import split_weights
from modelkiln.export.passes.cutting import source_of
from modelkiln.export.passes.editing import CannotFix, Names, Rewrite, describe, operator_of
from modelkiln.export.passes.shapes import Shapes
from modelkiln.export.passes.variadic import VARIADIC, buffers

_Reasons = Mapping[ir.Node | ir.Value, str]


def over_limits(
    model: ir.Model, max_buffers: int, max_size: int, reasons: _Reasons | None = None
) -> list[str]:
    """A sentence for each thing that is over, which ends with its entry in `reasons`."""
    nodes, shapes = _nodes(model), Shapes(model)
    over: dict[ir.Node | ir.Value, str] = {
        node: f"{describe(node)} binds {buffers(node)} buffers, more than {max_buffers}"
        for node in nodes
        if _is_wide(node, max_buffers)
    }
    bound = dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs))
    large = [value for value in bound if value is not None and shapes[value].nbytes > max_size]
    # A weight is listed once, at the largest size that it takes on the way to its readers.
    for value in sorted(large, key=lambda value: shapes[value].nbytes):
        source = source_of(value)
        size = f"{shapes[value].nbytes:,} bytes, more than {max_size:,}"
        if source is not None:
            over[source] = f"Tensor {source.name!r} takes {size}"
        else:
            over[value] = f"Value {value.name!r}, which is not a weight, takes {size}"
    why = reasons or {}
    return [f"{text}: {why[item]}." if item in why else f"{text}." for item, text in over.items()]


def fit_limits(model: ir.Model, max_buffers: int, max_size: int) -> tuple[list[str], list[str]]:
    """Rewrite the model. Returns what was changed, and what is still over."""
    shapes, names = Shapes(model), Names(model)
    changes, obstacles = split_weights(model, _nodes(model), shapes, names, max_size)
    reasons: dict[ir.Node | ir.Value, str] = {**obstacles}  # type: ignore[dict-item]
    # Only now, as the pieces of a weight may have brought a wide Concat.
    for node, opset in _nodes(model).items():
        if _is_wide(node, max_buffers):
            change = f"Rewrote {describe(node)}, which bound {buffers(node)} buffers."
            new = Rewrite(node, names, opset)
            try:
                new.finish(VARIADIC[node.op_type](new, max_buffers, shapes))
                changes.append(change)
            except CannotFix as reason:
                new.undo()
                reasons[node] = str(reason)
    left = over_limits(model, max_buffers, max_size, reasons)
    # A function's body does not know the weights, types and attributes that it is called with.
    if left and inline_functions(model):
        more, left = fit_limits(model, max_buffers, max_size)
        changes += ["Inlined the model's functions.", *more]
    return changes, left


def _is_wide(node: ir.Node, max_buffers: int) -> bool:
    return operator_of(node) in VARIADIC and buffers(node) > max_buffers


def _nodes(model: ir.Model) -> dict[ir.Node, int]:
    """Every node, with the version of the standard operators that holds where it is."""
    default = model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    return {
        node: root.opset_imports.get("", default) for root in roots for node in root.all_nodes()
    }
