"""What was done to one weight, whatever the mode."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

_EXACT_DB = 200.0  # stands for no error at all, as JSON has no infinity
_MASK = 1e30


@dataclass(frozen=True, eq=False)
class LayerRecord:
    name: str
    role: str  # such as "linear" or "convolution"
    bits: int
    squared_error: float
    squared_norm: float
    result: str = ""  # the value that it computes, by its name in both graphs
    result_scales: npt.NDArray[np.float32] | None = None  # what each channel was multiplied by
    channel_axis: int = -1
    float_option: str | None = None  # that would stop its input from being rounded

    @property
    def sqnr(self) -> float:
        return decibels(self.squared_norm, self.squared_error)

    def as_json(self) -> dict[str, Any]:
        errors = {"weight_error": relative_error(self.sqnr), "weight_sqnr_db": self.sqnr}
        return {"name": self.name, "role": self.role, "bits": self.bits, **errors}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def relative_error(sqnr: float) -> float:
    """The error's root mean square over the signal's."""
    return 0.0 if sqnr >= _EXACT_DB else 10 ** (-sqnr / 20)


def decibels(signal: float, noise: float) -> float:
    """The ratio of two sums of squares. NaN or infinite noise counts as the worst there is."""
    if noise == 0:
        return _EXACT_DB
    if signal == 0 or not math.isfinite(noise):
        return -_EXACT_DB
    return max(-_EXACT_DB, min(10 * (math.log10(signal) - math.log10(noise)), _EXACT_DB))


def squares(expected: Any, found: Any) -> tuple[float, float]:
    """The sums of squares of an output and of its error. Only float tensors count."""
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f":
        return 0.0, 0.0
    # A mask's infinity or least float is no signal, and no error where it is kept.
    usual = np.abs(expected) < min(_MASK, float(np.finfo(expected.dtype).max))
    signal = expected[usual].astype(np.float64)
    if found.shape != expected.shape:
        return float(signal @ signal), math.inf
    error = signal - found[usual]
    return float(signal @ signal), float(error @ error)


def overall_sqnr(layers: Iterable[LayerRecord]) -> float:
    sums = np.sum([(layer.squared_norm, layer.squared_error) for layer in layers], axis=0)
    return decibels(*sums.tolist())
