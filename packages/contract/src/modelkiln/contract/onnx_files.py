"""Safe reading and writing of ONNX files, one tensor in memory at a time (the `onnx` extra)."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from modelkiln.contract.errors import DamagedFileError, InputError
from modelkiln.contract.progress import Advance
from modelkiln.contract.textfiles import refuse_lfs_pointer

# Shape inference cannot read external data, so shapes, axes and scalars stay in the graph.
_INLINE_BYTES = 1024
_ALIGNMENT = 64
_COPY_BYTES = 8 << 20


def load_model(path: Path) -> ir.Model:
    """Parse the graph, and check that each external tensor lies in a file beside it."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_lfs_pointer(path, data)
    try:
        proto = onnx.ModelProto.FromString(data)
        if not proto.HasField("graph"):
            raise DecodeError("no graph")
        model = ir.serde.deserialize_model(proto)
    except (DecodeError, ir.serde.SerdeError) as error:
        raise DamagedFileError(f"{path} is truncated or is not an ONNX model.") from error
    for tensor in external_tensors(model):
        _check_location(path, tensor)
        tensor.base_dir = path.parent
    return model


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    held: list[object] = [value.const_value for value in _initializers(model)]
    for node in model.graph.all_nodes():
        held += [attribute.value for attribute in node.attributes.values()]
    return (tensor for tensor in held if isinstance(tensor, ir.ExternalTensor))


def read_tensor(tensor: ir.TensorProtocol) -> npt.NDArray[Any]:
    """The tensor's values. External data is read, not mapped, so it is freed with the array."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    data = np.fromfile(_file_of(tensor), np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    if data.size != tensor.nbytes:
        raise _truncated(tensor)
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape).numpy()
    return data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())


def weight_bytes(model: ir.Model) -> int:
    """The total that `save_model` advances through."""
    tensors = (value.const_value for value in _initializers(model))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def save_model(model: ir.Model, path: Path, advance: Advance = lambda _bytes: None) -> None:
    """Write `path`, with the weights in `<path>_data` in the order of the initializers.

    Lazy tensors are evaluated one by one. Afterwards the model refers to the new files.
    """
    data_path = path.with_name(path.name + "_data")
    path.parent.mkdir(parents=True, exist_ok=True)
    with data_path.open("xb") as file:
        for value in _initializers(model):
            tensor = value.const_value
            assert tensor is not None
            if tensor.nbytes < _INLINE_BYTES:
                value.const_value = ir.Tensor(read_tensor(tensor), tensor.dtype, name=value.name)
                advance(tensor.nbytes)
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            for chunk in _chunks(tensor):
                advance(file.write(chunk))
            value.const_value = ir.ExternalTensor(
                data_path.name,
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
                base_dir=path.parent,
            )
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString())


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def _chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    with _file_of(tensor).open("rb") as file:
        file.seek(tensor.offset or 0)
        left = tensor.nbytes
        while left:
            chunk = file.read(min(left, _COPY_BYTES))
            if not chunk:
                raise _truncated(tensor)
            left -= len(chunk)
            yield chunk


def _file_of(tensor: ir.ExternalTensor) -> Path:
    return Path(tensor.base_dir) / tensor.location


def _truncated(tensor: ir.ExternalTensor) -> DamagedFileError:
    return DamagedFileError(
        f"{_file_of(tensor)} is truncated: it ends before tensor {tensor.name!r} does. "
        "Download or make it again."
    )


def _check_location(model_path: Path, tensor: ir.ExternalTensor) -> None:
    # The name is checked, not the link's target: a Hub cache is made of symbolic links.
    location = PurePosixPath(tensor.location)
    if location.is_absolute() or ".." in location.parts:
        raise InputError(
            f"{model_path} keeps tensor {tensor.name!r} at {location}, outside its folder. "
            "External data must lie beside the model."
        )
    file = model_path.parent / location
    if not file.is_file():
        raise DamagedFileError(f"{file}, which holds tensor {tensor.name!r}, is missing.")
    offset = tensor.offset or 0
    if offset < 0 or offset + tensor.nbytes > file.stat().st_size:
        with file.open("rb") as handle:
            refuse_lfs_pointer(file, handle.read(64))
        tensor.base_dir = model_path.parent
        raise _truncated(tensor)
