"""What was done to one weight, whatever the mode."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

_EXACT_DB = 200.0  # stands for no error at all, as JSON has no infinity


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

    @property
    def sqnr(self) -> float:
        return decibels(self.squared_norm, self.squared_error)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "role": self.role,
            "bits": self.bits,
            "weight_sqnr_db": self.sqnr,
        }


def decibels(signal: float, noise: float) -> float:
    """The ratio of two sums of squares. NaN or infinite noise counts as the worst there is."""
    if noise == 0:
        return _EXACT_DB
    if signal == 0 or not math.isfinite(noise):
        return -_EXACT_DB
    return max(-_EXACT_DB, min(10 * (math.log10(signal) - math.log10(noise)), _EXACT_DB))


def overall_sqnr(layers: Iterable[LayerRecord]) -> float:
    sums = np.sum([(layer.squared_norm, layer.squared_error) for layer in layers], axis=0)
    return decibels(*sums.tolist())
