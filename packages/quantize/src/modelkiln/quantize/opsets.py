"""Raising an old graph to an opset that has the operators of a mode."""

from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln.contract import UnsupportedError, progress
from modelkiln.contract.onnx_files import outline
from modelkiln.contract.onnx_tensors import replace_tensors

_OLDEST = 7  # onnxruntime has no Mul or Sub before it
_REFUSALS = (
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)


def with_usable_opset(model: ir.Model, path: Path) -> ir.Model:
    """For a mode that adds only common operators. Until opset 6, Cast had another form too."""
    try:
        return with_opset(model, _OLDEST, path)
    except UnsupportedError:
        if model.opset_imports[""] < 6:
            raise
    progress.warn(f"{path} cannot be raised from opset 6. onnxruntime may not run the result.")
    return model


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
