"""Where each linear of the checkpoint went in an engine, and what was folded into it on the way."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.contract.errors import UnsupportedError
from modelkiln.engine.lowering.program import Floats
from modelkiln.engine.plan import PANEL, Op, Plan, Tensor
from modelkiln.engine.unpacking import read_rows

_SLAB_ROWS = 1024

# What `find_targets` raises where the folds, or a linear's modules, do not fit the plan.
MISFITS = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Target:
    """Some or all of a module's outputs. The engine holds `W * inputs / outputs[:, None]`."""

    op: int
    weight: Tensor
    part: slice  # of the module's outputs
    rows: npt.NDArray[np.intp]  # where each of those is in `weight`
    inputs: Floats
    outputs: Floats

    def slabs(self, weights: memoryview) -> Iterator[tuple[slice, Floats]]:
        """Runs of the module's outputs, each with its rows of W as the engine has rounded them."""
        for first in range(0, len(self.rows), _SLAB_ROWS):
            own = slice(first, first + _SLAB_ROWS)
            held = read_rows(self.weight, weights, self.rows[own])
            start = self.part.start + first
            yield slice(start, start + len(held)), held * self.outputs[own, None] / self.inputs


def find_targets(plan: Plan, folds: Mapping[str, Any]) -> dict[str, list[Target]]:
    """Each linear module's parts, in the order of its outputs."""
    found: defaultdict[str, list[Target]] = defaultdict(list)
    for index, op in enumerate(plan.ops):
        if op.kind != "linear" or op.weight is None:
            continue
        for module, part, rows in _placed(op, op.weight.rows):
            names = (f"{module}[{part.start}:{part.stop}]", module)
            inputs = _folded(folds, "inputs", names, op.weight.columns)
            outputs = _folded(folds, "outputs", names, len(rows))
            found[module].append(Target(index, op.weight, part, rows, inputs, outputs))
    for module, targets in found.items():
        targets.sort(key=lambda target: target.part.start)
        parts = [slice(0, 0), *(target.part for target in targets)]
        if any(before.stop != after.start for before, after in pairwise(parts)):
            raise UnsupportedError(
                f"Adapters cannot be matched to this graph, as it does not use each output of "
                f"{module} once. Make it with `modelkiln export`, or build without --max-lora-rank."
            )
    return dict(found)


def _placed(op: Op, height: int) -> Iterator[tuple[str, slice, npt.NDArray[np.intp]]]:
    """Matrices are stacked, or in a gated linear take half a panel each in turn."""
    above, half = 0, PANEL // 2
    edges = zip(op.modules, op.module_rows[::2], op.module_rows[1::2], strict=True)
    for place, (module, start, end) in enumerate(edges):
        if not 0 <= start < end <= start + height:
            raise ValueError(f"{module} cannot have the outputs {start} to {end}")
        own = np.arange(end - start)
        rows = own // half * PANEL + place * half + own % half if op.gated else above + own
        if rows[-1] >= height:
            raise ValueError(f"{module} lies outside its matrix")
        yield module, slice(start, end), rows
        above += len(own)


def _folded(folds: Mapping[str, Any], side: str, names: tuple[str, ...], size: int) -> Floats:
    number = next((folds[side][name] for name in names if name in folds[side]), None)
    if number is None:
        return np.ones(size, np.float32)
    scales = np.frombuffer(base64.b64decode(folds["scales"][number]), "<f2").astype(np.float32)
    if len(scales) != size or not (np.isfinite(scales).all() and scales.all()):
        raise ValueError(f"the {side} of {names[-1]} need {size} scales that are not zero")
    return scales
