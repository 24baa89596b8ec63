"""The transformer block that the towers share. Each tower brings its own attention."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from modelkiln.contract.onnx_weights import LAYER_KEY, MODULE_KEY
from modelkiln.export.graph.builder import MICROSOFT, Builder
from modelkiln.export.graph.layers import activate, linear, mark
from modelkiln.export.graph.norms import layer_norm, rms_norm
from modelkiln.export.vision.description import Blocks
from modelkiln.export.vision.nodes import Nodes

_QUICK_GELU_SLOPE = 1.702


class BlockNames(NamedTuple):
    before_attention: str
    attention: str
    before_mlp: str


def block(
    graph: Builder,
    module: str,
    x: ir.Value,
    blocks: Blocks,
    names: BlockNames,
    attention: Callable[[str, ir.Value], ir.Value],
) -> ir.Value:
    """`attention` takes its module's name and its input."""
    y = norm(graph, f"{module}.{names.before_attention}", x, blocks)
    x = graph.op("Add", module, x, attention(f"{module}.{names.attention}", y))
    y = _mlp(graph, f"{module}.mlp", norm(graph, f"{module}.{names.before_mlp}", x, blocks), blocks)
    return mark(graph.op("Add", module, x, y), LAYER_KEY, module)


def norm(graph: Builder, module: str, x: ir.Value, blocks: Blocks) -> ir.Value:
    function = rms_norm if blocks.rms_norm else layer_norm
    return function(graph, module, x, blocks.width, blocks.norm_epsilon)


def patch_convolution(
    graph: Builder, module: str, inputs: Sequence[ir.Value], side: int, blocks: Blocks
) -> ir.Value:
    """From the pixels, the weight and any bias, to [images, patches, width]."""
    op, kernel = Nodes(graph, module), [side, side]
    x = mark(op("Conv", *inputs, kernel_shape=kernel, strides=kernel), MODULE_KEY, module)
    return op("Transpose", op("Reshape", x, [0, blocks.width, -1]), perm=[0, 2, 1])


def _mlp(graph: Builder, module: str, x: ir.Value, blocks: Blocks) -> ir.Value:
    def widened(name: str) -> ir.Value:
        return linear(graph, f"{module}.{name}", x, blocks.width, blocks.mlp_size, True)

    first, last = ("gate_proj", "down_proj") if blocks.gated else ("fc1", "fc2")
    op = Nodes(graph, f"{module}.act")
    y = _activated(op, widened(first), blocks)
    if blocks.gated:
        y = op("Mul", y, widened("up_proj"))
    return linear(graph, f"{module}.{last}", y, blocks.mlp_size, blocks.width, True)


def _activated(op: Nodes, x: ir.Value, blocks: Blocks) -> ir.Value:
    if blocks.activation != "quick_gelu":
        return activate(op.graph, op.scope, x, blocks.activation)
    if op.graph.fused:
        return op("QuickGelu", x, domain=MICROSOFT, alpha=_QUICK_GELU_SLOPE)
    return op("Mul", x, op("Sigmoid", op("Mul", x, _QUICK_GELU_SLOPE)))
