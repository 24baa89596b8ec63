"""The steps of a divided graph: calls of the library, and sessions for what lies between."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelkiln.contract.errors import RunnerError
from modelkiln.contract.operator_plan import Plan, Task, first_output, needed, reads

# Opens a serialized model, given the arrays that stand for its external tensors of no location.
Open = Callable[[bytes, Mapping[str, Any]], Any]

_INLINE_BYTES = 1024  # shape inference reads only what is in the graph
_SEPARATE_INITIALIZERS = 4  # the IR version from which they need not be inputs too


@dataclass
class Step:
    name: str  # the library's function, or "onnxruntime"
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: Callable[[list[Any], Any], Sequence[Any]]  # given the inputs, and the run's options
    frees: list[str] = field(default_factory=list)  # the values that no later step reads


class Divided:
    """Turns a plan into steps. `model` is the plan's, with its weights."""

    def __init__(self, model: onnx.ModelProto, plan: Plan, folder: str, open_model: Open) -> None:
        self._plan, self._folder, self._open = plan, folder, open_model
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._declared = {value.name: value.type for value in model.graph.input}
        self._template = onnx.ModelProto(
            ir_version=max(model.ir_version, _SEPARATE_INITIALIZERS),
            opset_import=model.opset_import,
            functions=model.functions,
        )
        # The plan has seen only an outline of the tensors that nodes hold.
        self._whole = {first_output(node): node for node in model.graph.node}
        self._values: dict[str, Any] = {}

    def steps(self) -> tuple[list[Step], dict[str, Any]]:
        """The steps in order, and the constants that they and the graph's outputs need."""
        plan, stages = self._plan, self._plan.stages()
        last = {name: n for n, tasks in enumerate(stages) for t in tasks for name in reads(t.node)}
        last |= dict.fromkeys(plan.outputs, len(stages))
        steps = []
        for number, tasks in enumerate(stages):
            made = [name for task in tasks for name in task.node.output]
            wanted = [name for name in made if last.get(name, number) > number]
            first = tasks[0]
            steps.append(_call(first, plan) if first.operator else self._segment(tasks, wanted))
            used = (*steps[-1].inputs, *steps[-1].outputs)
            steps[-1].frees = [name for name in used if name and last.get(name, number) == number]
        read = [*plan.outputs, *(name for step in steps for name in step.inputs)]
        return steps, {name: self._constant(name) for name in read if name in plan.constants}

    def _constant(self, name: str) -> Any:
        if name not in self._values:
            if (task := self._plan.constants[name]) is None:
                tensor = onnx.TensorProto()
                tensor.CopyFrom(self._stored[name])  # reading external data fills it in
                self._values[name] = np.array(numpy_helper.to_array(tensor, self._folder))
            else:
                step = _call(task, self._plan) if task.operator else self._segment([task], [name])
                inputs = [self._constant(source) if source else None for source in step.inputs]
                self._values.update(zip(step.outputs, step.run(inputs, None), strict=True))
        return self._values[name]

    def _segment(self, tasks: list[Task], outputs: Sequence[str]) -> Step:
        """What prepares a weight is repeated in each segment, where onnxruntime can fold it."""
        constants = self._plan.constants
        preparing = [
            task
            for task in self._plan.tasks
            if task.operator is None and constants.get(first_output(task.node)) is task
        ]
        sources = [name for task in tasks for name in reads(task.node)]
        nodes = [task.node for task in (*needed(preparing, sources), *tasks)]
        made = {name for node in nodes for name in node.output}
        model = onnx.ModelProto()
        model.CopyFrom(self._template)
        graph, inputs, arrays = model.graph, [], {}
        graph.name = "segment"
        graph.node.extend(self._whole[first_output(node)] for node in nodes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for name in dict.fromkeys(n for node in nodes for n in reads(node) if n not in made):
            if name in self._stored:
                graph.initializer.append(self._stored[name])
            elif name not in constants:
                inputs.append(name)
            elif (array := self._constant(name)).nbytes < _INLINE_BYTES:
                graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                graph.initializer.append(_placeholder(name, array))
                arrays[name] = array
        segment = _Segment(model, inputs, arrays, self._open)
        types = [self._type(name) for name in inputs]
        segment.declare(types)
        return Step("onnxruntime", inputs, outputs, segment.run)

    def _type(self, name: str) -> onnx.TypeProto | None:
        """An inner value's shape is left open: what a file says of it is often stale."""
        if name in self._declared:
            return self._declared[name]
        known = self._plan.types.get(name)
        if known is None or known.WhichOneof("value") != "tensor_type":
            return known if known is not None and known.WhichOneof("value") else None
        element = known.tensor_type.elem_type
        return helper.make_tensor_type_proto(element, None) if element else None


class _Segment:
    """Opens at once if its inputs' types are known, and otherwise when its first inputs come."""

    def __init__(
        self, model: onnx.ModelProto, inputs: list[str], arrays: Mapping[str, Any], open_model: Open
    ) -> None:
        # Dropped once open: it holds weights, and refers back to the session that holds this.
        self._unopened: tuple[onnx.ModelProto, Open] | None = model, open_model
        self._inputs, self._arrays = inputs, arrays
        self._types: list[onnx.TypeProto | None] = []
        self._session: Any = None
        self._lock = threading.Lock()

    def declare(self, types: list[onnx.TypeProto | None]) -> None:
        self._types = types
        known = [one for one in types if one is not None]
        if self._unopened is not None and len(known) == len(types):
            model, open_model = self._unopened
            del model.graph.input[:]
            model.graph.input.extend(map(helper.make_value_info, self._inputs, known))
            self._session = open_model(model.SerializeToString(), self._arrays)
            self._unopened = None

    def run(self, inputs: list[Any], options: Any) -> Sequence[Any]:
        if self._session is None:
            with self._lock:
                pairs = zip(self._types, inputs, strict=True)
                self.declare([known or _type_of(value) for known, value in pairs])
        return run_session(
            self._session, None, dict(zip(self._inputs, inputs, strict=True)), options
        )


def run_session(
    session: Any, names: Iterable[str] | None, feed: Mapping[str, Any], options: Any
) -> list[Any]:
    try:
        return list(session.run(names and list(names), dict(feed), options))
    except Exception as error:  # onnxruntime's errors share no other base
        raise RunnerError(f"onnxruntime failed: {str(error).strip()}") from error


def _call(task: Task, plan: Plan) -> Step:
    operator, outputs = task.operator, list(task.node.output)
    assert operator is not None
    name, dtypes = task.label, [plan.dtype(output) for output in outputs]

    def run(inputs: list[Any], _options: Any) -> Sequence[Any]:
        try:
            results = operator(inputs, len(outputs))
        except RunnerError as error:
            raise RunnerError(f"At the node {name}, {error}") from error
        for output, dtype, result in zip(outputs, dtypes, results, strict=True):
            if dtype is not None and result.dtype != dtype:
                raise RunnerError(
                    f"At the node {name}, {operator.name} returned {result.dtype}, but the graph "
                    f"has {output} as {dtype}. Correct the function, or have it decline the node."
                )
        return results

    return Step(operator.name, list(task.node.input), outputs, run)


def _placeholder(name: str, array: Any) -> onnx.TensorProto:
    tensor = onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value="memory")
    return tensor


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
