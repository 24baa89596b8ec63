"""Keeping onnxslim's clean-up linear in a graph that has an input for every weight.

It looks for each input in a list of all used tensors, by a slow comparison, ten times a run.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnxslim.third_party.onnx_graphsurgeon import Graph

_METHOD = "_get_used_node_ids"  # gives them, and that list


class _Indexed(list[Any]):
    """Equal tensors have equal names, so only those are compared."""

    def __init__(self, tensors: list[Any]) -> None:
        super().__init__(tensors)
        self._named = defaultdict(list)
        for tensor in tensors:
            self._named[tensor.name].append(tensor)

    def __contains__(self, tensor: Any) -> bool:
        return tensor in self._named.get(tensor.name, ())


@contextmanager
def indexed_lookup() -> Iterator[None]:
    """Changes no result. A release of onnxslim that has no such list is left as it is."""
    if (original := getattr(Graph, _METHOD, None)) is None:
        yield
        return

    def indexed(graph: Any) -> Any:
        match found := original(graph):
            case (nodes, list(tensors)):
                return nodes, _Indexed(tensors)
        return found

    setattr(Graph, _METHOD, indexed)
    try:
        yield
    finally:
        setattr(Graph, _METHOD, original)
