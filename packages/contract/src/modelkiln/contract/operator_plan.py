"""Dividing a graph between an operator library and onnxruntime (the `onnx` extra)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, helper

from modelkiln.contract.operator_library import DTYPES, Operator, OperatorLibrary, function_name
from modelkiln.contract.operator_patterns import Matcher

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout", "BiasDropout")
_PLAIN = ("FLOAT", "INT", "STRING", "TENSOR", "FLOATS", "INTS", "STRINGS")


@dataclass(frozen=True)
class Placed:
    """Where one node of the graph runs."""

    node: str  # its name, or else its first output's
    operator: str
    function: str | None = None  # of the library; None is onnxruntime
    reason: str | None = None  # why not in the library, though that has a function for it


@dataclass(frozen=True)
class Task:
    node: NodeProto
    operator: Operator | None = None  # None is onnxruntime
    label: str = ""


def first_output(node: NodeProto) -> str:
    """It identifies the node, as a name may not. An optional output that is left out is ""."""
    return str(next(filter(None, node.output), ""))


def label(node: NodeProto) -> str:
    return node.name or first_output(node) or node.op_type


def operator_name(node: NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else str(node.op_type)


def nested_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """The nodes of the node's subgraphs, at any depth."""
    for graph in _subgraphs(node):
        for inner in graph.node:
            yield inner
            yield from nested_nodes(inner)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        own = {value.name for value in graph.input} | {t.name for t in graph.initializer}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return names


class Plan:
    """`model` is topologically sorted and has had its shapes inferred. Its weights are not read."""

    def __init__(self, model: onnx.ModelProto, library: OperatorLibrary) -> None:
        graph = model.graph
        self.types = {v.name: v.type for v in (*graph.value_info, *graph.output, *graph.input)}
        for tensor in graph.initializer:
            self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.outputs: list[str] = [value.name for value in graph.output]
        # The values that do not depend on the graph's inputs, and what computes each.
        self.constants: dict[str, Task | None] = {t.name: None for t in graph.initializer}
        self._library = library
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._covered: dict[str, str] = {}  # a fused node's first output, and the function

        nodes = list(graph.node)
        readers = Counter([*self.outputs, *(name for node in nodes for name in reads(node))])
        self._matcher = Matcher(graph, readers, self._shape)
        decided = [self._decide(node) for node in nodes]
        self.tasks = needed([task for task, _ in decided], self.outputs)
        self.placement = list(self._placement(nodes, decided))

    def stages(self) -> list[list[Task]]:
        """The work of a run: library calls one by one, and the fewest segments between them.

        Each node goes to the earliest round that its inputs allow. A round is the library's
        nodes and then one segment, so only a path through the library starts another segment.
        """
        ready: dict[str, int] = {}  # even: by the library in that round; odd: by its segment
        turns: dict[int, list[Task]] = defaultdict(list)
        for task in self.tasks:
            if all(name in self.constants for name in task.node.output if name):
                continue
            turn = max((ready.get(name, 0) for name in reads(task.node)), default=0)
            turn += turn % 2 != (task.operator is None)
            turns[turn].append(task)
            ready |= dict.fromkeys(task.node.output, turn)
        stages: list[list[Task]] = []
        for turn, tasks in sorted(turns.items()):
            stages += [tasks] if turn % 2 else [[task] for task in tasks]
        return stages

    def _decide(self, node: NodeProto) -> tuple[Task, str | None]:
        """What takes the node's place, and the library's reason if it declines."""
        fused, reason = self._matcher.fuse(node), None
        for offer in (fused.node, node) if fused else (node,):
            if not self._library.has(_function(offer)):
                continue
            if isinstance(bound := self._bind(offer), str):
                reason = bound
                continue
            if fused and offer is fused.node:
                self._covered |= {part.output[0]: bound.name for part in fused.covers}
            return self._task(offer, bound, label(node)), None
        return self._task(node, None), reason

    def _task(self, node: NodeProto, operator: Operator | None, name: str = "") -> Task:
        task, sources = Task(node, operator, name), reads(node)
        random = any(n.op_type.startswith(_RANDOM) for n in (node, *nested_nodes(node)))
        fixed = bool(sources) and not random and all(name in self.constants for name in sources)
        if fixed or (operator_name(node) == "Constant"):
            self.constants |= dict.fromkeys(filter(None, node.output), task)
        return task

    def _bind(self, node: NodeProto) -> Operator | str:
        for name in (*node.input, *node.output):
            if (dtype := self.dtype(name)) not in (None, *DTYPES):
                return f"{name} is {dtype}, which a library cannot be given"
        attributes: dict[str, Any] = {}
        for attribute in node.attribute:
            if (value := _attribute(attribute)) is None:
                return f"a library cannot be given its attribute {attribute.name}"
            attributes[attribute.name] = value
        attributes |= {"_opset": self._opsets.get(node.domain, 1), "_outputs": len(node.output)}
        inputs = [
            {"dtype": self.dtype(n), "shape": self._shape(n), "constant": n in self.constants}
            if n
            else None
            for n in node.input
        ]
        return self._library.bind(_function(node), inputs, attributes)

    def dtype(self, name: str) -> str | None:
        """As NumPy names it. None if the graph does not tell."""
        if (known := self.types.get(name)) is None or not (kind := known.WhichOneof("value")):
            return None
        if kind != "tensor_type":
            return f"a {kind.removesuffix('_type')}"
        if (element := known.tensor_type.elem_type) == onnx.TensorProto.STRING:
            return "string"
        return helper.tensor_dtype_to_np_dtype(element).name if element else None

    def _shape(self, name: str) -> list[int] | None:
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        axes = self.types[name].tensor_type.shape.dim
        return [axis.dim_value if axis.HasField("dim_value") else -1 for axis in axes]

    def _placement(
        self, nodes: list[NodeProto], decided: list[tuple[Task, str | None]]
    ) -> Iterator[Placed]:
        kept = {id(task) for task in self.tasks}
        for node, (task, reason) in zip(nodes, decided, strict=True):
            name, operator = label(node), operator_name(node)
            if id(task) in kept:
                function = task.operator.name if task.operator else None
                yield Placed(name, operator, function, reason)
            elif first_output(node) in self._covered:
                yield Placed(name, operator, self._covered[first_output(node)])
            for inner in nested_nodes(node):
                reason = "it is in a subgraph" if self._library.has(_function(inner)) else None
                yield Placed(label(inner), operator_name(inner), None, reason)


def needed(tasks: list[Task], outputs: Iterable[str]) -> list[Task]:
    wanted, kept = set(outputs), []
    for task in reversed(tasks):
        if wanted.intersection(task.node.output):
            kept.append(task)
            wanted.update(reads(task.node))
    return kept[::-1]


def _function(node: NodeProto) -> str:
    return function_name(node.domain, node.op_type)


def _subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _attribute(attribute: AttributeProto) -> Any:
    """None for a kind that tvm-ffi has no form of."""
    if AttributeProto.AttributeType.Name(attribute.type) not in _PLAIN:
        return None
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        array = None if value.external_data else onnx.numpy_helper.to_array(value)
        return array if array is not None and array.dtype.name in DTYPES else None
    if attribute.type == AttributeProto.STRINGS:
        return [_text(item) for item in value]
    return _text(value) if attribute.type == AttributeProto.STRING else value


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
