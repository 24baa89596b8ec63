"""Layers with weights. Each takes its module's name in the checkpoint."""

import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.builder import MICROSOFT, Builder


def embedding(graph: Builder, module: str, table: ir.Value, ids: ir.Value) -> ir.Value:
    node = graph.node("Gather", module, table, ids)
    node.metadata_props[MODULE_KEY] = module
    return node.outputs[0]


def project(graph: Builder, module: str, x: ir.Value, weight: ir.Value) -> ir.Value:
    """`x` times a weight that keeps the checkpoint's layout, [outputs, inputs]."""
    node = graph.node("MatMul", module, x, graph.op("Transpose", module, weight, perm=[1, 0]))
    node.metadata_props[MODULE_KEY] = module
    return node.outputs[0]


def linear(
    graph: Builder, module: str, x: ir.Value, inputs: int, outputs: int, bias: bool
) -> ir.Value:
    y = project(graph, module, x, graph.weight(f"{module}.weight", outputs, inputs))
    return graph.op("Add", module, y, graph.weight(f"{module}.bias", outputs)) if bias else y


def rms_norm(graph: Builder, module: str, x: ir.Value, size: int, epsilon: float) -> ir.Value:
    scale = graph.weight(f"{module}.weight", size)
    return graph.op(
        "SimplifiedLayerNormalization", module, x, scale, axis=-1, epsilon=epsilon, stash_type=1
    )


def add_and_norm(
    graph: Builder, module: str, residual: ir.Value, update: ir.Value, decoder: Decoder
) -> tuple[ir.Value, ir.Value]:
    """The norm of `residual + update`, and that sum."""
    node = graph.node(
        "SkipSimplifiedLayerNormalization",
        module,
        residual,
        update,
        graph.weight(f"{module}.weight", decoder.hidden_size),
        outputs=("output", "", "", "sum"),
        domain=MICROSOFT,
        epsilon=decoder.norm_epsilon,
    )
    return node.outputs[0], node.outputs[3]


def head_norm(graph: Builder, module: str, x: ir.Value, heads: int, decoder: Decoder) -> ir.Value:
    """An RMS norm over each head of `x`, which is [batch, tokens, heads * head_dim]."""

    def rows_of(width: int, scope: str, value: ir.Value) -> ir.Value:
        return graph.op("Reshape", scope, value, graph.integers(f"{scope}/shape", [0, -1, width]))

    x = rows_of(decoder.head_dim, f"{module}/split", x)
    x = rms_norm(graph, module, x, decoder.head_dim, decoder.norm_epsilon)
    return rows_of(heads * decoder.head_dim, f"{module}/join", x)


def gated_mlp(graph: Builder, module: str, x: ir.Value, decoder: Decoder) -> ir.Value:
    hidden, inner, bias = decoder.hidden_size, decoder.mlp_size, decoder.mlp_bias
    gate = linear(graph, f"{module}.gate_proj", x, hidden, inner, bias)
    up = linear(graph, f"{module}.up_proj", x, hidden, inner, bias)
    act = f"{module}.act_fn"
    gated = graph.op("Mul", module, graph.op("Mul", act, gate, graph.op("Sigmoid", act, gate)), up)
    return linear(graph, f"{module}.down_proj", gated, inner, hidden, bias)
