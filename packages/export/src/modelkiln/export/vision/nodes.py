"""A short way to write a run of nodes, with numbers as operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.export.graph.builder import Builder

Operand = ir.Value | int | float | Sequence[int] | npt.NDArray[Any]


@dataclass(frozen=True)
class Nodes:
    """Adds nodes under one scope. Whole numbers become int64, and a float fp32."""

    graph: Builder
    scope: str

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.graph.op(op_type, self.scope, *map(self.value, operands), **attributes)

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.graph.initializer(ir.Tensor(operand, name=f"{self.scope}/table"))
        if isinstance(operand, float):
            return self.graph.scalar(operand)
        return self.graph.constant(operand)
