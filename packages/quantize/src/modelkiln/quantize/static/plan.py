"""Choosing the nodes that compute in int8, and the activations that are rounded for them.

A convolution's result is rounded, which onnxruntime needs to fuse it, and so is what follows as
long as operators have an integer form. A linear's result stays float, and with it a transformer's
residual stream, attention and norms, whose outliers would take up all 256 levels.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY, Weight, find_weight, input_at
from modelkiln.quantize.sites import seen_type
from modelkiln.quantize.tensors import not_finite

Floats = npt.NDArray[np.float32]

OPSET = 13  # the first with a scale for each channel
WEIGHTED = ("Conv", "Gemm", "MatMul")

_COMBINING = ("Add", "Mul", "MatMul", "Concat", "AveragePool")


@dataclass(eq=False)
class Layer:
    """A convolution or a linear with a stored weight."""

    node: ir.Node
    weight: Weight
    bias: Floats | None  # None also where it is not one stored number for each output

    def __post_init__(self) -> None:
        self.is_conv = self.node.op_type == "Conv"
        self.axis = 0 if self.is_conv or self.node.attributes.get_int("transB") else 1  # of outputs
        self.shape = self.weight.shape[::-1] if self.weight.transposed else self.weight.shape
        self.channel_axis = 1 if self.is_conv else -1  # of its input and its result
        self.groups = self.node.attributes.get_int("group", 1)
        self.outputs = self.shape[self.axis]
        self.name = self.node.metadata_props.get(MODULE_KEY) or self.weight.source.name or ""

    @property
    def source(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def read(self) -> Floats:
        """The weight as [groups, outputs, inputs, taps]."""
        values = self.weight.read().astype(np.float32)
        if not np.isfinite(values).all():
            raise not_finite(self.weight.source.name)
        taps = math.prod(self.shape[2:])
        values = values.T if self.axis else values
        return values.reshape(self.groups, self.outputs // self.groups, -1, taps)


@dataclass
class Plan:
    layers: dict[ir.Node, Layer] = field(default_factory=dict)
    others: list[ir.Node] = field(default_factory=list)  # in int8 too, without weights
    results: list[ir.Value] = field(default_factory=list)  # rounded for every reader
    pooled: dict[ir.Value, ir.Value] = field(default_factory=dict)  # result: whose grid it keeps
    operands: dict[ir.Value, list[ir.Node]] = field(default_factory=dict)  # rounded for these alone
    passed_over: dict[ir.Value, str] = field(default_factory=dict)  # stored tensor: reason

    @property
    def observed(self) -> list[ir.Value]:
        return [*self.results, *self.operands]

    @property
    def terms(self) -> dict[str, tuple[str, str]]:
        """Each value that only an Add before a Relu reads: the other term, and the result."""
        found = {}
        for node in self.others:
            result = _clamped(node.outputs[0])
            if node.op_type == "Add" and (last := result.producer()) and last.op_type == "Relu":
                for term, other in zip(node.inputs, node.inputs[::-1], strict=True):
                    if term and other and len(term.uses()) + term.is_graph_output() == 1:
                        found[term.name or ""] = (other.name or "", result.name or "")
        return found

    def bounds(self, value: ir.Value) -> tuple[float, float]:
        """Those of a Clip that gives `value`. Only a grid that lies within them can replace it."""
        node, bounds = value.producer(), [-math.inf, math.inf]
        if node is not None and node.op_type == "Clip" and value in self.results:
            for side, stored in enumerate(map(find_weight, node.inputs[1:])):
                if stored is not None:
                    bounds[side] = float(stored.read().item())
        return (bounds[0], bounds[1]) if bounds[0] <= 0 < bounds[1] else (-math.inf, math.inf)


def make_plan(graph: ir.Graph, kept: Mapping[ir.Node, str]) -> Plan:
    """`kept` gives the reason for each node that is to stay in float."""
    plan, operands = Plan(), defaultdict[ir.Value, list[ir.Node]](list)
    results: dict[ir.Value, None] = {}
    for node in graph.all_nodes():
        if node.domain:
            continue
        refusal = kept.get(node)
        if node.graph is not graph:
            refusal = "inside an If or a Loop, where activations are not observed"
        weight = find_weight(input_at(node, 1)) if node.op_type in WEIGHTED else None
        reads = [value for value in node.inputs if value is not None]
        if weight is not None:
            if reason := refusal or _obstacle(node, weight):
                plan.passed_over[weight.source] = reason
                continue
            layer = plan.layers[node] = Layer(node, weight, None)
            layer.bias, reads = _bias(layer), reads[:1]
        elif not refusal and _follows(node, reads, results, operands):
            plan.others.append(node)
        else:
            continue
        for value in dict.fromkeys(reads):
            if value not in results:
                operands[value].append(node)
        if node.op_type == "MaxPool":
            results[node.outputs[0]] = None
            plan.pooled[node.outputs[0]] = plan.pooled.get(reads[0], reads[0])
        elif weight is None or node.op_type == "Conv":
            results[_clamped(node.outputs[0])] = None
    plan.results, plan.operands = list(results), dict(operands)
    return plan


def _obstacle(node: ir.Node, weight: Weight) -> str | None:
    assert node.inputs[1] is not None
    if (dtype := seen_type(node.inputs[1], weight)) != ir.DataType.FLOAT:
        return f"used as {dtype.name.lower()}, and static int8 takes float32"
    if 0 in weight.shape or (node.op_type != "Conv" and len(weight.shape) != 2):
        return "not a matrix"
    if weight.source.is_graph_input():
        return "also an input of the graph, so a caller may replace it"
    if find_weight(node.inputs[0]) is not None:
        return "multiplied by a constant"
    factors = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    if factors != {1.0} or node.attributes.get_int("transA"):
        return "in a Gemm with alpha, beta or transA"
    if node.op_type == "Conv" and input_at(node, 2) is not None and not find_weight(node.inputs[2]):
        return "in a Conv whose bias is computed"
    return None


def _bias(layer: Layer) -> Floats | None:
    if layer.node.op_type == "MatMul":
        return None
    if (value := input_at(layer.node, 2)) is None:
        return np.zeros(layer.outputs, np.float32)
    stored = find_weight(value)
    if (
        stored is None
        or stored.transposed
        or stored.shape not in ((layer.outputs,), (1, layer.outputs))
    ):
        return None
    bias = stored.read().astype(np.float32).ravel()
    if not np.isfinite(bias).all():
        raise not_finite(stored.source.name)
    return bias


def _follows(
    node: ir.Node,
    reads: list[ir.Value],
    results: Collection[ir.Value],
    operands: Collection[ir.Value],
) -> bool:
    """Whether a node without weights can compute in int8 on what is rounded anyway."""
    if node.op_type == "MaxPool":
        return reads[0] in results and len(node.outputs) == 1
    free = [value in results or _is_plain_input(value) for value in reads]
    rounded = (one or value in operands for one, value in zip(free, reads, strict=True))
    return node.op_type in _COMBINING and any(free) and all(rounded)


def _is_plain_input(value: ir.Value) -> bool:
    is_float = value.dtype == ir.DataType.FLOAT and "mask" not in (value.name or "")
    return is_float and value.is_graph_input() and not value.is_initializer()


def _clamped(value: ir.Value) -> ir.Value:
    """Past a Relu or a Clip, which rounding to the narrower range then does for nothing."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return value
    clamps = readers[0].op_type in ("Relu", "Clip") and readers[0].inputs[0] is value
    return readers[0].outputs[0] if clamps and not readers[0].domain else value
