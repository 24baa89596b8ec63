"""SmolVLM's encoder: SigLIP over each tile, then a pixel shuffle and a projection."""

from functools import partial

import onnx_ir as ir

from modelkiln.export.graph.builder import FLOAT, INT64, Builder
from modelkiln.export.graph.layers import embedding, linear
from modelkiln.export.vision.attention import Padding, attend, padding
from modelkiln.export.vision.blocks import BlockNames, block, norm, patch_convolution
from modelkiln.export.vision.description import Blocks, TileTower
from modelkiln.export.vision.nodes import Nodes

_TOWER = "model.vision_model"
_CONNECTOR = "model.connector.modality_projection.proj"
_NAMES = BlockNames("layer_norm1", "self_attn", "layer_norm2")


def build_tile_encoder(graph: Builder, tower: TileTower, hidden_size: int) -> None:
    blocks, op = tower.blocks, Nodes(graph, _TOWER)
    leading, size = ["batch_size", "num_images"], ["height", "width"]
    pixels = graph.input("pixel_values", FLOAT, [*leading, tower.channels, *size])
    mask = graph.input("pixel_attention_mask", ir.DataType.BOOL, [*leading, *size])
    pixels, mask = _real_tiles(op, tower, pixels, mask)

    # A patch is real if any of its pixels is: int64 [tiles, rows, columns].
    kernel = [tower.patch] * 2
    pooled = op("MaxPool", op("Cast", mask, to=FLOAT), kernel_shape=kernel, strides=kernel)
    real = op("Cast", op("Squeeze", pooled, [1]), to=INT64)
    hidden = padding(
        graph, f"{_TOWER}.padding", op("Greater", op("Reshape", real, [0, -1]), 0), blocks
    )

    module = f"{_TOWER}.embeddings.patch_embedding"
    weight = graph.weight(f"{module}.weight", blocks.width, tower.channels, *kernel)
    bias = graph.weight(f"{module}.bias", blocks.width)
    x = patch_convolution(graph, module, (pixels, weight, bias), tower.patch, blocks)
    module = f"{_TOWER}.embeddings.position_embedding"
    table = graph.weight(f"{module}.weight", tower.side**2, blocks.width)
    x = op("Add", x, embedding(graph, module, table, _positions(op, tower, real)))

    attention = partial(_attention, graph, blocks, hidden)
    for index in range(blocks.depth):
        x = block(graph, f"{_TOWER}.encoder.layers.{index}", x, blocks, _NAMES, attention)
    x = norm(graph, f"{_TOWER}.post_layernorm", x, blocks)

    # Each square of merge by merge patches becomes a token, its patches in reading order.
    merge, token_width = tower.merge, blocks.width * tower.merge**2
    squares = op("Div", op("Shape", real, start=1, end=2), merge)
    shape = op("Concat", [0], squares, [merge, -1, merge * blocks.width], axis=0)
    x = op("Transpose", op("Reshape", x, shape), perm=[0, 1, 3, 2, 4])
    x = op("Reshape", x, [0, -1, token_width])
    x = linear(graph, _CONNECTOR, x, token_width, hidden_size, False)
    graph.output("image_features", x, ["num_tiles", "tokens_per_tile", hidden_size])


def _real_tiles(
    op: Nodes, tower: TileTower, pixels: ir.Value, mask: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """[tiles, channels or 1, height, width], without the all-zero tiles that fill out a batch."""
    size = op("Shape", pixels, start=3)
    pixels = op("Reshape", pixels, op("Concat", [-1, tower.channels], size, axis=0))
    mask = op("Reshape", mask, op("Concat", [-1, 1], size, axis=0))
    largest = op("ReduceMax", op("Abs", pixels), [1, 2, 3], keepdims=0)
    kept = op("Squeeze", op("NonZero", op("Greater", largest, 0.0)), [0])
    return op("Gather", pixels, kept), op("Gather", mask, kept)


def _positions(op: Nodes, tower: TileTower, real: ir.Value) -> ir.Value:
    """[tiles, patches]: a tile's real patches are spread over the table, and padding takes 0."""

    def along(axis: int) -> ir.Value:
        edge = op("Slice", real, [0], [1], [3 - axis])
        count = op("Max", op("ReduceSum", edge, [axis], keepdims=1), 1)
        steps = op("Range", 0, op("Gather", op("Shape", real), axis), 1)
        steps = op("Unsqueeze", steps, [0, 3 - axis])
        return op("Min", op("Div", op("Mul", steps, tower.side), count), tower.side - 1)

    positions = op("Add", op("Mul", along(1), tower.side), along(2))
    return op("Reshape", op("Mul", positions, real), [0, -1])


def _attention(
    graph: Builder, blocks: Blocks, hidden: Padding, module: str, x: ir.Value
) -> ir.Value:
    def projected(name: str, value: ir.Value) -> ir.Value:
        return linear(graph, f"{module}.{name}_proj", value, blocks.width, blocks.width, True)

    q, k, v = (projected(name, x) for name in "qkv")
    return projected("out", attend(Nodes(graph, module), q, k, v, blocks, hidden))
