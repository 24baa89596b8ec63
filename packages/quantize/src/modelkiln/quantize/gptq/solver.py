"""Rounding a matrix so that its outputs change least: each error is offset in later columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from modelkiln.quantize import _feedback, _kernels
from modelkiln.quantize.blocks import Bytes, Floats

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class Format(NamedTuple):
    bits: int
    block: int
    symmetric: bool


def _levels(*runs: tuple[float, float, int]) -> Floats:
    return np.concatenate([np.linspace(*run, dtype=np.float32) for run in runs])


# By bits and symmetry. native/feedback.h says what a level is.
LEVELS = {
    (4, True): _levels((-6.8, -10.2, 32), (6.4, 8.6, 16)),
    (4, False): _levels((13.6, 18.4, 32), (-14.2, -17.8, 16)),
    (8, True): _levels((-125, -128, 4)),
    (8, False): _levels((251, 254, 4)),
}

# Added to each input's power, as a share of the median. The mean would follow a few outliers. Less
# fits the calibration data too closely, and lets the feedback swell the weights of quiet inputs.
_DAMPING = 0.5
_OWN_DAMPING = 1e-3  # as a share of its own power, which keeps float32 sums positive definite
_ROWS = 512  # of one piece of work
_TIER = _kernels.tiers()[0]


@dataclass(frozen=True)
class Blocks:
    """A rounded matrix. A value is (code - zero point) * scale."""

    codes: Bytes  # [rows, blocks, block], one to a byte
    scales: Floats  # [rows, blocks]
    zero_points: Bytes  # [rows, blocks]
    loss: float = 0.0  # the squared error of the outputs

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Blocks":
        return cls(arrays["codes"], arrays["scales"], arrays["zero_points"])

    def arrays(self) -> dict[str, Any]:
        return {"codes": self.codes, "scales": self.scales, "zero_points": self.zero_points}

    def values(self, columns: int) -> Floats:
        values = self.codes.astype(np.float32)
        values -= self.zero_points[..., None]
        values *= self.scales[..., None]
        return values.reshape(len(values), -1)[:, :columns]


def damped(moments: Floats) -> Floats:
    """`moments` is the inputs' mean outer product, and is changed in place."""
    power = moments.diagonal()
    typical = np.median(power[power > 0]) if power.any() else 1
    moments[np.diag_indices_from(moments)] += _DAMPING * typical + _OWN_DAMPING * power
    return moments


class Feedback:
    """The order in which to round the columns, and how each one's error reaches the later ones.

    `moments` is from `damped`. Columns with large inputs go first, while
    many others can still make up for them. A block's columns stay together, so that its scale can
    be searched for with the feedback in place.
    """

    def __init__(self, moments: Floats, block: int) -> None:
        power, self._block = moments.diagonal(), block
        groups = np.split(np.arange(len(power)), range(block, len(power), block))
        groups.sort(key=lambda columns: -power[columns].mean())
        self._groups = [c[np.argsort(-power[c], kind="stable")] for c in groups]
        self._order = np.concatenate(self._groups)
        backwards = self._order[::-1]
        root = np.linalg.cholesky(moments[np.ix_(backwards, backwards)])[::-1, ::-1]
        self._costs: Floats = np.square(root.diagonal())
        self._feedback = np.ascontiguousarray((root / root.diagonal()).T)

    @property
    def costs(self) -> Floats:
        """For each column, the power of its input that no later column's input explains."""
        return self._costs[np.argsort(self._order)]

    def rescale(self, scales: Floats) -> None:
        """For weights that are multiplied by `scales`, as their inputs are divided."""
        scales = scales[self._order]
        self._costs /= np.square(scales)
        self._feedback *= scales[:, None]
        self._feedback /= scales

    def round(self, weights: Floats, bits: int, symmetric: bool, each: Map = map) -> Blocks:
        shape = (len(weights), len(self._groups))
        codes = np.empty((*shape, self._block), np.uint8)
        scales, zero_points = np.empty(shape, np.float32), np.empty(shape, np.uint8)

        def work(rows: slice) -> float:
            ordered = np.ascontiguousarray(weights[rows].T)[self._order]
            errors, start, loss = np.empty_like(ordered), 0, 0.0
            for columns in self._groups:
                span, index = slice(start, start + len(columns)), columns[0] // self._block
                found, errors[span], scales[rows, index], zeros, losses = _feedback.round_block(
                    _TIER,
                    ordered[span],
                    self._feedback[span, :start] @ errors[:start],
                    np.ascontiguousarray(self._feedback[span, span]),
                    self._costs[span],
                    bits,
                    not symmetric,
                    LEVELS[bits, symmetric],
                )
                zero_points[rows, index] = zeros
                codes[rows, index, : len(columns)] = found[np.argsort(columns)].T
                codes[rows, index, len(columns) :] = zeros[:, None]
                start, loss = span.stop, loss + float(losses.sum())
            return loss

        pieces = [slice(top, top + _ROWS) for top in range(0, len(weights), _ROWS)]
        return Blocks(codes, scales, zero_points, sum(each(work, pieces)))
