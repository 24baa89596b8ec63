"""Writing `weights.bin`, in the panel layout that csrc/cpu/panels.h describes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from modelkiln.engine.lowering.program import Floats, Matrix, Table, not_finite
from modelkiln.engine.plan import PANEL, Storage, Tensor

Array = npt.NDArray[Any]

_ALIGNMENT = 64
_SLAB_BYTES = 256 << 10  # rearranged at a time, so that each pass over it stays in cache

# The exponent's bits, which are all set in an infinity or a NaN.
_EXPONENTS = {"fp32": 0x7F800000, "fp16": 0x7C00, "bf16": 0x7F80, "q8": 0x7C00, "q4": 0x7C00}


class WeightFile:
    """Appends tensors in the order of their first use. One that is used twice is stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stored: dict[Hashable, Tensor] = {}

    def matrices(self, matrices: Sequence[Matrix], gated: bool = False) -> Tensor:
        def write() -> Tensor:
            storage, read = matrices[0].storage, map(_read_finite, matrices)
            parts = [_combine(arrays, gated) for arrays in zip(*read, strict=True)]
            offset = self._append(_panels(storage, parts))
            return Tensor(offset, storage, len(parts[0]), matrices[0].columns)

        return self._once((*matrices, gated), write)

    def biases(
        self, matrices: Sequence[Matrix], biases: Sequence[Floats | None], gated: bool
    ) -> Tensor | None:
        if all(bias is None for bias in biases):
            return None
        filled = [
            np.zeros(matrix.rows, np.float32) if bias is None else bias
            for matrix, bias in zip(matrices, biases, strict=True)
        ]
        return self.floats(_padded(_combine(filled, gated), PANEL))

    def table(self, table: Table, rows: int) -> Tensor:
        def write() -> Tensor:
            values = table.read(rows)
            if not np.isfinite(values).all():
                raise not_finite(table.name)
            return self.floats(values)

        return self._once((table, rows), write)

    def floats(self, values: Array) -> Tensor:
        matrix = np.ascontiguousarray(np.atleast_2d(values), np.float32)
        return Tensor(self._append(iter([matrix])), "fp32", *matrix.shape)

    def _once(self, key: Hashable, write: Callable[[], Tensor]) -> Tensor:
        if key not in self._stored:
            self._stored[key] = write()
        return self._stored[key]

    def _append(self, chunks: Iterator[Array]) -> int:
        offset = self._file.tell()
        for chunk in chunks:
            self._file.write(np.ascontiguousarray(chunk).data)
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        return offset


def _read_finite(matrix: Matrix) -> tuple[Array, ...]:
    """The matrix's arrays, with floats as their bits."""
    *codes, floats = matrix.read()
    bits, exponent = floats.view(f"u{floats.itemsize}"), _EXPONENTS[matrix.storage]
    if any(np.any(slab & exponent == exponent) for (slab,) in _slabs([bits])):
        raise not_finite(matrix.name)
    return *codes, bits


def _combine(arrays: Sequence[Array], gated: bool) -> Array:
    """One on top of the other, or for gate and up half a panel of each in turn."""
    if not gated:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    tail = arrays[0].shape[1:]
    halves = [_padded(array, PANEL // 2).reshape(-1, PANEL // 2, *tail) for array in arrays]
    return np.stack(halves, axis=1).reshape(-1, *tail)


def _padded(array: Array, multiple: int) -> Array:
    missing = -len(array) % multiple
    return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array


def _slabs(parts: Sequence[Array]) -> Iterator[list[Array]]:
    rows = max(1, _SLAB_BYTES // (PANEL * parts[0][0].nbytes)) * PANEL
    for first in range(0, len(parts[0]), rows):
        yield [part[first : first + rows] for part in parts]


def _panels(storage: Storage, parts: Sequence[Array]) -> Iterator[Array]:
    for slab in _slabs(parts):
        lanes = [_padded(part, PANEL) for part in slab]
        if storage in ("q4", "q8"):
            yield _block_panels(storage, *lanes)
        else:
            yield _rows_last(lanes[0])


def _rows_last(array: Array) -> Array:
    """[rows, ...] to [panels, ..., the panel's rows]."""
    return np.moveaxis(array.reshape(-1, PANEL, *array.shape[1:]), 1, -1)


def _block_panels(storage: Storage, codes: Array, scales: Array) -> Array:
    words = np.ascontiguousarray(_rows_last(np.ascontiguousarray(codes).view(np.uint32)))
    if storage == "q4":
        # Two exchanges take a word's nibbles from the order 01234567 to 04152637.
        for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            changed = (words ^ words >> distance) & mask
            words = words ^ changed ^ changed << distance
    halves = np.ascontiguousarray(_rows_last(scales)).view(np.uint32)
    return np.concatenate([words.reshape(*halves.shape[:2], -1), halves], axis=-1)
