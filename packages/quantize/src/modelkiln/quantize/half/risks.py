"""Finding the nodes that must stay float32, each with its reason."""

from collections.abc import Iterable, Mapping
from enum import IntEnum

import onnx_ir as ir

from modelkiln.contract.onnx_weights import find_weight, input_at
from modelkiln.quantize.half import kinds
from modelkiln.quantize.half.types import Types, held_tensor, results, subgraphs
from modelkiln.quantize.sites import FLOAT_TYPES
from modelkiln.quantize.tensors import stored_peak

# A quarter of float16's largest number, as other inputs give other peaks.
LIMIT = 65504 / 4
_LEAST_NORMAL = 2.0**-14
_CASTS = ("Cast", "CastLike")


class Risk(IntEnum):
    """Why a value does not fit float16. Where two meet, the higher is passed on."""

    NONE = 0
    FINE = 1  # a position, an epsilon or a norm's divisor; ends once it has scaled an activation
    SQUARE = 2  # becomes FINE under a root
    LARGE = 3  # ends at an operator with bounded results


_REASONS = {
    Risk.FINE: "positions or small divisors",
    Risk.SQUARE: "squares, as in a norm",
    Risk.LARGE: "a mask or a weight near or beyond 65504",
}
_MEASURED = "activations measured outside float16's safe range"
_CACHE = "reads the KV cache, which keeps its type"


def cache_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if (value.name or "").startswith("past")]


class Risks:
    def __init__(
        self, model: ir.Model, types: Types, peaks: Mapping[str, float], fp16_cache: bool
    ) -> None:
        self.kept: dict[ir.Node, str] = {}
        self.exact: set[ir.Value] = set()  # values that must not be rounded on the way
        self.cache = {v for v in cache_inputs(model) if types.get(v) == ir.DataType.FLOAT}
        self._types, self._peaks, self._fp16_cache = types, peaks, fp16_cache
        self._risks: dict[ir.Value | None, Risk] = {}
        self._constants: set[ir.Value | None] = {None}
        for value in model.graph.inputs:
            if self._is_float(value) and any(w in (value.name or "") for w in ("mask", "bias")):
                self._risks[value] = Risk.LARGE
        self._follow(model.graph)
        self.exact.update(value for value, risk in self._risks.items() if value and risk)
        for node in model.graph.all_nodes():
            self._trace_back(node)

    def _follow(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self._constants.add(value)
            self._risks[value] = self._stored_risk(value)
        for node in graph:
            carried = max(
                (self._risks.get(value, Risk.NONE) for value in node.inputs), default=None
            )
            for inner in subgraphs(node):
                self._risks.update(dict.fromkeys(inner.inputs, carried or Risk.NONE))
                self._follow(inner)
            if self._constants.issuperset(node.inputs):
                self._constants.update(node.outputs)
            if risk := max(carried or Risk.NONE, self._own_risk(node)):
                self.kept[node] = _REASONS[risk]
                for value in filter(self._is_float, node.outputs):
                    self._risks[value] = self._passed_on(node, value, risk)
            elif any(map(self._measured_outside, (*node.inputs, *node.outputs))):
                self.kept[node] = _MEASURED
            for value, returned in results(node):
                risks = (self._risks.get(each, Risk.NONE) for each in (value, returned))
                self._risks[value] = max(risks)
            self._follow_cache(node)

    def _own_risk(self, node: ir.Node) -> Risk:
        if not self._is_float(node.outputs[0]):
            return Risk.NONE
        if node.op_type in ("Constant", "ConstantOfShape"):
            return self._stored_risk(node.outputs[0])
        if node.op_type in _CASTS:
            source = node.inputs[0] and self._types.get(node.inputs[0])
            counts = source and source.is_integer() and source.bitwidth > 8
            return Risk.FINE if counts else Risk.NONE
        if node.op_type in kinds.SQUARING or (node.op_type == "Mul" and len({*node.inputs}) == 1):
            return Risk.SQUARE
        return Risk.FINE if node.op_type in kinds.FINE else Risk.NONE

    def _passed_on(self, node: ir.Node, output: ir.Value, risk: Risk) -> Risk:
        if node.op_type in kinds.BOUNDED and output is node.outputs[0]:
            return Risk.NONE
        if node.op_type in kinds.ATTENTION:
            return Risk.NONE
        if node.op_type in kinds.PRODUCTS:
            unseen = risk == Risk.LARGE and output.name not in self._peaks
            return risk if unseen else Risk.NONE
        if risk == Risk.SQUARE and _is_root(node):
            return Risk.FINE
        if risk == Risk.FINE and node.op_type in ("Mul", "Div"):
            plain = (v not in self._constants and not self._risks.get(v) for v in node.inputs)
            return Risk.NONE if any(plain) else risk
        return risk

    def _stored_risk(self, value: ir.Value) -> Risk:
        tensor = held_tensor(value)
        # A lazy tensor holds scales that are yet to be computed, and they are float16.
        if tensor is None or tensor.dtype not in FLOAT_TYPES or isinstance(tensor, ir.LazyTensor):
            return Risk.NONE
        top = stored_peak(tensor, value.name)
        return Risk.LARGE if top > LIMIT else Risk.FINE if 0 < top < _LEAST_NORMAL else Risk.NONE

    def _measured_outside(self, value: ir.Value | None) -> bool:
        top = self._peaks.get(value.name or "", 0.0) if value else 0.0
        return top > LIMIT or 0 < top < _LEAST_NORMAL

    def _follow_cache(self, node: ir.Node) -> None:
        if self.cache.isdisjoint(node.inputs):
            return
        if not self._fp16_cache:
            self.kept.setdefault(node, _CACHE)
        if node.op_type in kinds.MOVING:
            self.cache.update(node.outputs)
        elif node.op_type in kinds.ATTENTION:
            self.cache.update(node.outputs[1:3])

    def _trace_back(self, node: ir.Node) -> None:
        """Keep what computes an input whose last bits matter."""
        first = input_at(node, 0)
        if node.op_type in kinds.EXACT_INPUTS:
            self._keep(node, node.inputs[kinds.EXACT_INPUTS[node.op_type] :], Risk.FINE)
        elif node.op_type in _CASTS and self._is_integer(node.outputs[0]):
            self._keep(node, [first], Risk.FINE)
        elif node.op_type == "Softmax" and first and _may_be_masked(first):
            self._keep(node, node.inputs, Risk.LARGE)

    def _keep(self, reader: ir.Node, values: Iterable[ir.Value | None], risk: Risk) -> None:
        self.kept.setdefault(reader, _REASONS[risk])
        pending, seen = list(values), set[ir.Value]()
        while pending:
            value = pending.pop()
            if value is None or value in seen or self._types.get(value) not in FLOAT_TYPES:
                continue
            seen.add(value)
            node = value.producer()
            # Angles are often an outer product of positions and frequencies.
            heavy = node is not None and node.op_type in kinds.PRODUCTS | kinds.ATTENTION
            if heavy and not (node is not None and risk == Risk.FINE and _is_outer_product(node)):
                continue
            self.exact.add(value)
            if node is not None:
                self.kept.setdefault(node, _REASONS[risk])
                pending += node.inputs

    def _is_integer(self, value: ir.Value) -> bool:
        return value in self._types and self._types[value].is_integer()

    def _is_float(self, value: ir.Value) -> bool:
        return self._types.get(value) in FLOAT_TYPES


def _is_root(node: ir.Node) -> bool:
    exponent = find_weight(node.inputs[1]) if node.op_type == "Pow" else None
    return node.op_type in ("Sqrt", "Log") or bool(exponent and (abs(exponent.read()) < 1).all())


def _is_outer_product(node: ir.Node) -> bool:
    weights = filter(None, map(find_weight, node.inputs))
    learned = any(sum(size > 1 for size in weight.shape) > 1 for weight in weights)
    return node.op_type in ("MatMul", "Einsum") and not learned


def _may_be_masked(scores: ir.Value) -> bool:
    node = scores.producer()
    while node is not None and node.op_type in kinds.RESHAPING and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type in ("Add", "Sub", "Where")
