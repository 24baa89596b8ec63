"""Embeddings, linears and activations. Those with weights take their name in the checkpoint."""

from collections.abc import Sequence
from itertools import accumulate

import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY, ROWS_KEY
from modelkiln.export.architecture import Activation
from modelkiln.export.graph.builder import MICROSOFT, Builder


def mark(value: ir.Value, key: str, text: str) -> ir.Value:
    """Add to the metadata of the node that makes `value`."""
    node = value.producer()
    assert node is not None
    node.metadata_props[key] = text
    return value


def embedding(graph: Builder, module: str, table: ir.Value, ids: ir.Value) -> ir.Value:
    return mark(graph.op("Gather", module, table, ids), MODULE_KEY, module)


def project(graph: Builder, module: str, x: ir.Value, weight: ir.Value) -> ir.Value:
    """`x` times a weight that keeps the checkpoint's layout, [outputs, inputs]."""
    y = graph.op("MatMul", module, x, graph.op("Transpose", module, weight, perm=[1, 0]))
    return mark(y, MODULE_KEY, module)


def linear(
    graph: Builder,
    module: str,
    x: ir.Value,
    inputs: int,
    outputs: int,
    bias: bool,
    *,
    transposed: bool = False,
    rows: range | None = None,
) -> ir.Value:
    """All the module's outputs, or those in `rows`. A `transposed` one is [inputs, outputs]."""
    weight = graph.transposed_weight if transposed else graph.weight
    y = project(graph, module, x, weight(f"{module}.weight", outputs, inputs, rows=rows))
    if rows is not None:
        mark(y, ROWS_KEY, f"{rows.start}:{rows.stop}")
    if bias:
        y = graph.op("Add", module, y, graph.weight(f"{module}.bias", outputs, rows=rows))
    return y


def linears(
    graph: Builder,
    modules: Sequence[str],
    x: ir.Value,
    inputs: int,
    widths: Sequence[int],
    bias: bool,
    *,
    transposed: bool = False,
) -> list[ir.Value]:
    """A linear of `x` for each width: from a module each, or from one that stacks them all."""
    if len(modules) == len(widths):
        return [
            linear(graph, module, x, inputs, width, bias, transposed=transposed)
            for module, width in zip(modules, widths, strict=True)
        ]
    (module,) = modules
    parts = [range(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]
    return [
        linear(graph, module, x, inputs, sum(widths), bias, transposed=transposed, rows=rows)
        for rows in parts
    ]


def activate(graph: Builder, scope: str, x: ir.Value, activation: Activation) -> ir.Value:
    if activation == "silu":
        return graph.op("Mul", scope, x, graph.op("Sigmoid", scope, x))
    if activation == "gelu_tanh" and graph.fused:
        return graph.op("FastGelu", scope, x, domain=MICROSOFT)
    return graph.op("Gelu", scope, x, approximate="tanh" if activation == "gelu_tanh" else "none")


def scaled(graph: Builder, scope: str, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else graph.op("Mul", scope, x, graph.scalar(factor))


def soft_cap(graph: Builder, scope: str, x: ir.Value, cap: float | None) -> ir.Value:
    if cap is None:
        return x
    squashed = graph.op("Tanh", scope, graph.op("Mul", scope, x, graph.scalar(1 / cap)))
    return graph.op("Mul", scope, squashed, graph.scalar(cap))
