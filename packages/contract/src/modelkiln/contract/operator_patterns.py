"""Groups of nodes that a library is offered as one operator, before it is offered each node."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import NodeProto, helper

DOMAIN = "modelkiln"
_NIBBLE = 16


@dataclass(frozen=True)
class Fused:
    node: NodeProto  # takes the place of the group's last node
    covers: list[NodeProto]  # the others, which go unless something else reads them


class _NoMatch(Exception):
    pass


class Matcher:
    def __init__(
        self,
        graph: onnx.GraphProto,
        readers: Counter[str],
        shape: Callable[[str], list[int] | None],
    ) -> None:
        """`shape` gives a value's sizes, or None where its rank is not known."""
        self._makers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._readers, self._shape = readers, shape

    def fuse(self, last: NodeProto) -> Fused | None:
        patterns = {
            "QuantizeLinear": self._add,
            "MatMul": self._linear,
            "Gemm": self._linear,
            "Mul": self._embedding,
        }
        if last.domain or last.op_type not in patterns or len(last.input) < 2:
            return None
        try:
            return patterns[last.op_type](last)
        except _NoMatch:
            return None

    def _add(self, quantize: NodeProto) -> Fused:
        """QuantizeLinear(Add(DequantizeLinear(a), DequantizeLinear(b))), each per tensor."""
        chain = [self._maker(quantize.input[0], "Add", "Relu")]
        _expect(len(quantize.input) == 3)
        if chain[0].op_type == "Relu":  # which does nothing if 0 is the lowest code
            zero = self._constant(quantize.input[2])
            _expect(zero.dtype.kind in "iu" and bool((zero == np.iinfo(zero.dtype).min).all()))
            chain.append(self._maker(chain[0].input[0], "Add"))
        _expect(all(self._readers[node.output[0]] == 1 for node in chain))
        terms = [self._maker(name, "DequantizeLinear") for name in chain[-1].input]
        for node in (*terms, quantize):
            _expect(len(node.input) == 3 and self._shape(node.input[1]) in ([], [1]))
        _expect(bool(quantize.input[2]))
        inputs = [*terms[0].input, *terms[1].input, *quantize.input[1:]]
        fused = helper.make_node("QLinearAdd", inputs, quantize.output, domain="com.microsoft")
        return Fused(fused, [*terms, *chain])

    def _linear(self, product: NodeProto) -> Fused:
        """MatMul or Gemm of a dequantized matrix that has one scale, or one for each output."""
        weight = self._maker(product.input[1], "DequantizeLinear")
        _expect(weight.input[0] in self._stored)
        shape, given = self._shape(weight.input[0]) or [], _attributes(product)
        transposed = int(bool(given.get("transB")))
        _expect(len(shape) == 2 and not given.get("transA"))
        _expect(given.get("alpha", 1) == given.get("beta", 1) == 1)
        outputs, layout = shape[1 - transposed], _attributes(weight)
        _expect(not layout.get("block_size") and not layout.get("output_dtype"))
        if (scales := self._shape(weight.input[1])) not in ([], [1]):
            _expect(scales == [outputs] and layout.get("axis", 1) % 2 == 1 - transposed)
        bias = [name for name in product.input[2:] if name]
        _expect(all(self._shape(name) == [outputs] for name in bias))
        inputs = [product.input[0], *[*weight.input, ""][:3], *bias]
        fused = helper.make_node(
            "MixedLinear", inputs, product.output, domain=DOMAIN, transB=transposed
        )
        return Fused(fused, [weight])

    def _embedding(self, product: NodeProto) -> Fused:
        """The lookups that `modelkiln quantize` spells out: int8 rows, or blocks of 4 or 8 bits."""
        levels, steps = product.input
        bits, between = 8, []
        if blocks := self._maker(levels, "Sub", "Cast").op_type == "Sub":
            between = centred, column = [self._maker(levels, "Sub"), self._maker(steps, "Reshape")]
            middle = self._constant(centred.input[1]).tolist()
            _expect(middle in (8, 128) and self._constant(column.input[1]).tolist() == [0, 0, 1])
            levels, steps = centred.input[0], column.input[0]
            if middle == 8:
                bits, (levels, unpacking) = 4, self._packed(levels)
                between += unpacking
        cast = self._maker(levels, "Cast")
        codes, scales = self._maker(cast.input[0], "Gather"), self._maker(steps, "Gather")
        _expect(codes.input[0] in self._stored and codes.input[1] == scales.input[1])
        _expect(not any(_attributes(node).get("axis") for node in (codes, scales)))
        table, ids = self._stored[codes.input[0]], codes.input[1]
        kind = (onnx.TensorProto.UINT8, 3) if blocks else (onnx.TensorProto.INT8, 2)
        _expect((table.data_type, len(table.dims)) == kind)
        _expect(self._shape(scales.input[0]) == [table.dims[0], table.dims[1] if blocks else 1])
        _expect(not blocks or len(self._shape(ids) or ()) == 1)
        inputs = [table.name, scales.input[0], ids]
        fused = helper.make_node("Embedding", inputs, product.output, domain=DOMAIN, bits=bits)
        return Fused(fused, [codes, cast, scales, *between])

    def _packed(self, levels: str) -> tuple[str, list[NodeProto]]:
        """The bytes whose nibbles are `levels`, low one first, and the nodes that split them."""
        flat = self._maker(levels, "Reshape")
        joined = self._maker(flat.input[0], "Concat")
        _expect(len(joined.input) == 2 and _attributes(joined).get("axis") == 3)
        low, high = self._maker(joined.input[0], "Sub"), self._maker(joined.input[1], "Floor")
        up, down = self._maker(low.input[1], "Mul"), self._maker(high.input[0], "Mul")
        pairs = self._maker(low.input[0], "Reshape")
        _expect(up.input[0] == high.output[0] and down.input[0] == pairs.output[0])
        match [self._constant(node.input[1]).tolist() for node in (up, down, pairs, flat)]:
            case [times, share, [0, 0, half, 1], [0, 0, whole]]:
                _expect((times, share, whole) == (_NIBBLE, 1 / _NIBBLE, 2 * half))
                return pairs.input[0], [pairs, down, high, up, low, joined, flat]
        raise _NoMatch

    def _maker(self, name: str, *op_types: str) -> NodeProto:
        node = self._makers.get(name)
        if node is None or node.domain or node.op_type not in op_types:
            raise _NoMatch
        return node

    def _constant(self, name: str) -> npt.NDArray[Any]:
        """A small stored tensor."""
        tensor = self._stored.get(name)
        if tensor is None or tensor.external_data:
            raise _NoMatch
        return onnx.numpy_helper.to_array(tensor)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _expect(condition: bool) -> None:
    if not condition:
        raise _NoMatch
