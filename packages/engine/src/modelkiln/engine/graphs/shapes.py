"""The range of input shapes that TensorRT compiles a graph for, when it is no decoder."""

import re

import onnx_ir as ir

from modelkiln.contract.errors import LimitError
from modelkiln.contract.onnx_feeds import Feed
from modelkiln.contract.providers import Shapes
from modelkiln.engine.limits import Limits


def open_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Those that need a range. With one too many, TensorRT would compile again at every load."""
    return [
        value
        for value in graph.inputs
        if value.uses() and not value.is_initializer() and not _is_fixed(value)
    ]


def graph_shapes(graph: ir.Graph, limits: Limits) -> Shapes | None:
    """None if an open axis is neither the batch nor the tokens, so that no limit bounds it."""
    tokens, shapes = limits.max_input_len, {}
    for value in open_inputs(graph):
        # The option that lists the shapes has no way to quote a name.
        if value.shape is None or re.search("[:,]", value.name or ""):
            return None
        ranges = []
        for axis, size in enumerate(value.shape):
            if isinstance(size, int):
                ranges.append((size, size, size))
            elif re.search("seq|token", size.value or "", re.IGNORECASE):
                ranges.append((1, max(tokens // 2, 1), tokens))
            elif axis == 0:
                ranges.append((1, 1, limits.max_batch_size))
            else:
                return None
        shapes[value.name or ""] = [list(shape) for shape in zip(*ranges, strict=True)]
    return shapes


def check_within(feed: Feed, shapes: Shapes) -> None:
    for name, (least, _, most) in shapes.items():
        sizes = zip(least, feed[name].shape, most, strict=False)
        if not all(low <= size <= high for low, size, high in sizes):
            raise LimitError(
                f"{name} is {list(feed[name].shape)}, but the engine is built for {least} to "
                f"{most}. Build it with a higher --max-batch-size or --max-input-len."
            )


def _is_fixed(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()
