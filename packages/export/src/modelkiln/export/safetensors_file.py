"""Where each tensor lies in a safetensors file.

The safetensors library hands out copies and keeps the offsets to itself, so the header is read
here: 8 bytes of little-endian length, that much JSON, then the data that its offsets count from.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract import DamagedFileError
from modelkiln.contract.textfiles import refuse_lfs_pointer

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str  # as the format spells it
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int
    strides: tuple[int, ...] | None = None  # in elements, where a pickle's are not row-major


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name, once they are known to fill it exactly."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(64)
        refuse_lfs_pointer(path, head)
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        if length > _MAX_HEADER_BYTES:
            raise damaged(path, "is not a safetensors file")
        start = _LENGTH_BYTES + length
        if start > size:
            raise damaged(path, f"is truncated: its {size:,} bytes end inside the header")
        file.seek(_LENGTH_BYTES)
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        raise damaged(path, "has a damaged header")
    header.pop("__metadata__", None)
    tensors = {name: _parse(path, name, entry, start) for name, entry in header.items()}
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise damaged(path, f"has a gap or an overlap before tensor {name!r}")
        end += tensor.nbytes
    if end != size:
        fault = "is truncated" if size < end else "is too long"
        raise damaged(path, f"{fault}: it has {size:,} bytes, and its header describes {end:,}")
    return tensors


def _parse(path: Path, name: str, entry: Any, start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            0 <= begin <= end and all(type(size) is int and size >= 0 for size in shape)
        ):
            if dtype not in _ITEM_BYTES or math.prod(shape) * _ITEM_BYTES[dtype] == end - begin:
                return StoredTensor(path, dtype, tuple(shape), start + begin, end - begin)
    raise damaged(path, f"has a damaged header entry for tensor {name!r}")


def damaged(path: Path, fault: str) -> DamagedFileError:
    # A file in the Hub cache is a link, and is only fetched anew once its target has gone.
    target = f"Delete {path.resolve()} and download" if path.is_symlink() else "Download or save"
    return DamagedFileError(f"{path} {fault}. {target} it again.")
