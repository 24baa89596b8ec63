"""Comparing a traced graph in onnxruntime with its module, at several sizes of each axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime

from modelkiln.contract import UnsupportedError
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.providers import FATAL
from modelkiln.contract.textfiles import utf8_path
from modelkiln.export.tracing.axes import Axes
from modelkiln.export.tracing.calling import FlatModule, Tensors
from modelkiln.export.tracing.messages import one_line

# Of the largest value in an output. Rounding stays far below it, and a wrong graph far above.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Checked:
    sizes: dict[str, list[int]]  # of each dynamic axis, at which the graph matched
    difference: float


def check(
    graph: Path, flat: FlatModule, axes: Axes, beyond: Mapping[str, Sequence[int]]
) -> Checked:
    session = _open(graph)
    passed, traced = {}, axes.sizes | traced_sizes(axes)
    # The size that was traced comes first: a fault there is not the fault of any axis.
    inputs = axes.resized(flat.examples, traced)
    try:
        worst = _difference(session, inputs, flat.evaluate(inputs))
    except _Mismatch as mismatch:
        raise UnsupportedError(
            f"The traced graph does not match torch on the example inputs: {mismatch}. A module "
            "that draws random numbers or keeps state between calls cannot be exported."
        ) from None
    for name, size in axes.sizes.items():
        sizes, refusal = [], None
        for other in dict.fromkeys([size, *_other_sizes(size), *beyond.get(name, ())]):
            if axes.sizes | {name: other} == traced:
                sizes.append(other)
                continue
            inputs = axes.resized(flat.examples, {name: other})
            try:
                expected = flat.evaluate(inputs)
            except Exception as error:  # the module itself does not take this size
                refusal = error
                continue
            try:
                worst = max(worst, _difference(session, inputs, expected))
            except _Mismatch as mismatch:
                raise UnsupportedError(
                    f"The traced graph is wrong where {axes.describe(name, inputs)} is {other}: "
                    f"{mismatch}. The module's code pins that size, as len() or a branch or loop "
                    "on it does. Leave it out of dynamic_axes, or change that code."
                ) from None
            sizes.append(other)
        if refusal is not None and len(sizes) == 1:
            raise pinned(axes, name, inputs, refusal) from refusal
        passed[name] = sorted(sizes)
    return Checked(passed, worst)


def traced_sizes(axes: Axes) -> dict[str, int]:
    """An axis of size 1 broadcasts, so a trace of it says too little about any other size."""
    return {name: 2 for name, size in axes.sizes.items() if size == 1}


def pinned(axes: Axes, name: str, inputs: Tensors, error: Exception) -> UnsupportedError:
    return UnsupportedError(
        f"The module pins {axes.describe(name, inputs)} to {axes.sizes[name]}: it fails in torch "
        f"at other sizes ({one_line(error)}). Leave it out of dynamic_axes, or give its name to "
        "every axis that changes with it."
    )


def _other_sizes(size: int) -> tuple[int, ...]:
    return (1, 2, 5) if size <= 5 else (1, size // 2, size + 3, 2 * size)


class _Mismatch(Exception):
    pass


def _open(graph: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(None), FATAL
    path = utf8_path(graph)
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower class
        raise UnsupportedError(
            f"onnxruntime cannot load the traced graph ({one_line(error)}). "
            "Write that operation with other operators or types."
        ) from error


def _difference(session: onnxruntime.InferenceSession, inputs: Tensors, expected: Tensors) -> float:
    try:
        results = session.run(None, {name: t.detach().numpy() for name, t in inputs.items()})
    except Exception as error:
        raise _Mismatch(f"onnxruntime fails ({one_line(error)})") from None
    if len(results) != len(expected):
        raise _Mismatch(f"it has {len(results)} outputs, and torch {len(expected)}")
    pairs = zip(session.get_outputs(), results, expected.values(), strict=True)
    return max(_distance(out.name, found, wanted.detach().numpy()) for out, found, wanted in pairs)


def _distance(name: str, found: npt.NDArray[Any], expected: npt.NDArray[Any]) -> float:
    if found.shape != expected.shape:
        raise _Mismatch(f"{name} has shape {found.shape}, and {expected.shape} in torch")
    if expected.dtype.kind != "f":
        if not np.array_equal(found, expected):
            raise _Mismatch(f"{name} has other values than in torch")
        return 0.0
    if np.isnan(found).any() or np.isnan(expected).any():
        raise _Mismatch(f"{name} holds NaN")
    # Masked scores are infinite or near it, and would make any other error look small.
    plain = np.abs(expected) < 1e30
    if not np.allclose(found[~plain], expected[~plain], rtol=TOLERANCE):
        raise _Mismatch(f"{name} is infinite in other places than in torch")
    largest = max(float(np.abs(expected[plain]).max(initial=0)), 1e-30)
    distance = float(np.abs(found[plain] - expected[plain]).max(initial=0)) / largest
    if distance > TOLERANCE:
        raise _Mismatch(f"{name} is off by {distance:.2g} of its largest value")
    return distance
