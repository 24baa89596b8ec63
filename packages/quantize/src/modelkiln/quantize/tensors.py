"""Scanning a stored float tensor and changing its type, a piece at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_damage import DamagedWeightsError
from modelkiln.contract.onnx_tensors import StreamedTensor, read_tensor

_PIECE_VALUES = 1 << 20


def read_part(tensor: ir.ExternalTensor, start: int, shape: Sequence[int]) -> npt.NDArray[Any]:
    """The values from number `start` on, as many as fill `shape`."""
    width = tensor.dtype.bitwidth // 8
    part = ir.ExternalTensor(
        tensor.location,
        (tensor.offset or 0) + start * width,
        math.prod(shape) * width,
        tensor.dtype,
        shape=ir.Shape(shape),
        name=tensor.name,
        base_dir=tensor.base_dir,
    )
    return read_tensor(part)


def peak(values: npt.NDArray[Any]) -> float:
    """The largest finite magnitude. An infinity is a mask, and means the same in float16."""
    if values.size == 0:
        return 0.0
    top = max(float(values.max()), -float(values.min()))
    if math.isfinite(top):
        return top
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def stored_peak(tensor: ir.TensorProtocol, name: str | None) -> float:
    """As `peak`. NaN is refused, unless the tensor is that one value, which is then deliberate."""
    top = 0.0
    for piece in _pieces(tensor):
        if tensor.size > 1 and np.isnan(piece).any():
            raise not_finite(name)
        top = max(top, peak(piece))
    return top


def store_as(value: ir.Value, tensor: ir.TensorProtocol, dtype: ir.DataType) -> None:
    """Have the initializer or Constant `value` hold `tensor` as `dtype`, converted when saved."""

    def chunks() -> Iterator[bytes]:
        return (piece.astype(dtype.numpy()).tobytes() for piece in _pieces(tensor))

    converted = StreamedTensor(chunks, dtype, tensor.shape.numpy())
    converted.name = value.name
    if (constant := value.producer()) is None:
        value.const_value = converted
    else:
        constant.attributes.clear()
        constant.attributes["value"] = ir.AttrTensor("value", converted)
    value.type = ir.TensorType(dtype)


def not_finite(name: str | None, where: str = "") -> DamagedWeightsError:
    return DamagedWeightsError(
        f"Tensor {name!r} holds NaN or infinity{where}, so it cannot be quantized. "
        "Check the checkpoint that it came from."
    )


def _pieces(tensor: ir.TensorProtocol) -> Iterator[npt.NDArray[np.float32]]:
    starts = range(0, tensor.size, _PIECE_VALUES)
    if isinstance(tensor, ir.ExternalTensor):
        pieces = (read_part(tensor, at, [min(_PIECE_VALUES, tensor.size - at)]) for at in starts)
    else:
        whole = tensor.numpy().reshape(-1)
        pieces = (whole[at : at + _PIECE_VALUES] for at in starts)
    return (piece.astype(np.float32, copy=False) for piece in pieces)
