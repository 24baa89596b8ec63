"""Measuring and quantizing one matrix, a few rows at a time, on a pool of threads."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.contract.onnx_weights import Weight
from modelkiln.quantize import _kernels
from modelkiln.quantize.modes import BLOCKS
from modelkiln.quantize.tensors import not_finite, read_part

BLOCK = 32

Floats = npt.NDArray[np.float32]
Bytes = npt.NDArray[np.uint8]
_Result = TypeVar("_Result")

# Where the search tries putting a block's largest value. Past the range's end clips that value for
# the sake of the others. A positive level gives it the side with one code fewer.
LEVELS = {
    4: np.array([*range(-68, -96, -2), *range(66, 82, 3)], np.float32) / np.float32(10),
    8: np.array([-128, -127, -126, -125], np.float32),
}
# With zero points: over how many steps it tries spreading a block's range.
SPANS = {
    4: np.arange(140, 172, 2).astype(np.float32) / np.float32(10),
    8: np.array([255, 254, 253], np.float32),
}

# Fits a core's cache. Sums follow the chunks, so their size must not depend on the thread count.
_CHUNK_VALUES = 1 << 18
_TIER = _kernels.tiers()[0]


@dataclass(frozen=True)
class Rounded:
    """A matrix in blocks. A value is (code - zero point) * scale."""

    codes: Bytes  # [rows, blocks, bytes], packed
    scales: npt.NDArray[np.float16]  # [rows, blocks]
    zero_points: Bytes | None = None  # [rows, blocks], not packed; None is the middle code


@dataclass(frozen=True)
class WeightError:
    """Sums over a matrix, in the source's own scale."""

    squared_error: float
    squared_norm: float

    @classmethod
    def total(cls, errors: Iterable["WeightError"]) -> "WeightError":
        parts = list(errors)
        return cls(*(math.fsum(getattr(e, f.name) for e in parts) for f in fields(cls)))


def pack(levels: Bytes, bits: int) -> Bytes:
    """Along the last axis, low nibble first, padded to a whole byte."""
    if bits == 8:
        return levels
    packed = levels[..., ::2].copy()
    packed[..., : levels.shape[-1] // 2] |= levels[..., 1::2] << 4
    return packed


@dataclass(eq=False)
class Matrix:
    """A stored weight as [outputs, inputs], and how it is to be quantized."""

    weight: Weight
    bits: int = 8
    tied: bool = False  # another part stores the same matrix, and must get the same codes
    scheme: str = BLOCKS
    pinned: bool = False  # an override chose its format
    block: int = BLOCK
    symmetric: bool = True  # blocks have no zero points
    nf4: bool = True  # bnb4's levels; the others are FP4
    signed: bool = True  # these three are of the dynamic scheme
    per_channel: bool = False
    reduced: bool = False
    kernel: tuple[int, ...] = ()  # the weight's own shape, if it is a convolution's
    rounded: Callable[[], Rounded] | None = None  # gives blocks that were rounded another way
    error: WeightError | None = None  # known once the matrix is written

    def __post_init__(self) -> None:
        shape = self.weight.shape
        self.rows, self.columns = shape[::-1] if self.weight.transposed else shape
        self.shape = (self.rows, self.columns)
        self.name = self.weight.source.name or "weight"
        # What is stored is weight * column_scales * row_scales[:, None].
        self.row_scales: Floats = np.ones(self.rows, np.float32)
        self.column_scales: Floats = np.ones(self.columns, np.float32)
        self.importance: Floats = np.ones(self.columns, np.float32)

    @property
    def blocks(self) -> int:
        return -(-self.columns // self.block)

    @property
    def zero_point_bytes(self) -> int:
        """Of one row."""
        return 0 if self.symmetric else -(-self.blocks * self.bits // 8)

    @property
    def nbytes(self) -> int:
        """As blocks, with their scales and zero points."""
        return self.rows * (self.blocks * (self.block * self.bits // 8 + 2) + self.zero_point_bytes)

    def measure(
        self, input_power: Floats, pool: Executor
    ) -> tuple[npt.NDArray[np.float64], npt.NDArray[np.float64]]:
        """Each column's mean square, and each output's for independent inputs of `input_power`."""

        def work(_rows: slice, data: Bytes) -> tuple[Floats, Floats]:
            return _kernels.measure(_TIER, data, self.weight.tensor.dtype, input_power)

        by_column, by_row = np.zeros(self.columns), np.empty(self.rows)
        for rows, (column_sums, row_sums) in self._map(work, pool):
            by_column += column_sums / np.float32(self.rows)
            by_row[rows] = row_sums
        # The square of 2^23 is far from overflow, and no larger weight has an fp16 scale.
        if not (by_column < 2.0**46).all():
            raise self._refusal()
        return by_column, by_row

    def finish(self, pool: Executor) -> Rounded:
        """The blocks to write. This sets `error`."""
        if self.rounded is None:
            rounded, self.error = self._round(pool)
            return rounded
        rounded = self.rounded()
        assert (rounded.zero_points is None) == self.symmetric
        if self.error is None:
            errors = self._map(lambda rows, data: self._compare(rounded, rows, data), pool)
            self.error = WeightError.total(error for _, error in errors)
        return rounded

    def map_values(
        self, work: Callable[[slice, Floats], _Result], pool: Executor, multiple: int = 1
    ) -> list[_Result]:
        """`work` on what is to be stored, in runs of a `multiple` of rows."""

        def scaled(rows: slice, data: Bytes) -> _Result:
            values = data.view(self.weight.tensor.dtype.numpy()).astype(np.float32)
            if not np.isfinite(values).all():
                raise self._refusal()
            values *= self.column_scales
            values *= self.row_scales[rows, None]
            return work(rows, values)

        return [result for _, result in self._map(scaled, pool, multiple)]

    def error_of(self, rows: slice, values: Floats, found: Floats) -> WeightError:
        """Of storing `found` for the `values` that `map_values` gave."""
        scales = self.column_scales * self.row_scales[rows, None]
        sums = (np.square(part / scales).sum(dtype=np.float64) for part in (found - values, values))
        return WeightError(*map(float, sums))

    def _round(self, pool: Executor) -> tuple[Rounded, WeightError]:
        """Round each value to the nearest code, after a search for its block's scale."""
        shape = (self.rows, self.blocks)
        rounded = Rounded(
            np.empty((*shape, self.block * self.bits // 8), np.uint8),
            np.empty(shape, np.float16),
            None if self.symmetric else np.empty(shape, np.uint8),
        )
        codes, scales, zeros = rounded.codes, rounded.scales.view(np.uint16), rounded.zero_points

        def work(rows: slice, data: Bytes) -> WeightError:
            stored = (_TIER, data, self.weight.tensor.dtype, self.bits)
            vectors = (self.row_scales[rows], self.column_scales, self.importance)
            if zeros is None:
                codes[rows], scales[rows], sums = _kernels.quantize(
                    *stored, *vectors, LEVELS[self.bits], self.block
                )
            else:
                codes[rows], scales[rows], zeros[rows], sums = _kernels.quantize_with_zero_points(
                    *stored, *vectors, SPANS[self.bits], self.block
                )
            return WeightError(*sums)

        errors = [error for _, error in self._map(work, pool)]
        if not np.isfinite(rounded.scales).all():
            raise self._refusal()
        return rounded, WeightError.total(errors)

    def _compare(self, rounded: Rounded, rows: slice, data: Bytes) -> WeightError:
        sums = _kernels.compare(
            _TIER,
            data,
            self.weight.tensor.dtype,
            self.bits,
            self.block,
            self.row_scales[rows],
            self.column_scales,
            rounded.codes[rows],
            rounded.scales[rows].view(np.uint16),
            None if rounded.zero_points is None else rounded.zero_points[rows],
        )
        return WeightError(*sums)

    def _map(
        self, work: Callable[[slice, Bytes], _Result], pool: Executor, multiple: int = 1
    ) -> Iterator[tuple[slice, _Result]]:
        chunks, read = self.pieces(_CHUNK_VALUES, multiple), self.reader()
        results = pool.map(lambda rows: work(rows, read(rows).view(np.uint8)), chunks)
        return zip(chunks, results, strict=True)

    def pieces(self, values: int, multiple: int = 1) -> list[slice]:
        """Runs of rows, each with about that many values."""
        unit = math.lcm(8, multiple)
        step = max(unit, values // self.columns // unit * unit)
        return [slice(top, min(top + step, self.rows)) for top in range(0, self.rows, step)]

    def reader(self) -> Callable[[slice], npt.NDArray[Any]]:
        tensor = self.weight.tensor
        if self.weight.transposed or not isinstance(tensor, ir.ExternalTensor):
            whole = self.weight.read()
            return lambda rows: np.ascontiguousarray(whole[rows])
        return lambda rows: read_part(
            tensor, rows.start * self.columns, (rows.stop - rows.start, self.columns)
        )

    def _refusal(self) -> Exception:
        largest = 0.0
        for row, stored in enumerate(self.weight.read()):
            values = stored.astype(np.float32)
            if not np.isfinite(values).all():
                return not_finite(self.name, f" in output channel {row}")
            largest = max(largest, float(np.abs(values).max()))
        return UnsupportedError(
            f"Tensor {self.name!r} holds values up to {largest:.3g}, too large for {self.bits}-bit "
            "blocks with float16 scales. Check the checkpoint, or use the model unquantized."
        )
