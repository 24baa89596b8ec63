"""The tensors that a model holds, and reading them without mapping (the `onnx` extra)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.errors import DamagedFileError

COPY_BYTES = 8 << 20

# Given a tensor and whether runtimes accept external data in its place: the tensor to hold.
Replace = Callable[[ir.TensorProtocol, bool], ir.TensorProtocol]


class StreamedTensor(ir.LazyTensor):
    """A tensor whose bytes come a few at a time, so that saving it never holds them all."""

    def __init__(
        self, chunks: Callable[[], Iterator[bytes]], dtype: ir.DataType, shape: Sequence[int]
    ) -> None:
        super().__init__(lambda: _from_bytes(self, b"".join(chunks())), dtype, ir.Shape(shape))
        self.chunks = chunks


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the bodies of the model's functions, and the subgraphs of both."""
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    return [graph for root in roots for graph in (root, *root.subgraphs())]


def replace_tensors(model: ir.Model, replace: Replace) -> None:
    """Pass each tensor through `replace`: the initializers in order, and then the attributes."""
    graphs = all_graphs(model)
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value, True)
    holders = [(node.attributes, node.op_type == "Constant") for graph in graphs for node in graph]
    holders += [(function.attributes, False) for function in model.functions.values()]
    for attributes, constant in holders:
        for name, old in list(attributes.items()):
            if old.value is None:
                continue
            if old.type == ir.AttributeType.TENSOR:
                attributes[name] = ir.AttrTensor(name, replace(old.value, constant), old.doc_string)
            elif old.type == ir.AttributeType.TENSORS:
                tensors = [replace(tensor, False) for tensor in old.value]
                attributes[name] = ir.AttrTensors(name, tensors, old.doc_string)


@contextmanager
def tensors_replaced(model: ir.Model, replace: Replace) -> Iterator[None]:
    """`replace_tensors` for the length of a block that does not change the model."""
    originals = iter(all_tensors(model))
    replace_tensors(model, replace)
    try:
        yield
    finally:
        replace_tensors(model, lambda _tensor, _movable: next(originals))


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found = []

    def collect(tensor: ir.TensorProtocol, _movable: bool) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, collect)
    return found


def read_tensor(tensor: ir.TensorProtocol) -> npt.NDArray[Any]:
    """The tensor's values. External data is read, not mapped, so it is freed with the array."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    data = np.fromfile(file_of(tensor), np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    if data.size != tensor.nbytes:
        raise truncated(tensor)
    return _from_bytes(tensor, data.data).numpy()


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same tensor, read or computed now."""
    if not isinstance(tensor, ir.ExternalTensor | ir.LazyTensor):
        return tensor
    return ir.Tensor(
        read_tensor(tensor),
        tensor.dtype,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
    )


def stored_at(tensor: ir.TensorProtocol, file: Path, offset: int) -> ir.ExternalTensor:
    """A tensor like this one, whose bytes are at `offset` in `file`."""
    return ir.ExternalTensor(
        file.name,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
        base_dir=file.parent,
    )


def tensor_chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """The tensor's bytes, in short runs unless it is in memory or is computed at once."""
    if isinstance(tensor, StreamedTensor):
        yield from tensor.chunks()
    elif isinstance(tensor, ir.ExternalTensor):
        with file_of(tensor).open("rb") as file:
            file.seek(tensor.offset or 0)
            left = tensor.nbytes
            while left:
                if not (chunk := file.read(min(left, COPY_BYTES))):
                    raise truncated(tensor)
                left -= len(chunk)
                yield chunk
    else:
        yield tensor.tobytes()


def file_of(tensor: ir.ExternalTensor) -> Path:
    return Path(tensor.base_dir) / tensor.location


def truncated(tensor: ir.ExternalTensor) -> DamagedFileError:
    return DamagedFileError(
        f"{file_of(tensor)} is truncated: it ends before tensor {tensor.name!r} does. "
        "Download or make it again."
    )


def _from_bytes(like: ir.TensorProtocol, data: bytes | memoryview) -> ir.TensorProtocol:
    array = np.frombuffer(data, np.uint8)
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(array, like.dtype, shape=ir.Shape(like.shape.numpy()))
    return ir.Tensor(array.view(like.dtype.numpy()).reshape(like.shape.numpy()), like.dtype)
