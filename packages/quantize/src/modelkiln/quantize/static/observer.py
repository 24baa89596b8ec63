"""What the activations are like on the calibration data, and the int8 grid that suits each."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from modelkiln.contract import InputError, progress
from modelkiln.quantize.running.samples import Runs
from modelkiln.quantize.running.sessions import Array, Session

Doubles = npt.NDArray[np.float64]

_BINS = 2048
_STEPS = 255
_CLIPS = np.linspace(1, 0.1, 46)  # of the range, tried at each end
_WIDEST = 8192  # channels whose products are kept
_POSITIONS = 512  # about as many of each run go into them
_EVERY = 8  # of the channels, to measure smoothness on


@dataclass(frozen=True)
class Grid:
    scale: np.float32
    zero_point: int  # in -128..127

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        scale = (high - low) / _STEPS
        return cls(np.float32(scale), round(-low / scale) - 128)


class Channels:
    """The extremes and the moments of each channel. Without an axis there is one."""

    def __init__(self, axis: int | None, *, correlated: bool) -> None:
        self.axis, self.rank = axis, 0
        self.count = 0  # of one channel's values
        self.low, self.high, self._sum, self._squares = np.zeros((4, 1))
        self.peaks = [np.zeros(1), np.zeros(1)]  # in each half of the data
        self._products: Array | None = None
        self._waiting: list[Array] = []  # a product of few positions would cost as much as of many
        self._correlated, self._neighbours = correlated, np.zeros(2)

    def add(self, values: Array, half: int) -> None:
        rows, self.rank = self.by_channel(values), values.ndim
        low, high = rows.min(1, initial=0), rows.max(1, initial=0)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.peaks[half] = np.maximum(self.peaks[half], np.maximum(high, -low))
        self._sum = self._sum + rows.sum(1)
        self._squares = self._squares + np.einsum("ij,ij->i", rows, rows)
        self.count += rows.shape[1]
        if not self._correlated or len(rows) > _WIDEST:
            return
        self._waiting.append(rows[:, :: rows.shape[1] // _POSITIONS | 1].copy())
        if sum(each.shape[1] for each in self._waiting) >= _POSITIONS:
            self.products()
        if self.axis == 1:
            centred = rows[::_EVERY] - self.mean[::_EVERY, None].astype(np.float32)
            self._neighbours += np.vdot(centred[:, 1:], centred[:, :-1]), np.vdot(centred, centred)

    def products(self) -> Array | None:
        """The Gram matrix of the channels, if they are `correlated`."""
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting, axis=1), []
            self._products = rows @ rows.T + (0 if self._products is None else self._products)
        return self._products

    @property
    def smoothness(self) -> float:
        """The correlation of neighbouring pixels."""
        return float(np.clip(self._neighbours[0] / (self._neighbours[1] or 1), 0, 0.95))

    def extremes(self, scales: Array | float) -> tuple[float, float]:
        """Of all channels, once divided by `scales`. They take in zero, and are never equal."""
        low, high = float((self.low / scales).min()), float((self.high / scales).max())
        return low, high if high - low > 1e-20 else low + 1

    def spread(self, scales: Array) -> Array:
        """One number for each channel, shaped to broadcast against the value."""
        return scales.reshape(-1, *[1] * (self.rank - 2 if self.axis == 1 else 0))

    def by_channel(self, values: Array) -> Array:
        if self.axis is None:
            return values.reshape(1, -1)
        return np.moveaxis(values, self.axis, 0).reshape(values.shape[self.axis], -1)

    @property
    def mean(self) -> Doubles:
        return np.asarray(self._sum / max(self.count, 1))

    @property
    def power(self) -> Doubles:
        return np.asarray(self._squares / max(self.count, 1))


class Histogram:
    """Of values that are known to lie in low..high, which includes zero."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = low, high
        self._counts = np.zeros(_BINS + 1)

    def add(self, values: Array) -> None:
        places = (values - np.float32(self._low)) * np.float32(_BINS / (self._high - self._low))
        bins = np.clip(places, 0, _BINS, out=places).astype(np.intp).ravel("K")
        self._counts += np.bincount(bins, minlength=_BINS + 1)
        # Zero is always on the grid, and after a Relu it is most of the values.
        zero = np.float32(-self._low) * np.float32(_BINS / (self._high - self._low))
        self._counts[min(int(zero), _BINS)] -= values.size - np.count_nonzero(values)

    def best_range(self) -> tuple[float, float]:
        """The one with the least squared error: rounding inside it, clipping outside."""
        centres = np.linspace(self._low, self._high, _BINS + 1)
        lows, highs = self._low * _CLIPS, self._high * _CLIPS
        below = np.square(np.maximum(lows[:, None] - centres, 0)) @ self._counts
        above = np.square(np.maximum(centres - highs[:, None], 0)) @ self._counts
        rounding = np.square((highs - lows[:, None]) / _STEPS) / 12 * self._counts.sum()
        errors = rounding + below[:, None] + above
        first, second = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[first]), float(highs[second])


@dataclass(frozen=True)
class Observer:
    session: Session
    runs: Runs
    addends: Mapping[str, str]  # a value that only an Add before a Relu reads: the other term

    def channels(
        self, axes: Mapping[str, int | None], correlated: Collection[str]
    ) -> dict[str, Channels]:
        found = {name: Channels(axis, correlated=name in correlated) for name, axis in axes.items()}
        for run, name, values in self._activations(list(axes), "Calibrating channels"):
            with np.errstate(all="ignore"):
                found[name].add(values, half=2 * run // len(self.runs))
            if not np.isfinite(found[name].power).all():
                raise InputError(
                    f"The value {name!r} overflows or is NaN on {self.runs.description}. Check "
                    "that data, or leave its readers in float with --override or --op-block-list."
                )
        return found

    def ranges(
        self, channels: Mapping[str, Channels], scales: Mapping[str, Array]
    ) -> dict[str, tuple[float, float]]:
        """The best range of each value, once its channels are divided by their `scales`."""
        histograms = {
            n: Histogram(*seen.extremes(scales.get(n, 1))) for n, seen in channels.items()
        }
        for _, name, values in self._activations(list(channels), "Calibrating ranges"):
            rows = channels[name].by_channel(values)
            histograms[name].add(rows / scales[name][:, None] if name in scales else rows)
        return {name: histogram.best_range() for name, histogram in histograms.items()}

    def _activations(self, names: list[str], title: str) -> Iterator[tuple[int, str, Array]]:
        inner = [name for name in names if name not in self.session.inputs]
        with progress.stage(title, len(self.runs)) as advance:
            for run, feed in enumerate(self.runs):
                found = feed | (self.session.run(inner, feed) if inner else {})
                for name in names:
                    values, other = found[name], found.get(self.addends.get(name, ""))
                    if other is not None and other.shape == values.shape:
                        # How far below zero the sum falls makes no difference.
                        values = np.maximum(values, np.minimum(-other, 0))
                    yield run, name, values
                advance(1)
