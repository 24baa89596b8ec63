"""A graph under construction, whose weights come from a checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.export.tensors import Tensors

MICROSOFT = "com.microsoft"
FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

# Fixed, and not the installed onnx's newest, so that onnxruntime 1.24 loads the result.
_IR_VERSION = 10
_OPSETS = {"": 21, MICROSOFT: 1}


class Builder:
    def __init__(self, name: str, tensors: Tensors) -> None:
        self.tensors = tensors
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name=name)
        self._weights: dict[str, ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: ir.Value, shape: Sequence[int | str]) -> None:
        value.name, value.dtype, value.shape = name, FLOAT, ir.Shape(shape)
        self._graph.outputs.append(value)

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(
            name=tensor.name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self._graph.register_initializer(value)
        return value

    def integers(self, name: str, values: int | Sequence[int]) -> ir.Value:
        return self.initializer(ir.Tensor(np.array(values, np.int64), name=name))

    def weight(self, name: str, *shape: int) -> ir.Value:
        """The checkpoint's tensor `name` as fp32. It is stored once, and in its own type."""
        if name not in self._weights:
            value = self.initializer(self.tensors.take(name, shape))
            if value.dtype != FLOAT:
                value = self.op("Cast", name, value, to=int(FLOAT))
            self._weights[name] = value
        return self._weights[name]

    def node(
        self,
        op_type: str,
        scope: str,
        *inputs: ir.Value | None,
        outputs: Sequence[str] = ("output",),
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        """Add the node `scope/op_type`. An empty name in `outputs` skips an optional output."""
        name = f"{scope}/{op_type}"
        node = ir.node(
            op_type,
            inputs,
            attributes,
            domain=domain,
            outputs=[ir.Value(name=output and f"{name}/{output}") for output in outputs],
            name=name,
        )
        self._graph.append(node)
        return node

    def op(self, op_type: str, scope: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """The result of a node with one output."""
        return self.node(op_type, scope, *inputs, **attributes).outputs[0]

    def finish(self) -> ir.Model:
        self.tensors.refuse_unused()
        return ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="modelkiln")
