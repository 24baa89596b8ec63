"""The dynamic axes of a traced graph, and example inputs at other sizes of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from modelkiln.contract import InputError
from modelkiln.export.tracing.calling import Tensors

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


@dataclass(frozen=True)
class Axes:
    names: dict[str, dict[int, str]]  # of each input or output that has any, by position
    sizes: dict[str, int]  # of each name on an input, in the example

    @classmethod
    def checked(cls, given: DynamicAxes | None, inputs: Tensors, outputs: Tensors) -> "Axes":
        if not isinstance(given, Mapping | None):
            raise InputError(
                "dynamic_axes must be a dict like {'x': {0: 'batch'}}, "
                f"not {type(given).__name__}."
            )
        tensors = inputs | outputs
        names = {key: _named(key, axes, tensors) for key, axes in (given or {}).items()}
        sizes: dict[str, int] = {}
        for key in (key for key in inputs if key in names):
            for axis, name in names[key].items():
                size = inputs[key].shape[axis]
                if sizes.setdefault(name, size) != size:
                    raise InputError(
                        f"The axis {name!r} is {sizes[name]} in one example input and {size} in "
                        f"{key}. Give axes of different sizes different names."
                    )
                if not size:
                    raise InputError(f"Axis {axis} of the example {key} is empty. Give it a row.")
        return cls(names, sizes)

    def describe(self, name: str, inputs: Collection[str]) -> str:
        key, axis = next(
            (key, axis)
            for key in inputs
            for axis, found in self.names.get(key, {}).items()
            if found == name
        )
        return f"{name!r} (axis {axis} of {key})"

    def resized(self, inputs: Tensors, sizes: Mapping[str, int]) -> Tensors:
        """`inputs`, cut or repeated to `sizes`."""
        result = dict(inputs)
        for key in inputs:
            for axis, name in self.names.get(key, {}).items():
                if name in sizes:
                    result[key] = _resized(result[key], axis, sizes[name])
        return result


def _named(key: str, axes: object, tensors: Tensors) -> dict[int, str]:
    if key not in tensors:
        raise InputError(
            f"dynamic_axes names {key!r}, but the inputs and outputs are: {', '.join(tensors)}."
        )
    if isinstance(axes, list | tuple):
        axes = {axis: f"{key}_{axis}" for axis in axes}
    rank = tensors[key].dim()
    if not isinstance(axes, Mapping) or not all(
        type(axis) is int and -rank <= axis < rank and isinstance(name, str) and name
        for axis, name in axes.items()
    ):
        raise InputError(
            f"dynamic_axes gives {key} the axes {axes!r}, but it has {rank}. "
            "Give positions from 0 with their names, like {0: 'batch'}."
        )
    return {axis % rank: name for axis, name in axes.items()}


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Integers only repeat, so that ids and masks stay valid. Each copy of floats is scaled."""
    places = torch.arange(size)
    result = tensor.detach().index_select(axis, places % tensor.shape[axis])
    if result.is_floating_point():
        # Equal rows would hide a graph that mixes them up.
        scale = 1 / (1 + places // tensor.shape[axis] / 8)
        result *= scale.reshape([-1 if at == axis else 1 for at in range(tensor.dim())])
    return result
