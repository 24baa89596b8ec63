"""Norms over the last axis, in either dialect. Each takes its module's name in the checkpoint."""

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import read_tensor
from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.builder import FLOAT, MICROSOFT, Builder


def rms_norm(graph: Builder, module: str, x: ir.Value, size: int, epsilon: float) -> ir.Value:
    return _rms_norm(graph, module, x, graph.weight(f"{module}.weight", size), epsilon)


def layer_norm(graph: Builder, module: str, x: ir.Value, size: int, epsilon: float) -> ir.Value:
    gain, bias = (graph.weight(f"{module}.{name}", size) for name in ("weight", "bias"))
    return graph.op("LayerNormalization", module, x, gain, bias, axis=-1, epsilon=epsilon)


def norm(graph: Builder, module: str, x: ir.Value, size: int, decoder: Decoder) -> ir.Value:
    """The kind of norm that the decoder has."""
    if decoder.norm == "layer":
        return layer_norm(graph, module, x, size, decoder.norm_epsilon)
    return _rms_norm(graph, module, x, _gain(graph, module, size, decoder), decoder.norm_epsilon)


def add_and_norm(
    graph: Builder, module: str, residual: ir.Value, update: ir.Value, decoder: Decoder
) -> tuple[ir.Value, ir.Value]:
    """The norm of `residual + update`, and that sum."""
    size = decoder.hidden_size
    if not graph.fused:
        total = graph.op("Add", f"{module}/residual", residual, update)
        return norm(graph, module, total, size, decoder), total
    centred = decoder.norm == "layer"
    node = graph.node(
        "SkipLayerNormalization" if centred else "SkipSimplifiedLayerNormalization",
        module,
        residual,
        update,
        _gain(graph, module, size, decoder),
        *([graph.weight(f"{module}.bias", size)] if centred else []),
        outputs=("output", "", "", "sum"),
        domain=MICROSOFT,
        epsilon=decoder.norm_epsilon,
    )
    return node.outputs[0], node.outputs[3]


def head_norm(graph: Builder, module: str, x: ir.Value, heads: int, decoder: Decoder) -> ir.Value:
    """A norm over each head of `x`, which is [batch, tokens, heads * head_dim]."""
    x = graph.reshape(f"{module}/split", x, 0, -1, decoder.head_dim)
    x = norm(graph, module, x, decoder.head_dim, decoder)
    return graph.reshape(f"{module}/join", x, 0, -1, heads * decoder.head_dim)


def _gain(graph: Builder, module: str, size: int, decoder: Decoder) -> ir.Value:
    name = f"{module}.weight"
    if decoder.norm != "rms_plus_one":
        return graph.weight(name, size)
    # In fp32, as 1 + w would lose most of w's bits in the checkpoint's type.
    stored = graph.tensors.take(name, (size,))
    return graph.computed(
        f"{name}+1", FLOAT, [size], lambda: read_tensor(stored).astype(np.float32) + np.float32(1)
    )


def _rms_norm(graph: Builder, scope: str, x: ir.Value, gain: ir.Value, epsilon: float) -> ir.Value:
    if graph.fused:
        return graph.op(
            "SimplifiedLayerNormalization", scope, x, gain, axis=-1, epsilon=epsilon, stash_type=1
        )
    squares = graph.op("Pow", scope, x, graph.scalar(2))
    mean = graph.op("ReduceMean", scope, squares, graph.constant([-1]), keepdims=1)
    root = graph.op("Sqrt", scope, graph.op("Add", scope, mean, graph.scalar(epsilon)))
    return graph.op("Mul", scope, graph.op("Div", scope, x, root), gain)
