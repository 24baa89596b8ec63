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
        except (_NoMatch, IndexError, ValueError):  # the last two: a node with too few inputs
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
        covers: list[NodeProto] = []
        if self._maker(levels, "Sub", "Cast").op_type == "Cast":
            codes, bits = self._codes(levels, 3, covers)
            rows, _ = self._table(codes, onnx.TensorProto.INT8, 2)
            lookups, blocks = [codes, self._take(steps, "Gather", covers)], 1
        else:
            levels, middle = self._take(levels, "Sub", covers).input
            codes, bits = self._codes(levels, 3, covers)
            rows, blocks, _ = self._table(codes, onnx.TensorProto.UINT8, 3)
            steps = self._reshaped(steps, [0, 0, 1], covers)
            lookups = [codes, self._take(steps, "Gather", covers)]
            _expect(len(self._shape(codes.input[1]) or ()) == 1)
            if middle in self._stored:
                _expect(self._constant(middle).tolist() == 2 ** (bits - 1))
            else:
                lookups.append(self._zero_points(middle, bits, rows, blocks, covers))
        tables, ids = [node.input[0] for node in lookups], codes.input[1]
        _expect(all(n.input[1] == ids and not _attributes(n).get("axis") for n in lookups))
        _expect(self._shape(tables[1]) == [rows, blocks])
        inputs = [*tables[:2], ids, *tables[2:]]
        fused = helper.make_node("Embedding", inputs, product.output, domain=DOMAIN, bits=bits)
        return Fused(fused, covers)

    def _zero_points(
        self, name: str, bits: int, rows: int, blocks: int, covers: list[NodeProto]
    ) -> NodeProto:
        name = self._reshaped(name, [0, blocks, 1], covers)
        if bits == 4 and blocks % 2:
            name, *bounds = self._take(name, "Slice", covers).input
            _expect([self._constant(bound).tolist() for bound in bounds] == [[0], [blocks], [-1]])
        gather, found = self._codes(name, 2, covers)
        shape = self._table(gather, onnx.TensorProto.UINT8, 2)
        _expect(found == bits and shape == [rows, (blocks * bits + 7) // 8])
        return gather

    def _codes(self, name: str, axis: int, covers: list[NodeProto]) -> tuple[NodeProto, int]:
        """The Gather whose codes `name` holds as floats, and their bits.

        Nibbles are split along `axis`, the low one first.
        """
        if (flat := self._maker(name, "Cast", "Reshape")).op_type == "Cast":
            return self._take(self._take(name, "Cast", covers).input[0], "Gather", covers), 8
        sizes = self._constant(flat.input[1]).ravel().tolist()
        kept, whole = [0] * (axis - 1), sizes[-1] if sizes else 0
        joined = self._take(self._reshaped(name, [*kept, whole], covers), "Concat", covers)
        _expect(len(joined.input) == 2 and _attributes(joined).get("axis") == axis)
        pairs, upper = self._take(joined.input[0], "Sub", covers).input
        high = self._take(joined.input[1], "Floor", covers)
        up, down = self._take(upper, "Mul", covers), self._take(high.input[0], "Mul", covers)
        _expect(up.input[0] == high.output[0] and down.input[0] == pairs)
        factors = [self._constant(node.input[1]).tolist() for node in (up, down)]
        _expect(factors == [_NIBBLE, 1 / _NIBBLE])
        cast = self._take(self._reshaped(pairs, [*kept, whole // 2, 1], covers), "Cast", covers)
        return self._take(cast.input[0], "Gather", covers), 4

    def _table(self, gather: NodeProto, dtype: int, rank: int) -> list[int]:
        table = self._stored.get(gather.input[0])
        if table is None or (table.data_type, len(table.dims)) != (dtype, rank):
            raise _NoMatch
        return list(table.dims)

    def _reshaped(self, name: str, shape: list[int], covers: list[NodeProto]) -> str:
        source, sizes = self._take(name, "Reshape", covers).input
        _expect(self._constant(sizes).tolist() == shape)
        return str(source)

    def _take(self, name: str, op_type: str, covers: list[NodeProto]) -> NodeProto:
        covers.append(self._maker(name, op_type))
        return covers[-1]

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
