"""From the graph that torch wrote to a bundle's: folded, labelled, and free of local paths."""

import ast
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contract.onnx_weights import LAYER_KEY, MODULE_KEY, find_weight

_SCOPES = "pkg.torch.onnx.name_scopes"  # the enclosing modules, outermost first, then the operation
_WEIGHT_INPUT = {"MatMul": 1, "Gemm": 1, "Gather": 0}
_NARROWED_FROM = 256  # elements. Smaller tensors stay in the graph's own file


def clean(
    model: ir.Model, prefix: str, blocks: Mapping[str, tuple[int, ...]], owners: Collection[str]
) -> None:
    """`prefix` starts every name from torch. `owners` are the modules that hold a parameter."""
    from onnxscript import optimizer

    graph, count = model.graph, len(model.graph.outputs)
    passes.InlinePass()(model)
    for value in list(graph.initializers.values()):
        value.name = (value.name or "").removeprefix(prefix)
    # While they are outputs, no rewrite can fuse the layers' results away.
    layers = _layer_outputs(graph, prefix, blocks)
    graph.outputs.extend(layers.values())
    optimizer.optimize_ir(model, should_fold=_keeps_weights)
    results = dict(zip(layers, graph.outputs[count:], strict=True))
    del graph.outputs[count:]
    modules = {node: name for node in graph if (name := _module(node, prefix, owners))}

    holders: list[ir.Model | ir.Graph | ir.Node] = [model, *model.graphs(), *graph.all_nodes()]
    for holder in holders:
        holder.metadata_props.clear()
        holder.doc_string = None
    for inner in model.graphs():
        made = (value for node in inner for value in node.outputs)
        for value in (*inner.inputs, *inner.initializers.values(), *made):
            value.metadata_props.clear()
            value.doc_string = None
    for node, name in modules.items():
        node.metadata_props[MODULE_KEY] = name
    for name, value in results.items():
        maker = value.producer()
        if maker is not None and maker.op_type == "Identity" and not value.uses():
            doubled = maker.inputs[0]  # a real output
            maker = None if doubled is None else doubled.producer()
        if maker is not None and len(maker.outputs) == 1:
            maker.metadata_props.setdefault(LAYER_KEY, name)
    passes.RemoveUnusedNodesPass()(model)


def narrow_weights(graph: ir.Graph, dtype: ir.DataType) -> None:
    """Store behind a Cast each fp32 weight that `dtype`, the checkpoint's, holds exactly."""
    for value in list(graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size < _NARROWED_FROM:
            continue
        with np.errstate(over="ignore"):
            narrow = tensor.numpy().astype(dtype.numpy())
        if value.is_graph_output() or not np.array_equal(narrow, tensor.numpy()):
            continue
        cast = ir.node("Cast", [None], {"to": int(ir.DataType.FLOAT)}, name=f"{value.name}/Cast")
        cast.outputs[0].name = f"{value.name}/Cast/output"
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        value.const_value, value.dtype = ir.Tensor(narrow, dtype, name=value.name), dtype
        graph.insert_before(graph[0], cast)


def _keeps_weights(node: ir.Node) -> bool | None:
    """Folding a weight's Transpose would lose its name, and store a tied table twice."""
    return False if node.op_type == "Transpose" and len(node.inputs[0].shape or ()) == 2 else None  # type: ignore[union-attr]


def _scopes(node: ir.Node, prefix: str) -> list[str]:
    scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[:-1]
    return [scope.removeprefix(prefix) for scope in scopes if scope.startswith(prefix)]


def _layer_outputs(
    graph: ir.Graph, prefix: str, blocks: Mapping[str, tuple[int, ...]]
) -> dict[str, ir.Value]:
    """For each block, the one value of its output's shape that leaves it. Inner blocks go first."""
    inside = {node: _scopes(node, prefix) for node in graph.all_nodes()}
    leaving: defaultdict[str, list[ir.Value]] = defaultdict(list)
    for node in graph:
        for name in reversed([name for name in inside[node] if name in blocks]):
            leaving[name] += [
                value
                for value in node.outputs
                if _fits(value, blocks[name])
                and (
                    value.is_graph_output()
                    or any(name not in inside[user] for user in value.consumers())
                )
            ]
    names: dict[ir.Value, str] = {}
    for name in blocks:  # in the order in which they returned
        if len(leaving[name]) == 1:
            names.setdefault(leaving[name][0], name)
    return {name: value for value, name in names.items()}


def _fits(value: ir.Value, shape: tuple[int, ...]) -> bool:
    if value.dtype != ir.DataType.FLOAT or value.shape is None or len(value.shape) != len(shape):
        return False
    return all(not isinstance(a, int) or a == b for a, b in zip(value.shape, shape, strict=True))


def _module(node: ir.Node, prefix: str, owners: Collection[str]) -> str | None:
    """The name of the linear or embedding that `node` is, if it is one."""
    if node.op_type not in _WEIGHT_INPUT:
        return None
    weight = find_weight(node.inputs[_WEIGHT_INPUT[node.op_type]])
    if weight is None or len(weight.shape) != 2 or not weight.tensor.dtype.is_floating_point():
        return None
    # A tied weight has one name, so the scope comes first.
    names = [*_scopes(node, prefix)[-1:], (weight.source.name or "").rpartition(".")[0]]
    return next((name for name in names if name in owners), None)
