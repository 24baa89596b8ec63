"""The inputs of a run: those that the user gave, in the graph's types, and ones for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.onnx_feeds import Feed, takes
from modelkiln.contract.onnx_samples import Sampler, Trial
from modelkiln.contract.operator_library import DTYPES

_SMALLEST = Trial(batch=1, tokens=1, past=0, side=224, grid=(1, 2, 2), spread=0)


def make_feed(graph: ir.Graph, given: Feed, shapes: Mapping[str, Sequence[int]]) -> Feed:
    _check_types(graph)
    with np.errstate(over="ignore"):  # refused below, by name
        feed = Sampler(graph, given, shapes).feed(_SMALLEST, ones=True)
    axes = {name: sizes for name, sizes in shapes.items() if name not in feed}
    for value in graph.inputs:
        if (name := value.name or "") in given:
            feed[name] = _converted(value, given[name], feed[name])
        if name in feed:
            _check_axes(value, feed[name], axes)
    if given and (rest := [name for name in feed if name not in given and feed[name].size]):
        progress.note(f"--inputs leaves out {', '.join(rest)}, which exec fills in.")
    return feed


def _check_types(graph: ir.Graph) -> None:
    needed = [value for value in graph.inputs if not value.is_initializer()]
    for value in needed:
        if not isinstance(value.type, ir.TensorType):
            raise UnsupportedError(
                f"The input {value.name} is no tensor, and exec can give only those."
            )
    for value in (*needed, *graph.outputs):
        if (dtype := value.dtype) and not dtype.is_string() and dtype.numpy().name not in DTYPES:
            raise UnsupportedError(
                f"{value.name} is {dtype.name.lower()}, which onnxruntime cannot pass as a NumPy "
                "array. Put a Cast between it and the rest of the graph."
            )


def _converted(value: ir.Value, given: Any, cast: Any) -> Any:
    """`cast` is `given` in the type of `value`, if both hold numbers."""
    if (dtype := value.dtype) is None:
        return given
    if dtype.is_string():
        if given.dtype.kind == "U":
            return given.astype(object)
        if given.dtype.kind == "S":  # onnxruntime would read past a string that fills its width
            try:
                return np.char.decode(given, "utf-8").astype(object)
            except UnicodeDecodeError as error:
                raise InputError(
                    f"--inputs gives {value.name} as bytes that are not UTF-8."
                ) from error
    elif takes(value, given):
        if dtype.is_floating_point():
            intact = np.array_equal(np.isinf(cast), np.isinf(given))
        else:
            intact = np.array_equal(cast, given)
        if intact:
            return cast
    raise InputError(
        f"--inputs gives {value.name} as {given.dtype}, with values that its type in the graph, "
        f"{'string' if dtype.is_string() else dtype.numpy()}, cannot take. Save it in that type."
    )


def _check_axes(value: ir.Value, array: Any, axes: Mapping[str, Sequence[int]]) -> None:
    for axis, size in zip(value.shape or (), array.shape, strict=False):
        name = "" if isinstance(axis, int) else axis.value or ""
        if name in axes and axes[name][0] != size:
            raise InputError(
                f"--shape makes {name} {axes[name][0]}, but {value.name} is given as "
                f"{list(array.shape)}, where it is {size}. Leave one of the two out."
            )
