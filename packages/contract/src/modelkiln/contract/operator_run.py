"""Running the steps of a divided graph, with the checks that onnxruntime makes of a whole one."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.contract.errors import InputError
from modelkiln.contract.onnx_feeds import Port, port_of, takes
from modelkiln.contract.operator_steps import Step


class DividedRun:
    """`inferred` is `graph` after shape inference. `name` stands for it in messages."""

    def __init__(
        self,
        name: str,
        graph: ir.Graph,
        inferred: onnx.GraphProto,
        steps: list[Step],
        constants: dict[str, Any],
    ) -> None:
        self._name, self._steps, self._constants = name, steps, constants
        self.segments = sum(step.name == "onnxruntime" for step in steps)
        # Copies, which hold none of the graph.
        self._inputs = {
            value.name or "": ir.Value(name=value.name, type=value.type, shape=value.shape)
            for value in graph.inputs
            if not value.is_initializer()
        }
        self._outputs = [
            port_of(ir.serde.deserialize_value_info_proto(value, None)) for value in inferred.output
        ]

    def get_inputs(self) -> list[Port]:
        return [port_of(value) for value in self._inputs.values()]

    def get_outputs(self) -> list[Port]:
        return self._outputs

    def run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: Any,
        seconds: dict[str, float] | None,
    ) -> list[Any]:
        known = [port.name for port in self._outputs]
        self._check(feed, [name for name in names or () if name not in known])
        values = {"": None, **self._constants, **feed}
        for step in self._steps:
            start = time.perf_counter()
            results = step.run([values[name] for name in step.inputs], run_options)
            values.update(pair for pair in zip(step.outputs, results, strict=True) if pair[0])
            for name in step.frees:
                values.pop(name, None)
            if seconds is not None:
                seconds[step.name] = seconds.get(step.name, 0) + time.perf_counter() - start
        return [values[name] for name in names or known]

    def _check(self, feed: Mapping[str, Any], unknown_outputs: list[str]) -> None:
        if unknown_outputs:
            raise InputError(f"{self._name} has no output {unknown_outputs[0]!r}.")
        if feed.keys() != self._inputs.keys():
            raise InputError(f"{self._name} takes {list(self._inputs)}, but got {list(feed)}.")
        for name, value in self._inputs.items():
            array, dtype = feed[name], value.dtype
            if not isinstance(value.type, ir.TensorType) or dtype in (None, ir.DataType.STRING):
                continue
            if not takes(value, array) or array.dtype != value.type.dtype.numpy():
                port = port_of(value)
                raise InputError(
                    f"The input {name} must be {port.type} {port.shape}, "
                    f"but is {array.dtype} {list(array.shape)}."
                )
