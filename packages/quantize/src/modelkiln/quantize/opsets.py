"""Raising an old graph to an opset that has the operators of a mode."""

from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.contract.onnx_files import outline
from modelkiln.contract.onnx_tensors import replace_tensors

OLDEST_OPSET = 7  # before it, Mul does not broadcast by itself, and onnxruntime promises nothing
_REFUSALS = (
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)


def with_opset(model: ir.Model, least: int, path: Path) -> ir.Model:
    """`model`, or a copy of it in opset `least`. No large tensor is read."""
    if (opset := model.opset_imports.get("", least)) >= least:
        return model
    proto, held = outline(model)
    try:
        raised = ir.serde.deserialize_model(onnx.version_converter.convert_version(proto, least))
    except _REFUSALS as error:
        cause = str(error).strip().rpartition("failed: ")[2]
        raise UnsupportedError(
            f"{path} has opset {opset}, and cannot be raised to the {least} that this mode needs "
            f"({cause}). Export it with a newer opset."
        ) from error

    def restore(tensor: ir.TensorProtocol, _movable: bool) -> ir.TensorProtocol:
        return held[tensor.offset or 0] if isinstance(tensor, ir.ExternalTensor) else tensor

    replace_tensors(raised, restore)
    return raised
