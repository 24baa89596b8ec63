"""Attention among the patches of one tile, image or window, many of those at a time."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.export.graph.builder import FLOAT, MICROSOFT, Builder
from modelkiln.export.vision.description import Blocks
from modelkiln.export.vision.nodes import Nodes

# Added to the scores of padding. It is finite in fp16, and far below any real score.
_HIDDEN = -30_000.0
# Fused attention on GPUs wants heads whose size is a multiple of this.
_EXTRA_CHANNELS = 8


@dataclass(frozen=True)
class Padding:
    """Which keys of each group are hidden, in the form that the dialect's attention takes.

    Given a mask, onnxruntime's MultiHeadAttention holds every score at once: 15 GB for a
    3-megapixel image. Without one it works in blocks. So the mask is passed as extra channels of
    each head, which add 1 * `_HIDDEN` to the score of a hidden key, and exactly 0 to the others.
    """

    keys: ir.Value  # [groups, size, heads, extra channels]; standard: [groups, 1, 1, size]
    queries: ir.Value | None


def padding(graph: Builder, scope: str, real: ir.Value, blocks: Blocks) -> Padding:
    """From `real`, bool [groups, size]."""
    op = Nodes(graph, scope)
    bias = op("Mul", op("Cast", op("Not", real), to=FLOAT), _HIDDEN)
    if not graph.fused:
        return Padding(op("Unsqueeze", bias, [1, 2]), None)
    shape = op("Concat", op("Shape", real), [blocks.heads, _EXTRA_CHANNELS], axis=0)
    first = np.eye(_EXTRA_CHANNELS, dtype=np.float32)[0]
    return Padding(op("Expand", op("Unsqueeze", bias, [2, 3]), shape), op("Expand", first, shape))


def attend(
    op: Nodes, q: ir.Value, k: ir.Value, v: ir.Value, blocks: Blocks, hidden: Padding | None
) -> ir.Value:
    """`q`, `k`, `v` and the result are [groups, size, width]."""
    scale = blocks.head_dim**-0.5

    def heads(x: ir.Value) -> ir.Value:
        return op("Reshape", x, [0, 0, blocks.heads, blocks.head_dim])

    def widened(x: ir.Value, channels: ir.Value) -> ir.Value:
        width = blocks.width + blocks.heads * _EXTRA_CHANNELS
        return op("Reshape", op("Concat", heads(x), channels, axis=3), [0, 0, width])

    if op.graph.fused:
        if hidden is not None and hidden.queries is not None:
            q, k = widened(q, hidden.queries), widened(k, hidden.keys)
        return op(
            "MultiHeadAttention", q, k, v, domain=MICROSOFT, num_heads=blocks.heads, scale=scale
        )
    q = op("Transpose", heads(op("Mul", q, scale)), perm=[0, 2, 1, 3])
    scores = op("MatMul", q, op("Transpose", heads(k), perm=[0, 2, 3, 1]))
    if hidden is not None:
        scores = op("Add", scores, hidden.keys)
    v = op("Transpose", heads(v), perm=[0, 2, 1, 3])
    y = op("MatMul", op("Softmax", scores, axis=-1), v)
    return op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, blocks.width])
