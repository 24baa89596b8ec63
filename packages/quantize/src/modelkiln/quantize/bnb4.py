"""bitsandbytes' 4-bit floats, as MatMulBnb4 reads them.

The matrix is one run of values, row after row, so a block may span two rows. A value is the
nearest of 16 levels, times its block's largest magnitude.
"""

import math
from concurrent.futures import Executor
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.quantize.blocks import Bytes, Floats, Matrix, WeightError

BLOCK = 64

# By code. FP4 has a sign, two bits of exponent and one of mantissa. NF4 has a normal's quantiles.
_FP4_SIZES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
_FP4 = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
_NF4 = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)


def sizes(matrix: Matrix) -> tuple[int, int]:
    """The number of bytes of codes, and of blocks."""
    values = matrix.rows * matrix.columns
    return -(-values // 2), -(-values // matrix.block)


def quantize(matrix: Matrix, pool: Executor) -> tuple[Bytes, Floats]:
    """The codes, high nibble first, and each block's largest magnitude."""
    levels = _NF4 if matrix.nf4 else _FP4
    order = np.argsort(levels, kind="stable").astype(np.uint8)
    bounds = (levels[order][1:] + levels[order][:-1]) / 2
    code_count, block_count = sizes(matrix)
    codes, peaks = np.empty(code_count, np.uint8), np.empty(block_count, np.float32)

    def work(rows: slice, values: Floats) -> WeightError:
        first, count = rows.start * matrix.columns, values.size
        blocks = np.pad(values.ravel(), (0, -count % matrix.block)).reshape(-1, matrix.block)
        peak = np.abs(blocks).max(1, keepdims=True)
        chosen = order.take(_rank(blocks / np.where(peak > 0, peak, 1), bounds))
        flat = chosen.ravel()[: count + count % 2]
        codes[first // 2 :][: flat.size // 2] = flat[::2] << 4 | flat[1::2]
        peaks[first // matrix.block :][: peak.size] = peak[:, 0]
        found = (levels.take(chosen) * peak).ravel()[:count].reshape(values.shape)
        return matrix.error_of(rows, values, found)

    whole_blocks = matrix.block // math.gcd(matrix.block, matrix.columns)
    matrix.error = WeightError.total(matrix.map_values(work, pool, multiple=whole_blocks))
    return codes, peaks


def _rank(values: npt.NDArray[Any], bounds: npt.NDArray[Any]) -> Bytes:
    """How many bounds lie below each value. Several times as fast as `searchsorted`."""
    rank = np.zeros(values.shape, np.uint8)
    for bound in bounds:
        rank += (values > bound).view(np.uint8)
    return rank
