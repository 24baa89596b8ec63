"""A graph under construction, whose weights come from a checkpoint."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import read_tensor
from modelkiln.export.tensors import Tensors

MICROSOFT = "com.microsoft"
FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

# Fixed, and not the installed onnx's newest, so that onnxruntime 1.24 loads the result.
IR_VERSION, OPSET = 10, 21
_OPSETS = {"onnxruntime": {"": OPSET, MICROSOFT: 1}, "standard": {"": OPSET}}


class Builder:
    """Several may share one `Tensors`; whoever made that calls its `refuse_unused` at the end."""

    def __init__(self, name: str, tensors: Tensors, dialect: str = "onnxruntime") -> None:
        self.tensors = tensors
        self.dialect = dialect
        self.fused = MICROSOFT in _OPSETS[dialect]  # whether onnxruntime's operators may be used
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS[dialect]), name=name)
        self._shared: dict[str, ir.Value] = {}
        self._names: Counter[str] = Counter()

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(
        self, name: str, value: ir.Value, shape: Sequence[int | str], dtype: ir.DataType = FLOAT
    ) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
        self._graph.outputs.append(value)

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(
            name=self._unique(tensor.name or "constant"),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self._graph.register_initializer(value)
        return value

    def computed(
        self,
        name: str,
        dtype: ir.DataType,
        shape: Sequence[int],
        compute: Callable[[], npt.NDArray[Any]],
    ) -> ir.Value:
        """An initializer that is in memory only while it is being saved."""
        return self.initializer(
            ir.LazyTensor(
                lambda: ir.Tensor(np.ascontiguousarray(compute()), dtype, name=name),
                dtype,
                ir.Shape(shape),
                name=name,
            )
        )

    def integers(self, name: str, values: int | Sequence[int]) -> ir.Value:
        return self.initializer(ir.Tensor(np.array(values, np.int64), name=name))

    def constant(self, values: int | Sequence[int]) -> ir.Value:
        """An int64 shape, axis or count, which all who ask for it share."""
        name = f"int64/{np.array(values).tolist()}".replace(" ", "")
        return self.once(name, lambda: self.integers(name, values))

    def scalar(self, value: float) -> ir.Value:
        """An fp32 number, which all who ask for it share."""
        name = f"float/{np.float32(value)!s}"
        tensor = ir.Tensor(np.array(value, np.float32), name=name)
        return self.once(name, lambda: self.initializer(tensor))

    def once(self, key: str, make: Callable[[], ir.Value]) -> ir.Value:
        """The value that `make` gave when `key` was first asked for."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def weight(self, name: str, *shape: int, rows: range | None = None) -> ir.Value:
        """The checkpoint's tensor `name`, or `rows` of it, as fp32. It is stored once, as it is."""
        tensor = self.tensors.take(name, shape, rows)
        tensor.name = key = _part_name(name, rows)
        return self.once(key, lambda: self._widened(self.initializer(tensor)))

    def transposed_weight(self, name: str, *shape: int, rows: range | None = None) -> ir.Value:
        """Like `weight`, for a matrix that the checkpoint holds as the transpose of `shape`."""
        tensor, kept = self.tensors.take(name, shape[::-1]), rows or range(shape[0])
        return self._widened(
            self.computed(
                _part_name(name, rows),
                tensor.dtype,
                (len(kept), shape[1]),
                lambda: read_tensor(tensor).T[kept.start : kept.stop],
            )
        )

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
        name = self._unique(f"{scope}/{op_type}")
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

    def reshape(self, scope: str, x: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", scope, x, self.constant(shape))

    def unsqueeze(self, scope: str, x: ir.Value, *axes: int) -> ir.Value:
        return self.op("Unsqueeze", scope, x, self.constant(axes))

    def finish(self) -> ir.Model:
        return ir.Model(self._graph, ir_version=IR_VERSION, producer_name="modelkiln")

    def _widened(self, value: ir.Value) -> ir.Value:
        if value.dtype == FLOAT:
            return value
        return self.op("Cast", value.name or "", value, to=int(FLOAT))

    def _unique(self, name: str) -> str:
        earlier = self._names[name]
        self._names[name] += 1
        return f"{name}_{earlier}" if earlier else name


def _part_name(name: str, rows: range | None) -> str:
    return name if rows is None else f"{name}[{rows.start}:{rows.stop}]"
