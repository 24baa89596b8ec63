"""The form between a graph and a plan: operations on values, with weights not yet read."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.contract.onnx_damage import DamagedWeightsError
from modelkiln.engine.plan import PLAIN, Blocks, Op, Storage

Floats = npt.NDArray[np.float32]

_COMPARED_ROWS = 256


def not_finite(name: str | None) -> DamagedWeightsError:
    return DamagedWeightsError(
        f"The weights {name!r} hold NaN or infinity. Export the model again."
    )


@dataclass(eq=False)
class Value:
    """A line of floats for each token. Fusion may make it a part of a wider value."""

    width: int
    whole: "Value | None" = None
    offset: int = 0
    layer: str = ""  # the decoder layer whose result it is


@dataclass(frozen=True)
class Matrix:
    """Weights [outputs, inputs]. Two with the same `key` are the same stored tensor.

    `read` gives (values,) for floats, or (codes [rows, blocks, bytes], scales [rows, blocks]) as
    MatMulNBits stores them, and after those any zero points [rows, blocks], a byte each.
    """

    key: Hashable
    storage: Storage
    rows: int
    columns: int
    read: Callable[[], tuple[npt.NDArray[Any], ...]] = field(compare=False)
    name: str = field(compare=False)
    blocks: Blocks = PLAIN

    def equals(self, other: "Matrix") -> bool:
        """Whether the two hold the same numbers in the same storage."""
        if replace(self, key=other.key) != other:
            return False
        return all(
            mine[at : at + _COMPARED_ROWS].tobytes() == theirs[at : at + _COMPARED_ROWS].tobytes()
            for mine, theirs in zip(self.read(), other.read(), strict=True)
            for at in range(0, self.rows, _COMPARED_ROWS)
        )


@dataclass(frozen=True)
class Table:
    """Cosines or sines, [positions, pairs]. `read` gives that many of the first rows."""

    key: Hashable
    rows: int
    pairs: int
    read: Callable[[int], Floats] = field(compare=False)
    name: str = field(compare=False)


@dataclass(eq=False)
class Step:
    op: Op  # its kind and settings; views and tensors come later
    out: Value | None = None
    a: Value | None = None
    b: Value | None = None
    c: Value | None = None
    matrices: tuple[Matrix, ...] = ()  # stacked, or for a gated linear interleaved
    biases: tuple[Floats | None, ...] = ()  # one for each matrix of a linear
    norm: Floats | None = None
    shift: Floats | None = None  # makes the norm a LayerNorm
    tables: tuple[Table, ...] = ()  # cosines and sines

    @property
    def inputs(self) -> Iterator[Value]:
        return (value for value in (self.a, self.b, self.c) if value is not None)


@dataclass
class Program:
    steps: list[Step]
    logits: Value
    long_rope_after: int = 0  # as in the plan

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model has positions for."""
        rotary = [table.rows - self.long_rope_after for s in self.steps for table in s.tables]
        learned = [s.matrices[0].rows for s in self.steps if s.op.kind == "position"]
        return min(rotary + learned, default=None)
