"""What can be known of each value's type and shape without running the model or reading weights."""

import math
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from modelkiln.contract.onnx_files import outline
from modelkiln.contract.onnx_tensors import all_graphs
from modelkiln.export.passes.editing import stored_tensor


@dataclass(frozen=True)
class Known:
    dtype: ir.DataType | None = None
    shape: tuple[int | None, ...] | None = None

    @property
    def static(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape or () if size is not None)
        return sizes if sizes == self.shape else None

    @property
    def nbytes(self) -> int:
        """0 where it depends on the inputs."""
        if self.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED) or self.static is None:
            return 0
        assert self.dtype is not None
        return -(-math.prod(self.static) * self.dtype.bitwidth // 8)


class Shapes(dict[ir.Value, Known]):
    """onnx's inference, kept beside the model so that it is not saved with it."""

    def __init__(self, model: ir.Model) -> None:
        proto = outline(model)[0]
        try:
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return  # what the model itself declares is then all that is known
        twin = ir.serde.deserialize_model(proto)
        for graph, inferred in zip(all_graphs(model), all_graphs(twin), strict=True):
            self.update(zip(graph.inputs, map(_declared, inferred.inputs), strict=True))
            for node, other in zip(graph, inferred, strict=True):
                # Saving drops the optional outputs that a node leaves out at its end.
                self.update(zip(node.outputs, map(_declared, other.outputs), strict=False))

    def __missing__(self, value: ir.Value) -> Known:
        return _declared(value)


def _declared(value: ir.Value) -> Known:
    if (tensor := stored_tensor(value)) is not None:
        return Known(tensor.dtype, tuple(tensor.shape.numpy()))
    if not isinstance(value.type, ir.TensorType):
        return Known()
    if value.shape is None:
        return Known(value.dtype)
    return Known(
        value.dtype, tuple(n if isinstance(n, int) and n >= 0 else None for n in value.shape)
    )
