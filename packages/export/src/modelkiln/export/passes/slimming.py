"""Running onnxslim on a graph without its weights, and putting back what it does not keep.

Weights are shown to it as inputs. So it cannot fold a Cast, Transpose or Reshape into a wider or
second copy of one, and it needs no memory for them.
"""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
import onnxslim
from onnxslim.core.optimization import OptimizationSettings
from onnxslim.core.pattern.registry import get_fusion_patterns

from modelkiln.contract import InputError, ToolError, progress
from modelkiln.contract.onnx_files import stays_inline
from modelkiln.contract.onnx_tensors import in_memory, replace_tensors
from modelkiln.export.passes.editing import Names, remove_unused, replace_output, stored_tensor
from modelkiln.export.passes.slim_lookup import indexed_lookup

_SHAPE_INFERENCE = "shape_inference"
# It joins nested Concats into a wide one, which undoes fix-gpu-buffers and saves next to nothing.
_NEVER = ("EliminationConcat",)
_LARGEST_FOLD = 1024  # bytes
_CONVOLUTION_BYTES = 256 << 20  # in all; onnxslim holds several copies of what it is shown
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL, ir.DataType.STRING)
_CONVOLUTIONS = ("Conv", "ConvTranspose")


def step_names() -> list[str]:
    return [_SHAPE_INFERENCE, *OptimizationSettings.keys(), *get_fusion_patterns(_NEVER)]


def check_steps(skip: Sequence[str]) -> None:
    steps = step_names()
    if unknown := [step for step in skip if step not in steps]:
        raise InputError(f"--skip has no step {unknown[0]!r}. The steps are: {', '.join(steps)}.")


def slim_model(model: ir.Model, skip: Sequence[str]) -> list[str]:
    """Give `model` a slimmer graph. Returns what changed."""
    old, count = model.graph, len(list(model.graph.all_nodes()))
    names = Names(model)
    _make_names_unique(model, names)
    constants_are_inputs = model.ir_version < 4
    for value in list(old.inputs):
        if constants_are_inputs and value.is_initializer():
            old.inputs.remove(value)
    interface = list(old.inputs)
    hidden = _hide_weights(old, names)
    with progress.stage("Slimming"), indexed_lookup():
        new = _onnxslim(old, max(model.ir_version, 4), skip)
    _restore_inputs(new, interface, hidden)
    _restore_annotations(new, old)
    if constants_are_inputs:
        new.inputs.extend(new.initializers.values())
    model.graph = new
    return [f"Nodes: {count} before, {len(list(new.all_nodes()))} after."]


def _make_names_unique(model: ir.Model, names: Names) -> None:
    """Branches may reuse a name, but weights are hidden and nodes are recognised by theirs."""
    nodes: set[str | None] = set()
    values: set[str | None] = set()
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs if value.name)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *results]):
            if value.name in values:
                value.name = names.fresh(value.name or "")
            values.add(value.name)
        for node in graph:
            if not node.name or node.name in nodes:
                node.name = names.fresh(node.name or node.op_type)
            nodes.add(node.name)


def _hide_weights(main: ir.Graph, names: Names) -> dict[str | None, ir.TensorProtocol]:
    """Turn weights, wherever they are held, into inputs of the main graph. Returns them by name."""
    hidden, room = {}, _CONVOLUTION_BYTES
    for graph in [main, *main.subgraphs()]:
        constants = [node.outputs[0] for node in graph if node.op_type == "Constant"]
        for value in [*graph.initializers.values(), *constants]:
            tensor = stored_tensor(value)
            if tensor is None or (not value.is_graph_input() and _is_setting(value, tensor)):
                continue
            if _fuses(value) and tensor.nbytes <= room:
                room -= tensor.nbytes
                continue
            if value.is_graph_input():
                hidden[value.name] = tensor
                del graph.initializers[value.name or ""]
                continue
            kind, shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            stand_in = ir.Value(name=value.name, type=kind, shape=shape)
            if value.is_graph_output():  # which keeps the name
                stand_in.name = names.fresh(f"{value.name}/stored")
                copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
                graph.append(ir.node("Identity", [stand_in], outputs=[copy], name=stand_in.name))
                replace_output(graph, value, copy)
            ir.convenience.replace_all_uses_with(value, stand_in)
            remove_unused([value])
            main.inputs.append(stand_in)
            hidden[stand_in.name] = tensor
    return hidden


def _is_setting(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """A shape, an index, a scalar or Resize's scales: what folding is for."""
    resizes = all(node.op_type in ("Resize", "Upsample") for node, _ in value.uses())
    return stays_inline(tensor) and (tensor.dtype in _INDEX_TYPES or tensor.size <= 1 or resizes)


def _fuses(value: ir.Value) -> bool:
    """Whether it is one node's alone, in a convolution and the scaling that can fold into it."""
    if len(value.uses()) != 1 or value.is_graph_input() or value.is_graph_output():
        return False
    ((node, _),) = value.uses()
    if node.op_type in _CONVOLUTIONS:
        return any(_scales(reader) for reader in node.successors())
    return _scales(node) and any(
        before.op_type in (*_CONVOLUTIONS, "BatchNormalization") for before in node.predecessors()
    )


def _scales(node: ir.Node) -> bool:
    stored = any(value is not None and stored_tensor(value) is not None for value in node.inputs)
    return stored and node.op_type in ("BatchNormalization", "Mul", "Add")


def _onnxslim(graph: ir.Graph, ir_version: int, skip: Sequence[str]) -> ir.Graph:
    # Without the model's functions, whose weights cannot be hidden. They stay as they are.
    shown = ir.Model(graph, ir_version=ir_version)
    replace_tensors(shown, lambda tensor, _movable: in_memory(tensor))
    proto = ir.serde.serialize_model(shown)
    try:
        result: onnx.ModelProto = onnxslim.slim(
            proto,
            size_threshold=_LARGEST_FOLD,
            no_shape_infer=_SHAPE_INFERENCE in skip,
            skip_optimizations=list(skip),
            skip_fusion_patterns=[*skip, *_NEVER],
        )
        return ir.serde.deserialize_graph(result.graph)
    except Exception as error:  # it has no class of its own for them
        raise ToolError(
            f"onnxslim {onnxslim.__version__} failed on this graph ({error!r}), so nothing was "
            f"written. Leave out the step at fault, as in --skip {_SHAPE_INFERENCE}."
        ) from error


def _restore_inputs(
    graph: ir.Graph, interface: list[ir.Value], hidden: dict[str | None, ir.TensorProtocol]
) -> None:
    """The original inputs in their order, read or not; and the weights as initializers again."""
    found = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for old in interface:
        graph.inputs.append(found.setdefault(old.name, ir.Value(name=old.name)))
    for name, tensor in hidden.items():
        if (value := found.get(name)) is not None:
            value.const_value = tensor
            graph.register_initializer(value)
    remove_unused([value for value in graph.initializers.values() if not value.is_graph_input()])


def _restore_annotations(new: ir.Graph, old: ir.Graph) -> None:
    """Metadata, and the declared types and shapes: onnxslim's own are guesses in places."""
    nodes = {node.name: node for node in old.all_nodes()}
    values = {value.name: value for node in nodes.values() for value in node.outputs}
    values |= {value.name: value for value in old.inputs}
    new.name, new.doc_string = old.name, old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.opset_imports.update(old.opset_imports)
    for node in new.all_nodes():
        # A node that took over another's result, by fusion or removal, takes its marks too.
        makers = (values[v.name].producer() for v in node.outputs if v.name and v.name in values)
        for original in filter(None, [*makers, nodes.get(node.name)]):
            node.metadata_props.update(original.metadata_props)
            node.doc_string, node.overload = original.doc_string, original.overload
    for value in [*new.inputs, *(value for node in new.all_nodes() for value in node.outputs)]:
        if (before := values.get(value.name)) is not None:
            value.doc_string = before.doc_string
            value.metadata_props.update(before.metadata_props)
        if before is not None and before.type is not None:
            value.type, value.shape = before.type, before.shape
        else:
            value.type, value.shape = value.type if value.is_graph_output() else None, None
