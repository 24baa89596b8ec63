"""Measuring and quantizing one matrix, a few rows at a time, on a pool of threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.contract.onnx_weights import Weight
from modelkiln.quantize import _kernels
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

# Fits a core's cache. Sums follow the chunks, so their size must not depend on the thread count.
_CHUNK_VALUES = 1 << 18
_TIER = _kernels.tiers()[0]


@dataclass(eq=False)
class Matrix:
    """A stored weight as [outputs, inputs], and how it is to be quantized."""

    weight: Weight
    bits: int = 8
    tied: bool = False  # another part stores the same matrix, and must get the same codes

    def __post_init__(self) -> None:
        shape = self.weight.shape
        self.rows, self.columns = shape[::-1] if self.weight.transposed else shape
        self.shape = (self.rows, self.columns)
        self.blocks = -(-self.columns // BLOCK)
        self.name = self.weight.source.name or "weight"
        # What is stored is weight * column_scales * row_scales[:, None].
        self.row_scales: Floats = np.ones(self.rows, np.float32)
        self.column_scales: Floats = np.ones(self.columns, np.float32)
        self.importance: Floats = np.ones(self.columns, np.float32)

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

    def quantize(self, pool: Executor) -> tuple[Bytes, npt.NDArray[np.float16]]:
        """Codes [rows, blocks, bytes] and scales [rows, blocks], as MatMulNBits takes them."""
        codes = np.empty((self.rows, self.blocks, BLOCK * self.bits // 8), np.uint8)
        scales = np.empty((self.rows, self.blocks), np.float16)

        def work(rows: slice, data: Bytes) -> bool:
            codes[rows], scales.view(np.uint16)[rows] = _kernels.quantize(
                _TIER,
                data,
                self.weight.tensor.dtype,
                self.bits,
                self.row_scales[rows],
                self.column_scales,
                self.importance,
                LEVELS[self.bits],
            )
            return bool(np.isfinite(scales[rows]).all())

        if not all(finite for _, finite in self._map(work, pool)):
            raise self._refusal()
        return codes, scales

    def _map(
        self, work: Callable[[slice, Bytes], _Result], pool: Executor
    ) -> Iterator[tuple[slice, _Result]]:
        chunks, read = self.pieces(_CHUNK_VALUES), self.reader()
        results = pool.map(lambda rows: work(rows, read(rows).view(np.uint8)), chunks)
        return zip(chunks, results, strict=True)

    def pieces(self, values: int) -> list[slice]:
        """Runs of rows, each with about that many values."""
        step = max(8, values // self.columns // 8 * 8)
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
