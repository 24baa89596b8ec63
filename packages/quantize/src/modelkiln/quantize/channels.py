"""Finding where a linear's input channels can be rescaled without changing the model's results."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import Weight, find_weight
from modelkiln.quantize.blocks import not_finite
from modelkiln.quantize.sites import Site, input_at

# For each norm, the inputs that hold its gain and its offset. Its first output is linear in both.
_NORMS = {
    ("", "LayerNormalization"): (1, 2),
    ("", "RMSNormalization"): (1,),
    ("", "SimplifiedLayerNormalization"): (1,),
    ("com.microsoft", "SkipLayerNormalization"): (2, 3),
    ("com.microsoft", "SkipSimplifiedLayerNormalization"): (2,),
}
_VALUE, _PAST_VALUE, _PRESENT_VALUE = 2, 4, 2  # among GroupQueryAttention's inputs and outputs


@dataclass(frozen=True)
class Vector:
    """A stored value for each channel, and the one place that reads it."""

    node: ir.Node
    index: int
    weight: Weight


@dataclass(frozen=True)
class Link:
    """Channels that only `readers` read.

    Dividing channel c of the vectors and of the writer's outputs by a number divides the readers'
    columns j with `channels[j] == c` by the same.
    """

    readers: list[Site]
    channels: npt.NDArray[np.int64]
    vectors: list[Vector]  # a norm's gain and offset, or the writer's bias
    writer: Site | None = None  # None behind a norm


def find_links(sites: list[Site]) -> Iterator[Link]:
    uses = Counter(site.matrix for site in sites)
    linears = {site.node: site for site in sites if uses[site.matrix] == 1 and _is_plain(site)}
    for value in dict.fromkeys(node.inputs[0] for node in linears):
        if value is None or value.is_graph_output():
            continue
        if not all(use.node in linears and use.idx == 0 for use in value.uses()):
            continue
        readers = [linears[node] for node in value.consumers()]
        link = _behind_norm(value, readers) or _behind_linear(value, readers, linears)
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
    return site.node.op_type == "MatMul" and site.dtype == ir.DataType.FLOAT


def _behind_norm(value: ir.Value, readers: list[Site]) -> Link | None:
    node, size = value.producer(), readers[0].matrix.columns
    if node is None or value is not node.outputs[0]:
        return None
    places = _NORMS.get((node.domain, node.op_type), ())
    vectors = [_vector(node, index, size) for index in places if input_at(node, index) is not None]
    if not vectors or None in vectors:
        return None
    return Link(readers, np.arange(size), [vector for vector in vectors if vector])


def _behind_linear(
    value: ir.Value, readers: list[Site], linears: dict[ir.Node, Site]
) -> Link | None:
    """A linear that reaches `value` as one factor of a product, or as attention's values."""
    node, size = value.producer(), readers[0].matrix.columns
    if node is None:
        return None
    channels = np.arange(size)
    if (node.domain, node.op_type) == ("", "Mul"):
        candidates = list(node.inputs)
    elif _mixes_values(node) and value is node.outputs[0]:
        candidates = [input_at(node, _VALUE)]
        heads, kv_heads = (node.attributes[name].as_int() for name in ("num_heads", "kv_num_heads"))
        head, place = np.divmod(channels, size // heads)
        channels = head // (heads // kv_heads) * (size // heads) + place
    else:
        return None
    width = int(channels.max()) + 1
    for candidate in candidates:
        step, biases = _sole_producer(candidate), []
        if step is not None and (step.domain, step.op_type) == ("", "Add"):
            biases = [vector for index in (0, 1) if (vector := _vector(step, index, width))]
            step = _sole_producer(step.inputs[1 - biases[0].index]) if biases else None
        if step in linears and linears[step].matrix.rows == width:
            return Link(readers, channels, biases, linears[step])
    return None


def _mixes_values(node: ir.Node) -> bool:
    """Whether `node` is attention whose cached values go nowhere but back to itself."""
    if (node.domain, node.op_type) != ("com.microsoft", "GroupQueryAttention"):
        return False
    past = input_at(node, _PAST_VALUE)
    return (
        not any(output.uses() for output in node.outputs[_PRESENT_VALUE:][:1])
        and (past is None or (past.is_graph_input() and len(past.uses()) == 1))
        and node.attributes.get_string("v_quant_type", "NONE") == "NONE"
    )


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
