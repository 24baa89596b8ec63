"""ONNX's protobuf encoding, as far as it takes to stream inline weights (the `onnx` extra).

The protobuf library holds a whole message in memory, twice while it parses or writes one. Here
large tensors are taken out before it parses a model, and put in after it has written one.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

PROTOBUF_LIMIT = 2**31 - 1

# The location of a tensor that `splice` is to put inline. No file can have this name.
PLACEHOLDER = "\0inline"

# The fields, by their number in onnx.proto, through which a message can hold a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_RAW_DATA = 9
# raw_data, and the packed float_data and double_data, whose bytes are the same.
_PAYLOADS = (_RAW_DATA, 4, 10)
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_SKIMMED_BYTES = 4096

Piece = bytes | ir.TensorProtocol


@dataclass(frozen=True)
class _Field:
    """Positions in the file. Only a delimited field has a body; for others it is empty."""

    number: int
    start: int
    body: int
    end: int


def skim(file: BinaryIO, name: str) -> onnx.ModelProto:
    """Parse a model, whose large inline tensors become external data in the file `name` itself."""

    def refer(field: _Field) -> list[Piece]:
        payloads = [f for f in _fields(file, field.body, field.end) if f.number in _PAYLOADS]
        if len(payloads) == 1 and (data := payloads[0]).end - data.body >= _SKIMMED_BYTES:
            rest = _read(file, field.body, data.start) + _read(file, data.end, field.end)
            tensor = onnx.TensorProto.FromString(rest)
            if tensor.data_location != tensor.EXTERNAL:
                tensor.data_location = tensor.EXTERNAL
                del tensor.external_data[:]
                place = {"location": name, "offset": data.body, "length": data.end - data.body}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
            return [tensor.SerializeToString()]
        return [_read(file, field.body, field.end)]

    def large(field: _Field) -> bool:
        return field.end - field.body >= _SKIMMED_BYTES

    pieces = _rewrite(file, 0, file.seek(0, io.SEEK_END), "model", large, refer)
    return onnx.ModelProto.FromString(b"".join(p for p in pieces if isinstance(p, bytes)))


def splice(outline: onnx.ModelProto, tensors: Sequence[ir.TensorProtocol]) -> list[Piece]:
    """The encoded model in pieces. A tensor at offset i of PLACEHOLDER becomes `tensors[i]`."""
    data, mark = outline.SerializeToString(), PLACEHOLDER.encode()

    def fill(field: _Field) -> list[Piece]:
        proto = onnx.TensorProto.FromString(data[field.body : field.end])
        place = {entry.key: entry.value for entry in proto.external_data}
        if place.get("location") != PLACEHOLDER:
            return [data[field.body : field.end]]
        proto.ClearField("external_data")
        proto.ClearField("data_location")
        tensor = tensors[int(place["offset"])]
        return [proto.SerializeToString(), _header(_RAW_DATA, tensor.nbytes), tensor]

    def marked(field: _Field) -> bool:
        return data.find(mark, field.body, field.end) >= 0

    return _rewrite(io.BytesIO(data), 0, len(data), "model", marked, fill)


def encoded_size(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _rewrite(
    file: BinaryIO,
    start: int,
    end: int,
    kind: str,
    enter: Callable[[_Field], bool],
    replace: Callable[[_Field], list[Piece]],
) -> list[Piece]:
    """A message, with `replace` applied to each tensor that fields worth entering lead to."""
    pieces: list[Piece] = []
    for field in _fields(file, start, end):
        child = _CHILDREN[kind].get(field.number)
        if child is None or not enter(field):
            continue
        if child == "tensor":
            body = replace(field)
        else:
            body = _rewrite(file, field.body, field.end, child, enter, replace)
        pieces += [_read(file, start, field.start), _header(field.number, encoded_size(body))]
        pieces += body
        start = field.end
    return [*pieces, _read(file, start, end)]


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, encoding = divmod(_read_varint(file), 8)
        if number == 0 or encoding not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise DecodeError("not a field")
        length = _FIXED_BYTES.get(encoding) or _read_varint(file)
        stop = file.tell() + (0 if encoding == _VARINT else length)
        if stop > end:
            raise DecodeError("a field ends after its message")
        yield _Field(number, start, stop - length if encoding == _DELIMITED else stop, stop)
        start = stop


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number does not end")


def _header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in (number * 8 + _DELIMITED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
