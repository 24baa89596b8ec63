"""Replacing one node by several, in the main graph, a subgraph or a function."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import all_graphs, read_tensor


class CannotFix(Exception):
    """A rewrite does not apply. The message says why, as a clause."""


def describe(node: ir.Node) -> str:
    return f"{node.op_type} {node.name!r}"


def operator_of(node: ir.Node) -> str:
    """The node's type, after `domain::` unless it is a standard one."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant node."""
    node = value.producer()
    if node is not None and (node.op_type != "Constant" or "sparse_value" in node.attributes):
        return None
    return ir.convenience.get_const_tensor(value)


def known_integers(value: ir.Value | None) -> list[int] | None:
    """The values of a constant that no caller can replace."""
    tensor = None if value is None or value.is_graph_input() else stored_tensor(value)
    return None if tensor is None else [int(item) for item in read_tensor(tensor).flat]


def integer_attribute(node: ir.Node, name: str, default: int) -> int:
    attribute = node.attributes.get(name)
    if attribute is not None and attribute.is_ref():
        raise CannotFix(f"its {name} is an attribute of the function around it")
    return default if attribute is None else attribute.as_int()


class Names:
    """Hands out names that the model does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        self._counts: dict[str, int] = {}
        for graph in all_graphs(model):
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update([node.name], (value.name for value in node.outputs))

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


class Rewrite:
    """New nodes for the place of `old`. They go in the graph at once, and `undo` takes them out."""

    def __init__(self, old: ir.Node, names: Names, opset: int) -> None:
        assert old.graph is not None
        self.old, self.opset = old, opset
        self._graph, self._names = old.graph, names
        self._added: list[ir.Node] = []

    def node(
        self,
        operator: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        outputs: int = 1,
    ) -> ir.Node:
        domain, _, op_type = operator.rpartition("::")
        name = self._names.fresh(f"{self.old.name}/{op_type}")
        results = [ir.Value(name=self._names.fresh(f"{name}/output")) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name, outputs=results)
        self._graph.insert_before(self.old, node)
        self._added.append(node)
        return node

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(operator, inputs, attributes).outputs[0]

    def constant(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        return self.op("Constant", value=ir.Tensor(np.array(values, dtype)))

    def slice(self, value: ir.Value, start: int, end: int, axis: int = 0) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", value, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", value, *(self.constant([bound]) for bound in (start, end, axis)))

    def finish(self, results: Sequence[ir.Value]) -> None:
        """Remove the old node. `results` take over its outputs' names, types and readers."""
        inputs = self.old.inputs
        for old, new in zip(self.old.outputs, results, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            new.doc_string = old.doc_string
            replace_output(self._graph, old, new)
            ir.convenience.replace_all_uses_with(old, new)
        last = results[0].producer()
        assert last is not None
        last.name = self.old.name
        last.metadata_props.update(self.old.metadata_props)
        self._graph.remove(self.old, safe=True)
        remove_unused(inputs)

    def undo(self) -> None:
        for node in reversed(self._added):
            self._graph.remove(node, safe=True)


def replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output():
        for index in [index for index, output in enumerate(graph.outputs) if output is old]:
            graph.outputs[index] = new


def remove_unused(values: Iterable[ir.Value | None]) -> None:
    """Remove those of `values` that nothing reads any longer, and what only they needed."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or value.uses() or value.is_graph_output():
            continue
        node, graph = value.producer(), value.graph
        if node is not None and node.graph is not None and len(node.outputs) == 1:
            if node.op_type not in ("If", "Loop", "Scan"):
                pending += node.inputs
                node.graph.remove(node, safe=True)
        elif value.is_initializer() and graph is not None and value.name:
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[value.name]
