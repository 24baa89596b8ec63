"""Writing `weights.bin`, in the panel layouts of csrc/plan/layout.h."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from modelkiln.engine.lowering.program import Floats, Matrix, Table, not_finite
from modelkiln.engine.plan import BLOCK, PANEL, PLAIN, Storage, Tensor

Array = npt.NDArray[Any]

_ALIGNMENT = 64
_SLAB_BYTES = 256 << 10  # rearranged at a time, so that each pass over it stays in cache

# The exponent's bits, which are all set in an infinity or a NaN.
_EXPONENTS = {"fp32": 0x7F800000, "fp16": 0x7C00, "bf16": 0x7F80}


class WeightFile:
    """Appends tensors in the order of their first use. One that is used twice is stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stored: dict[Hashable, Tensor] = {}

    def matrices(self, matrices: Sequence[Matrix], gated: bool = False) -> Tensor:
        def write() -> Tensor:
            first, read = matrices[0], map(_read_finite, matrices)
            parts = [_combine(arrays, gated) for arrays in zip(*read, strict=True)]
            offset = self._append(_panels(first, parts))
            return Tensor(offset, first.storage, len(parts[0]), first.columns, first.blocks)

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
    arrays = list(matrix.read())
    at = int(matrix.storage not in _EXPONENTS)  # scales come after codes
    arrays[at] = bits = arrays[at].view(f"u{arrays[at].itemsize}")
    exponent = _EXPONENTS[matrix.blocks.scales if at else matrix.storage]
    if any(np.any(slab & exponent == exponent) for (slab,) in _slabs([bits])):
        raise not_finite(matrix.name)
    return tuple(arrays)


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


def _panels(matrix: Matrix, parts: Sequence[Array]) -> Iterator[Array]:
    for slab in _slabs(parts):
        lanes = [_padded(part, PANEL) for part in slab]
        if matrix.blocks != PLAIN:
            yield _group_panels(matrix, *lanes)
        elif matrix.storage in ("q4", "q8"):
            yield _block_panels(matrix.storage, *lanes)
        else:
            yield _rows_last(lanes[0])


def _rows_last(array: Array) -> Array:
    """[rows, ...] to [panels, ..., the panel's rows]."""
    return np.moveaxis(array.reshape(-1, PANEL, *array.shape[1:]), 1, -1)


def _code_words(storage: Storage, codes: Array) -> Array:
    words = np.ascontiguousarray(_rows_last(np.ascontiguousarray(codes).view(np.uint32)))
    if storage == "q4":
        # Two exchanges take a word's nibbles from the order 01234567 to 04152637.
        for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            changed = (words ^ words >> distance) & mask
            words = words ^ changed ^ changed << distance
    return words


def _block_panels(storage: Storage, codes: Array, scales: Array) -> Array:
    words = _code_words(storage, codes)
    halves = np.ascontiguousarray(_rows_last(scales)).view(np.uint32)
    return np.concatenate([words.reshape(*halves.shape[:2], -1), halves], axis=-1)


def _group_panels(matrix: Matrix, codes: Array, scales: Array, zeros: Array | None = None) -> Array:
    fields = [_rows_last(scales), _code_words(matrix.storage, codes)]
    if zeros is not None:
        fields.insert(1, _rows_last(zeros ^ 128 if matrix.storage == "q8" else zeros))
    panels, groups = fields[0].shape[:2]
    flat = [
        np.ascontiguousarray(field).view(np.uint8).reshape(panels, groups, -1) for field in fields
    ]
    whole = np.concatenate(flat, axis=-1).reshape(panels, -1)
    size = matrix.blocks.size
    empty_inputs = -matrix.columns % size // BLOCK * BLOCK  # in slices that are left out
    used = whole.shape[1] - empty_inputs * flat[-1].shape[-1] // size
    return np.pad(whole[:, :used], [(0, 0), (0, -used % _ALIGNMENT)])
