"""Rounding one layer's weight to int8, and its bias to int32."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from modelkiln.quantize.static.feedback import round_with_feedback
from modelkiln.quantize.static.observer import Channels
from modelkiln.quantize.static.plan import Floats, Layer

_LARGEST_BIAS = 2.0**30


@dataclass(frozen=True)
class Rounded:
    codes: npt.NDArray[np.int8]  # in the node's own layout
    scales: Floats
    bias: npt.NDArray[np.int32] | None  # in steps of the input's scale times the weight's
    squared_error: float
    squared_norm: float


@dataclass(frozen=True)
class Surroundings:
    input_step: np.float32
    inputs: Channels | None  # before they are divided
    input_scales: Floats | None
    output_scales: Floats | None


def round_layer(layer: Layer, around: Surroundings, top: int, per_channel: bool) -> Rounded:
    """`top` is the largest code."""
    original = layer.read()
    groups, outputs, inputs, taps = original.shape
    factors = np.ones((groups, 1, 1, 1), np.float32)
    if around.input_scales is not None:
        factors = factors * around.input_scales.reshape(groups, 1, inputs, 1)
    divisors = np.float32(1) if around.output_scales is None else around.output_scales
    if around.output_scales is not None:
        factors = factors / around.output_scales.reshape(groups, outputs, 1, 1)
    # In the order in which a runtime sums them: tap by tap.
    rows = (original * factors).transpose(0, 1, 3, 2).reshape(layer.outputs, -1)
    scales = np.abs(rows).max(1) / np.float32(top)
    if paired := not (
        layer.is_conv and inputs == outputs == 1
    ):  # depthwise kernels multiply in 16 bits
        scales = np.maximum(scales, _pair_peaks(rows) / np.float32(127))
    if layer.bias is not None:
        scales = np.maximum(
            scales, np.abs(layer.bias / divisors) / around.input_step / _LARGEST_BIAS
        )
    scales = np.where(scales > 1e-20, scales, scales.max() or 1).astype(np.float32)
    if not per_channel:
        scales = scales.max(keepdims=True)
    levels = (rows / scales[:, None]).reshape(groups, outputs, taps, inputs)
    if (seen := around.inputs) is None:
        codes = np.rint(levels)
    else:
        codes = round_with_feedback(levels, seen, around.input_scales, layer.shape[2:], top, paired)
    codes = codes.transpose(0, 1, 3, 2)
    error = codes * np.resize(scales, (groups, outputs, 1, 1)) / factors - original
    bias = None
    if layer.bias is not None:
        shifted = layer.bias
        # Inputs are rarely centred, so the rounding shifts each output by a constant.
        if around.inputs is not None:
            mean = around.inputs.mean
            shifted = shifted - np.einsum("goit,gi->go", error, mean.reshape(groups, -1)).ravel()
        bias = np.rint(shifted / divisors / (scales * around.input_step)).astype(np.int32)
    stored = codes.astype(np.int8).reshape(layer.outputs, -1)
    stored = np.ascontiguousarray(stored.T if layer.axis else stored).reshape(layer.shape)
    squares = (float(np.square(each).sum(dtype=np.float64)) for each in (error, original))
    return Rounded(stored, scales, bias, *squares)


def _pair_peaks(rows: Floats) -> Floats:
    """The largest sum of two neighbours in each row.

    Without VNNI, x86 adds the products of two neighbours in 16 bits and saturates. With inputs up
    to 255 that cannot happen while their codes sum to 128 at most. Keeping to that costs less than
    half the precision that 7-bit weights would.
    """
    even = rows.shape[1] // 2 * 2
    return np.asarray(np.abs(rows[:, :even:2] + rows[:, 1:even:2]).max(1, initial=0))
