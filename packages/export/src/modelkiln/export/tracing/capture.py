"""Running torch's exporter, and giving its graph our names and versions."""

from dataclasses import dataclass

import onnx_ir as ir
import torch

from modelkiln.contract import UnsupportedError
from modelkiln.export.graph.builder import IR_VERSION, OPSET
from modelkiln.export.tracing.axes import Axes
from modelkiln.export.tracing.calling import FlatModule, Tensors
from modelkiln.export.tracing.messages import one_line, silenced

_LARGEST_PROBED = 4096


@dataclass(frozen=True)
class Capture:
    model: ir.Model
    # For each axis, sizes just past a branch that the module took on it. The graph has one side.
    beyond: dict[str, list[int]]


def capture(flat: FlatModule, inputs: Tensors, axes: Axes) -> Capture:
    dynamic = tuple(
        dict.fromkeys(axes.names.get(key, ()), torch.export.Dim.AUTO) or None for key in inputs
    )
    try:
        with silenced(), torch.no_grad():
            program = torch.onnx.export(
                flat,
                tuple(tensor.detach().clone() for tensor in inputs.values()),
                dynamic_shapes=(dynamic,),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UnsupportedError(
            f"torch cannot export this model ({one_line(error)}). Branches on a tensor's values "
            "must use torch.cond, and every operator needs an ONNX form. --debug shows where."
        ) from error
    model = program.model
    if model.opset_imports[""] != OPSET:
        raise UnsupportedError(
            f"torch wrote this model at opset {model.opset_imports['']}, and cannot convert it "
            f"to {OPSET}. Upgrade torch and onnxscript."
        )
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "modelkiln", None
    ranges = {str(key): value for key, value in program.exported_program.range_constraints.items()}
    beyond: dict[str, list[int]] = {}
    for key, value in zip(inputs, model.graph.inputs, strict=True):
        for axis, name in axes.names.get(key, {}).items():
            if allowed := ranges.get(str(value.shape[axis])):
                edges = (allowed.lower - 1, allowed.upper + 1)
                beyond[name] = [int(edge) for edge in edges if 0 < edge <= _LARGEST_PROBED]
    return Capture(model, beyond)


def rename(graph: ir.Graph, inputs: list[str], outputs: list[str], axes: Axes) -> None:
    """Name the inputs, the outputs and their axes as the caller does."""
    ends = dict(zip([*inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True))
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*inner, *list(graph.initializers.values())):
        if value.name in ends:
            value.name = f"{value.name}/inner"
    symbols: dict[str, str] = {}
    for key, value in ends.items():
        value.name = key
        for axis, name in axes.names.get(key, {}).items():
            if value.shape is not None and not isinstance(value.shape[axis], int):
                symbols.setdefault(str(value.shape[axis]), name)
    for key, value in ends.items():
        if value.shape is not None:
            sizes = [s if isinstance(s, int) else symbols.get(str(s)) for s in value.shape]
            value.shape = ir.Shape([axes.names.get(key, {}).get(i, s) for i, s in enumerate(sizes)])
    # A runtime would trust these, though their symbols are torch's, and it can infer them.
    for value in inner:
        if not value.is_graph_output():
            value.shape = None
