"""Where each tensor lies in a file that `torch.save` wrote, found without torch.

The pickle may name only what a plain state dict does, and gets stand-ins for even those, which
record places in the file. So none of the file's code can run, as under torch's `weights_only`.
"""

import io
import math
import mmap
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from modelkiln.contract import ModelkilnError, UnsupportedError
from modelkiln.contract.textfiles import refuse_lfs_pointer
from modelkiln.export.safetensors_file import StoredTensor, damaged

# torch's storage classes: the type as safetensors spells it, and its bytes.
_STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "DoubleStorage": ("F64", 8),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field

_Extents = dict[str, tuple[int, int]]  # each storage's offset in the file and its bytes


class _Storage(NamedTuple):
    key: str
    dtype: str
    item_bytes: int


class _View(NamedTuple):
    """A tensor in a storage. All counts are of elements."""

    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, source: io.BytesIO | mmap.mmap) -> None:
        """Takes the next pickle. A file would allocate whatever length a damaged one asks for."""
        start = source.tell()
        for count, (opcode, index, _) in enumerate(pickletools.genops(cast("IO[bytes]", source))):
            # pickle's memo is an array, which it fills up to any index that is named.
            if opcode.name.endswith("PUT") and not (isinstance(index, int) and index <= count):
                raise pickle.UnpicklingError("the memo has a gap")
        length = source.tell() - start
        source.seek(start)
        super().__init__(io.BytesIO(source.read(length)))
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "collections", "OrderedDict":
                return OrderedDict
        raise UnsupportedError(
            f"{self._path} holds more than plain tensors: it names {module}.{name}, and modelkiln "
            "runs no code from a checkpoint. If you trust it, load it in transformers and call "
            "save_pretrained."
        )

    def persistent_load(self, identity: Any) -> _Storage:
        _, (dtype, item_bytes), key, *_ = identity
        return self.storages.setdefault(key, _Storage(key, dtype, item_bytes))


def read_pickle(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name, once each is known to lie inside it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(64)
        refuse_lfs_pointer(path, head)
        file.seek(0)
        try:
            if head.startswith(_ZIP_MAGIC):
                state, extents = _read_zip(path, file)
            else:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    state, extents = _read_legacy(path, mapped)
            if any(offset + nbytes > size for offset, nbytes in extents.values()):
                raise damaged(path, "is truncated")
            return {name: _located(path, name, view, extents) for name, view in state.items()}
        except ModelkilnError:
            raise
        except Exception as error:  # a damaged pickle may raise anything
            raise damaged(path, "is truncated or is not a torch checkpoint") from error


def _read_zip(path: Path, file: IO[bytes]) -> tuple[Any, _Extents]:
    """An uncompressed archive of NAME/data.pkl and a NAME/data/KEY for each storage."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise damaged(path, "has been compressed, which torch does not do")
        if max(member.compress_size for member in members.values()) > path.stat().st_size:
            raise damaged(path, "is truncated")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise _big_endian(path)
        reader = _Unpickler(path, io.BytesIO(archive.read(members["data.pkl"])))
        state = reader.load()
    extents = {}
    for key in reader.storages:
        member = members[f"data/{key}"]
        file.seek(member.header_offset)
        lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        extents[key] = (file.tell() + sum(lengths), member.file_size)
    return state, extents


def _read_legacy(path: Path, file: mmap.mmap) -> tuple[Any, _Extents]:
    """Before torch 1.6: five pickles, then for each storage an 8-byte count and its elements."""
    if _Unpickler(path, file).load() != _LEGACY_MAGIC:
        raise pickle.UnpicklingError("no magic number")
    _version, machine = (_Unpickler(path, file).load() for _ in range(2))
    if not machine["little_endian"]:
        raise _big_endian(path)
    reader = _Unpickler(path, file)
    state, extents = reader.load(), {}
    for key in _Unpickler(path, file).load():
        (count,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), count * reader.storages[key].item_bytes)
        if sum(extents[key]) > len(file):
            raise damaged(path, "is truncated")
        file.seek(sum(extents[key]))
    return state, extents


def _located(path: Path, name: object, view: object, extents: _Extents) -> StoredTensor:
    if not isinstance(name, str) or not isinstance(view, _View):
        raise UnsupportedError(
            f"{path} should hold only tensors by name, but {name!r} is something else. Load the "
            "model in transformers and call save_pretrained."
        )
    (key, dtype, item_bytes), start, shape, strides = view
    offset, nbytes = extents[key]
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    counts = all(type(count) is int and count >= 0 for count in (start, *shape, *strides))
    if not counts or (0 not in shape and (last + 1) * item_bytes > nbytes):
        raise damaged(path, f"puts tensor {name!r} outside its data")
    dense = all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )
    return StoredTensor(
        path,
        dtype,
        tuple(shape),
        offset + start * item_bytes,
        (last + 1 - start) * item_bytes,
        None if dense else tuple(strides),
    )


def _big_endian(path: Path) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is big-endian. Load it in transformers and call save_pretrained."
    )
