"""Finding where a linear's input channels can be rescaled without changing the model's results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_damage import DamagedWeightsError
from modelkiln.contract.onnx_weights import Weight, find_weight, input_at
from modelkiln.quantize.sites import Site
from modelkiln.quantize.tensors import not_finite

# For each norm, the inputs that hold its gain and its offset. Its first output is linear in both.
_NORMS = {
    ("", "LayerNormalization"): (1, 2),
    ("", "RMSNormalization"): (1,),
    ("", "SimplifiedLayerNormalization"): (1,),
    ("com.microsoft", "SkipLayerNormalization"): (2, 3),
    ("com.microsoft", "SkipSimplifiedLayerNormalization"): (2,),
}


@dataclass(frozen=True)
class Vector:
    """A stored value for each channel, and the one place that reads it."""

    node: ir.Node
    index: int
    weight: Weight


@dataclass(frozen=True)
class Link:
    """Channels that only `readers` read.

    Dividing a channel of the vectors and of the writer's outputs by a number divides that input of
    the readers by the same.
    """

    readers: list[Site]
    vectors: list[Vector]  # a norm's gain and offset, or the writer's bias
    writer: Site | None = None  # None behind a norm
    stream: Sequence[ir.Value | None] = ()  # the terms of what a norm normalises

    def rescaled(self) -> list[str]:
        """The names of the values whose channels are divided."""
        makers = [vector.node for vector in self.vectors] + (
            [self.writer.node] if self.writer else []
        )
        values = [self.readers[0].node.inputs[0], *(node.outputs[0] for node in makers)]
        return [value.name for value in values if value is not None and value.name]


def find_links(sites: list[Site]) -> Iterator[Link]:
    uses = Counter(site.matrix for site in sites)
    linears = {site.node: site for site in sites if uses[site.matrix] == 1 and _is_plain(site)}
    for value in dict.fromkeys(node.inputs[0] for node in linears):
        if value is None or value.is_graph_output():
            continue
        if not all(use.node in linears and use.idx == 0 for use in value.uses()):
            continue
        readers = [linears[node] for node in value.consumers()]
        if len(widths := {site.matrix.columns for site in readers}) > 1:
            raise DamagedWeightsError(
                f"The linears that read {value.name!r} take {' and '.join(map(str, widths))} "
                "inputs, so the graph cannot run. Export the model again."
            )
        link = (
            _behind_norm(value, readers)
            or _behind_gain(value, readers)
            or _behind_product(value, readers, linears)
        )
        if link is not None:
            yield link


def check_vectors(graph: ir.Graph, sites: list[Site]) -> None:
    """Refuse a norm that is not finite, and NaN in a bias, where an infinity may be a mask."""
    for node in graph.all_nodes():
        for index in _NORMS.get((node.domain, node.op_type), ()):
            weight = find_weight(input_at(node, index))
            if weight is not None and not np.isfinite(weight.read()).all():
                raise not_finite(weight.source.name)
    for site in sites:
        sums = [node for node in site.node.outputs[0].consumers() if node.op_type == "Add"]
        for value in (input_at(site.node, 2), *(value for node in sums for value in node.inputs)):
            if (weight := find_weight(value)) is not None and np.isnan(weight.read()).any():
                raise not_finite(weight.source.name)


def _is_plain(site: Site) -> bool:
    # In float16 a rescaled activation could overflow.
    return (
        site.node.op_type == "MatMul" and site.dtype == ir.DataType.FLOAT and not site.matrix.tied
    )


def _behind_norm(value: ir.Value, readers: list[Site]) -> Link | None:
    node, size = value.producer(), readers[0].matrix.columns
    if node is None or value is not node.outputs[0]:
        return None
    places = _NORMS.get((node.domain, node.op_type), ())
    vectors = [_vector(node, index, size) for index in places if input_at(node, index) is not None]
    if not vectors or None in vectors:
        return None
    return Link(readers, [vector for vector in vectors if vector], stream=node.inputs[:2])


def _behind_gain(value: ir.Value, readers: list[Site]) -> Link | None:
    """The end of a spelled-out norm: a product with a gain, and perhaps a sum with an offset."""
    size = readers[0].matrix.columns
    offsets, node = _with_vector(value.producer(), "Add", size), value.producer()
    if offsets:
        node = _sole_producer(_other_input(offsets[0]))
    if not (gains := _with_vector(node, "Mul", size)):
        return None
    stream = _other_input(gains[0])
    for op_type in ("Div", "Sub"):  # by the deviation, and of the mean
        if stream is not None and (step := stream.producer()) and step.op_type == op_type:
            stream = step.inputs[0]
    return Link(readers, gains + offsets, stream=[stream])


def _behind_product(
    value: ir.Value, readers: list[Site], linears: dict[ir.Node, Site]
) -> Link | None:
    """A linear, with or without a bias, that is one factor of the product `value`."""
    node, size = value.producer(), readers[0].matrix.columns
    if node is None or (node.domain, node.op_type) != ("", "Mul"):
        return None
    for factor in node.inputs:
        step = _sole_producer(factor)
        if biases := _with_vector(step, "Add", size):
            step = _sole_producer(_other_input(biases[0]))
        if step in linears and linears[step].matrix.rows == size:
            return Link(readers, biases, linears[step])
    return None


def _with_vector(node: ir.Node | None, op_type: str, size: int) -> list[Vector]:
    """The one stored operand of a binary operator, or nothing."""
    if node is None or (node.domain, node.op_type) != ("", op_type):
        return []
    return [vector for index in (0, 1) if (vector := _vector(node, index, size))][:1]


def _other_input(vector: Vector) -> ir.Value | None:
    return vector.node.inputs[1 - vector.index]


def _sole_producer(value: ir.Value | None) -> ir.Node | None:
    """The node that makes `value`, if it has only one reader."""
    if value is None or value.is_graph_output() or len(value.uses()) != 1:
        return None
    return value.producer()


def _vector(node: ir.Node, index: int, size: int) -> Vector | None:
    weight = find_weight(node.inputs[index])
    if weight is None or weight.shape != (size,) or weight.source.is_graph_input():
        return None
    return Vector(node, index, weight)
