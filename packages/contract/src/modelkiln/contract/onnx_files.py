"""Safe reading and writing of ONNX files, one tensor in memory at a time (the `onnx` extra)."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from modelkiln.contract import onnx_wire
from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.onnx_checks import MalformedError, check_model
from modelkiln.contract.onnx_tensors import (
    all_tensors,
    file_of,
    in_memory,
    replace_tensors,
    stored_at,
    tensor_chunks,
    tensors_replaced,
    truncated,
)
from modelkiln.contract.progress import Advance
from modelkiln.contract.textfiles import refuse_lfs_pointer

# Shape inference cannot read external data, so shapes, axes and scalars stay in the graph. So do
# lists of integers up to a greater length, as the sizes of a wide Split are one.
_INLINE_BYTES, _INLINE_LIST_BYTES = 1024, 1 << 16
_ALIGNMENT = 64


def load_model(path: Path, *, skim: bool = False) -> ir.Model:
    """Parse the graph, and check that each external tensor lies in a file beside it.

    With `skim`, large inline tensors are not read either: they are external data in `path` itself.
    """
    model = _parse(path, skim)
    for tensor in external_tensors(model):
        _check_location(path, tensor)
    return model


def data_files(path: Path) -> list[Path]:
    """The files that the graph at `path` keeps tensors in, whether or not they exist."""
    files = {file_of(tensor) for tensor in external_tensors(_parse(path, skim=True))}
    return sorted(files - {path}, key=lambda file: (len(file.name), file))


def data_file(path: Path, chunk: int = 0) -> Path:
    """Where transformers.js looks for a chunk of the external data of the graph at `path`."""
    return path.with_name(f"{path.name}_data_{chunk}" if chunk else f"{path.name}_data")


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor))


def stays_inline(tensor: ir.TensorProtocol) -> bool:
    """Whether the tensor is saved in the graph, even where the others are external."""
    if tensor.dtype == ir.DataType.STRING:
        return True
    is_list = tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1
    return tensor.nbytes < (_INLINE_LIST_BYTES if is_list else _INLINE_BYTES)


def weight_bytes(model: ir.Model) -> int:
    """The total that saving advances through."""
    return sum(_size(tensor) for tensor in all_tensors(model))


def save_model(
    model: ir.Model,
    path: Path,
    advance: Advance = lambda _bytes: None,
    *,
    chunk_size: int | None = None,
) -> None:
    """Write `path`, with the weights in `<path>_data` in the order of the initializers.

    A tensor that would take that file past `chunk_size` starts `<path>_data_1`, and so on. Lazy
    tensors are evaluated one by one. Afterwards the model refers to the new files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Tensors that share their bytes in the source go on sharing them.
    written: dict[object, tuple[Path, int]] = {}
    with ExitStack() as stack:
        chunk, file = 0, stack.enter_context(data_file(path).open("xb"))

        def append(tensor: ir.TensorProtocol) -> tuple[Path, int]:
            nonlocal chunk, file
            offset = file.tell() + -file.tell() % _ALIGNMENT
            if offset and chunk_size is not None and offset + tensor.nbytes > chunk_size:
                stack.close()
                chunk, offset = chunk + 1, 0
                file = stack.enter_context(data_file(path, chunk).open("xb"))
            file.write(bytes(offset - file.tell()))
            for data in tensor_chunks(tensor):
                advance(file.write(data))
            return data_file(path, chunk), offset

        def store(tensor: ir.TensorProtocol, movable: bool) -> ir.TensorProtocol:
            if not movable or stays_inline(tensor):
                advance(_size(tensor))
                return in_memory(tensor)
            if not isinstance(tensor, ir.ExternalTensor):
                return stored_at(tensor, *append(tensor))
            source = (file_of(tensor), tensor.offset or 0, tensor.nbytes)
            if source in written:
                advance(tensor.nbytes)
            else:
                written[source] = append(tensor)
            return stored_at(tensor, *written[source])

        replace_tensors(model, store)
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString())


def outline(model: ir.Model) -> tuple[onnx.ModelProto, list[ir.TensorProtocol]]:
    """The model as a small protobuf, and the unread tensors that placeholders stand for in it."""
    held: list[ir.TensorProtocol] = []

    def hold(tensor: ir.TensorProtocol, _movable: bool) -> ir.TensorProtocol:
        if stays_inline(tensor):
            return in_memory(tensor)
        held.append(tensor)
        return stored_at(tensor, Path(onnx_wire.PLACEHOLDER), len(held) - 1)

    with tensors_replaced(model, hold):
        return ir.serde.serialize_model(model), held


def save_inline(
    model: ir.Model,
    path: Path,
    advance: Advance = lambda _bytes: None,
    *,
    limit: int = onnx_wire.PROTOBUF_LIMIT,
) -> bool:
    """Write the model as the one file `path`. False, and nothing written, if it is over `limit`."""
    pieces = onnx_wire.splice(*outline(model))
    if onnx_wire.encoded_size(pieces) > min(limit, onnx_wire.PROTOBUF_LIMIT):
        return False
    with path.open("xb") as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
                continue
            for data in tensor_chunks(piece):
                advance(file.write(data))
    return True


def _size(tensor: ir.TensorProtocol) -> int:
    return 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _parse(path: Path, skim: bool) -> ir.Model:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
            file.seek(0)
            if skim:
                proto = onnx_wire.skim(file, path.name)
            else:
                proto = onnx.ModelProto.FromString(file.read())
        if not proto.HasField("graph"):
            raise DecodeError("no graph")
        if proto.graph.sparse_initializer:
            raise UnsupportedError(
                f"{path} keeps {proto.graph.sparse_initializer[0].values.name!r} as a sparse "
                "initializer, which modelkiln cannot read. Save the model with dense tensors."
            )
        model = _deserialize(path, proto)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (DecodeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is truncated or is not an ONNX model.") from error
    for tensor in external_tensors(model):
        tensor.base_dir = path.parent
    return model


def _deserialize(path: Path, proto: onnx.ModelProto) -> ir.Model:
    """A newer file is read if it uses nothing new."""
    try:
        check_model(proto)
        return ir.serde.deserialize_model(proto)
    except (MalformedError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while isinstance(cause, ir.serde.SerdeError) and cause.__cause__:
            cause = cause.__cause__
        problem = f"{cause!s:.300}".rstrip(".")
        if isinstance(cause, NotImplementedError) and problem.startswith("Sparse"):
            raise UnsupportedError(
                f"{path} has a node with a sparse tensor, which modelkiln cannot read. "
                "Save the model with dense tensors."
            ) from error
        if proto.ir_version > onnx.IR_VERSION:
            raise UnsupportedError(
                f"{path} has ONNX format {proto.ir_version}, and this onnx knows up to "
                f"{onnx.IR_VERSION}: {problem}. Upgrade onnx, onnx-ir and modelkiln."
            ) from error
        raise DamagedFileError(
            f"{path} is damaged: {problem}. Download or make it again."
        ) from error


def _check_location(model_path: Path, tensor: ir.ExternalTensor) -> None:
    # The name is checked, not the link's target: a Hub cache is made of symbolic links.
    location = PurePosixPath(tensor.location)
    if location.is_absolute() or ".." in location.parts:
        raise InputError(
            f"{model_path} keeps tensor {tensor.name!r} at {location}, outside its folder. "
            "External data must lie beside the model."
        )
    file = model_path.parent / location
    if not os.path.isfile(file):  # noqa: PTH113 - pathlib's raises on a name that is too long
        raise DamagedFileError(
            f"{file}, which holds tensor {tensor.name!r} of {model_path.name}, is missing."
        )
    # Only external data may be padded. A skimmed tensor's length is that of its own field.
    stored = tensor.length or tensor.nbytes
    if stored < tensor.nbytes or (stored > tensor.nbytes and file == model_path):
        raise DamagedFileError(
            f"{model_path} stores {stored:,} bytes for tensor {tensor.name!r}, whose shape "
            f"calls for {tensor.nbytes:,}. Download or make it again."
        )
    offset = tensor.offset or 0
    if offset < 0 or offset + tensor.nbytes > file.stat().st_size:
        with file.open("rb") as handle:
            refuse_lfs_pointer(file, handle.read(64))
        raise truncated(tensor)
