"""Adding to a graph under fresh names, and removing what that leaves unused."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._released: list[ir.Value | None] = []
        self._dead: dict[ir.Graph, set[ir.Node]] = {}
        self._counts: dict[str, int] = {}  # the last number that was put after each name
        self._names: set[str | None] = set()
        for graph in model.graphs():
            self._names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._names.update([node.name], (value.name for value in node.outputs))

    def store(self, name: str, tensor: ir.TensorProtocol | npt.NDArray[Any]) -> ir.Value:
        """A new initializer of the main graph, which every subgraph can read."""
        held = ir.Tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
        held.name = self._fresh(name)
        shape, kind = ir.Shape(held.shape.numpy()), ir.TensorType(held.dtype)
        value = ir.Value(name=held.name, shape=shape, type=kind, const_value=held)
        self.model.graph.register_initializer(value)
        return value

    def store_together(
        self,
        compute: Callable[[], Sequence[npt.NDArray[Any]]],
        tensors: Iterable[tuple[str, ir.DataType, Sequence[int]]],
    ) -> list[ir.Value]:
        """Initializers that one call gives as they are saved. Each waits here for its turn."""
        waiting: dict[int, npt.NDArray[Any]] = {}

        def lazy(index: int, name: str, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
            def take() -> ir.Tensor[Any]:
                if index not in waiting:
                    waiting.update(enumerate(compute()))
                return ir.Tensor(waiting.pop(index))

            return self.store(name, ir.LazyTensor(take, dtype, ir.Shape(shape)))

        return [lazy(index, *tensor) for index, tensor in enumerate(tensors)]

    def add(
        self,
        before: ir.Node,
        operator: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Value:
        """Insert a node with one output. `operator` is a type, or `domain::type`."""
        return self.add_several(before, operator, inputs, 1, attributes)[0]

    def add_several(
        self,
        before: ir.Node,
        operator: str,
        inputs: Sequence[ir.Value | None],
        outputs: int,
        attributes: Mapping[str, Any] | None = None,
    ) -> list[ir.Value]:
        domain, _, op_type = operator.rpartition("::")
        name = self._fresh(f"{before.name or before.outputs[0].name}/{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name, num_outputs=outputs)
        for value in node.outputs:
            value.name = self._fresh(f"{name}/output")
        assert before.graph is not None
        before.graph.insert_before(before, node)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        return list(node.outputs)

    def cast_output(self, graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
        """Put a Cast of the output `value` in its place, and under its name."""
        name = value.name or ""
        value.name = self._fresh(f"{name}/fp{16 if dtype == ir.DataType.FLOAT else 32}")
        result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        attributes, node_name = {"to": int(dtype)}, self._fresh(f"{name}/Cast")
        graph.append(ir.node("Cast", [value], attributes, outputs=[result], name=node_name))
        _replace_output(graph, value, result)

    def set_input(self, node: ir.Node, index: int, value: ir.Value) -> None:
        self._released.append(node.inputs[index])
        node.replace_input_with(index, value)

    def replace(self, node: ir.Node, *results: ir.Value) -> None:
        """Remove `node`, and give its outputs' names and readers to `results`."""
        self.supersede(node, *results)
        self._remove_dead()

    def supersede(self, node: ir.Node, *results: ir.Value) -> None:
        """As `replace`, but the node stays in its graph, cut off, until `sweep`."""
        graph = node.graph
        assert graph is not None
        for old, result in zip(node.outputs, results, strict=False):
            result.name, result.type, result.shape = old.name, old.type, old.shape
            _replace_output(graph, old, result)
            ir.convenience.replace_all_uses_with(old, result)
        self._cut_off(graph, node)

    def sweep(self) -> None:
        """Remove the replaced weights, and the nodes that only prepared them."""
        while self._released:
            value = self._released.pop()
            if value is None or value.uses() or value.is_graph_output() or value.is_graph_input():
                continue
            if (node := value.producer()) is not None:
                if node.graph is not None:
                    self._cut_off(node.graph, node)
            elif value.is_initializer() and value.graph is not None and value.name:
                del value.graph.initializers[value.name]
        self._remove_dead()

    def _cut_off(self, graph: ir.Graph, node: ir.Node) -> None:
        self._released += node.inputs
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        self._dead.setdefault(graph, set()).add(node)

    def _remove_dead(self) -> None:
        """Together, as each call of `remove` reads all of the graph's outputs: two a layer."""
        while self._dead:
            graph, nodes = self._dead.popitem()
            graph.remove(nodes, safe=True)

    def _fresh(self, wanted: str) -> str:
        name, count = wanted, self._counts.get(wanted, 1)
        while name in self._names:
            count += 1
            name = f"{wanted}_{count}"
        self._names.add(name)
        self._counts[wanted] = count
        return name


def _replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    for index, output in enumerate(graph.outputs) if old.is_graph_output() else ():
        if output is old:
            graph.outputs[index] = new
