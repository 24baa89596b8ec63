"""How far two runs are apart, and how far each mode may be."""

import math
from dataclasses import dataclass

import numpy as np

from modelkiln.cli.verify.recording import LOGITS, Array, Recording, Sample, rows


@dataclass(frozen=True)
class Tolerance:
    layer: float  # for the error that one layer adds
    output: float  # for all that has gathered at an output


_HALF, _EIGHT_BITS, _FOUR_BITS = Tolerance(0.02, 0.02), Tolerance(0.1, 0.1), Tolerance(0.5, 0.7)

# docs/verify.md has the measurements behind these.
TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-3),
    "fp16": _HALF,
    "q8w": _EIGHT_BITS,
    "q4": _FOUR_BITS,
    "q4f16": _FOUR_BITS,
    "bnb4": _FOUR_BITS,
    # These round activations too, with one scale for a tensor.
    "q8": _FOUR_BITS,
    "quantized": _FOUR_BITS,
    "int8": _FOUR_BITS,
    "uint8": _FOUR_BITS,
    "qdq": _FOUR_BITS,
}

# Of a row, the least that counts as a layer's change to it: rounding the sum scales with the row.
_LEAST_CHANGE = 0.05
# Of the mean row, the least that a row's error is measured against.
_LEAST_ROW = 0.01
_MASKED = 1e30


@dataclass(frozen=True)
class Errors:
    layers: dict[str, float]  # that each adds by itself, in the order in which they run
    ending: float  # that what follows the last layer adds
    outputs: dict[str, float]
    agreement: float | None  # for a decoder: the share of tokens with the same likeliest successor


def compare(sample: Sample, found: Recording, free: Recording, forced: Recording) -> Errors:
    """`free` is the reference by itself, and `forced` the reference on `found`'s layer inputs."""
    layers, before = {}, None
    for name, pieces in found.layers.items():
        own = rows(pieces)
        if name in forced.layers and (expected := rows(forced.layers[name])).size == own.size:
            errors = _row_errors(own, expected.reshape(own.shape), before)
            layers[name] = max(map(_mean, _phases(errors, sample, len(pieces)).values()))
        before = own
    ending = max(_output_errors(sample, found, forced).values())
    agreement = None
    if sample.ids:
        own, expected = _logits(found, free)
        if own.shape == expected.shape:
            agreement = float(np.mean(own.argmax(1) == expected.argmax(1)))
    return Errors(layers, ending, _output_errors(sample, found, free), agreement)


def _output_errors(sample: Sample, found: Recording, reference: Recording) -> dict[str, float]:
    if sample.ids:
        # Softmax ignores a row's offset, and some models' offsets would hide any error.
        own, expected = (x - x.mean(1, keepdims=True) for x in _logits(found, reference))
        phases = _phases(_row_errors(own, expected), sample, len(found.outputs[LOGITS]))
        return {f"{LOGITS}, {phase}": _mean(errors) for phase, errors in phases.items()}
    return {
        name: _error(pieces[0], reference.outputs[name][0])
        for name, pieces in found.outputs.items()
        if name in reference.outputs
    }


def _logits(found: Recording, reference: Recording) -> tuple[Array, Array]:
    """A graph may keep only the last row of its prefill."""
    own, expected = rows(found.outputs[LOGITS]), rows(reference.outputs[LOGITS])
    count = min(len(own), len(expected))
    return own[-count:].astype(np.float32), expected[-count:].astype(np.float32)


def _error(found: Array, expected: Array) -> float:
    if np.shape(found) != np.shape(expected):
        return math.inf
    if np.asarray(expected).dtype.kind != "f":
        return _mean(np.not_equal(found, expected).ravel()) ** 2  # the share that differs
    return _mean(_row_errors(rows([found]), rows([expected])))


def _row_errors(found: Array, expected: Array, before: Array | None = None) -> Array:
    """Each row's distance over its length, or over the layer's change to it if that is less.

    A residual stream is mostly what came before, which would hide a layer's fault. Rows count
    alike because a few tokens have activations a thousand times the others'.
    """
    if found.shape != expected.shape:
        return np.full(len(found), math.inf)
    masked = (np.abs(expected) >= _MASKED) & (np.sign(expected) * found >= 6e4)  # fp16's largest
    found, expected = (np.where(masked, 0, x).astype(np.float64) for x in (found, expected))
    size = np.linalg.norm(expected, axis=1)
    if before is not None and before.shape == expected.shape:
        size = np.clip(np.linalg.norm(expected - before, axis=1), _LEAST_CHANGE * size, size)
    least = max(_LEAST_ROW * float(size.sum()) / max(len(size), 1), 1e-30)
    errors: Array = np.linalg.norm(found - expected, axis=1) / np.maximum(size, least)
    return errors


def _phases(errors: Array, sample: Sample, calls: int) -> dict[str, Array]:
    """The cached steps are judged apart, so that a long prefill cannot average their fault away."""
    steps = len(sample.ids) - sample.prefill
    if not steps or calls != steps + 1 or len(errors) <= steps:
        return {"prefill": errors}
    return {"prefill": errors[:-steps], "cached steps": errors[-steps:]}


def _mean(errors: Array) -> float:
    """The root mean square. NaN counts as infinitely far, which no tolerance allows."""
    mean = math.sqrt(np.square(errors, dtype=np.float64).sum() / max(len(errors), 1))
    return math.inf if math.isnan(mean) else mean
