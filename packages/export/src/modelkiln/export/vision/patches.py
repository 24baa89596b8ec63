"""Qwen's encoder: patches of images of any size in, one row for each token out."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.export.graph.builder import FLOAT, INT64, MICROSOFT, Builder
from modelkiln.export.graph.layers import linear
from modelkiln.export.graph.rotary import rotate
from modelkiln.export.vision.attention import Padding, attend, padding
from modelkiln.export.vision.blocks import BlockNames, block, norm, patch_convolution
from modelkiln.export.vision.description import Blocks, GridTower
from modelkiln.export.vision.grid import Grid, Groups
from modelkiln.export.vision.nodes import Nodes

_NAMES = BlockNames("norm1", "attn", "norm2")
# The longest side of an image, in patches. The usual preprocessor gives at most 3,620.
_MAX_SIDE = 4096


@dataclass(frozen=True)
class _Batch:
    """All that the blocks share about one way of grouping the patches."""

    groups: Groups
    hidden: Padding | None
    cos: ir.Value  # [groups * size, pairs]; standard: [groups, size, 1, pairs]
    sin: ir.Value
    rows: ir.Value | None  # [groups, size]: which row of those a patch takes


def build_patch_encoder(graph: Builder, tower: GridTower, hidden_size: int) -> None:
    values = tower.channels * tower.frames * tower.patch**2
    pixels = graph.input("pixel_values", FLOAT, ["num_patches", values])
    sizes = graph.input(tower.grid_input, INT64, ["num_images", 3])
    features = encode_patches(graph, tower, hidden_size, pixels, sizes, alone=False)
    graph.output("image_features", features, ["num_features", hidden_size])


def encode_patches(
    graph: Builder,
    tower: GridTower,
    hidden_size: int,
    pixels: ir.Value,
    sizes: ir.Value,
    *,
    alone: bool,
) -> ir.Value:
    """[tokens, hidden_size]. `alone` promises one image, so that whole images need no padding."""
    new_names = "model.visual.patch_embed.proj.weight" in graph.tensors
    prefix = "model.visual" if new_names else "visual"
    blocks, op = tower.blocks, Nodes(graph, prefix)
    grid = Grid(op, sizes, op("Gather", op("Shape", pixels), 0), tower)
    x = _embedded(op, f"{prefix}.patch_embed.proj", tower, pixels)
    places = op("Concat", op("Unsqueeze", grid.row, [1]), op("Unsqueeze", grid.column, [1]), axis=1)

    # By whether they are windows.
    kinds = sorted({index in tower.windowed for index in range(blocks.depth)})
    groups = {windows: grid.windows() if windows else grid.frames() for windows in kinds}
    # Nothing needs transformers' order, window by window, but then the blocks can be compared.
    order = grid.order_of(groups[True]) if True in groups else None
    if order:
        x, places = op("Gather", x, order.sources), op("Gather", places, order.sources)
        groups = {windows: order.applied(op, found) for windows, found in groups.items()}
    tables = [op.value(table) for table in _rotary_tables(tower)]
    batches = {}
    for windows, found in groups.items():
        scope = f"{prefix}.{'windows' if windows else 'images'}"
        hidden = padding(graph, scope, found.real, blocks) if windows or not alone else None
        batches[windows] = _batch(op, blocks, found, hidden, places, tables)

    for index in range(blocks.depth):
        attention = partial(_attention, graph, blocks, batches[index in tower.windowed])
        x = block(graph, f"{prefix}.blocks.{index}", x, blocks, _NAMES, attention)
    if order:
        x = op("Gather", x, order.targets)

    width = blocks.width * tower.merge**2
    x = op("Reshape", norm(graph, f"{prefix}.merger.ln_q", x, blocks), [-1, width])
    x = op("Gelu", linear(graph, f"{prefix}.merger.mlp.0", x, width, width, True))
    return linear(graph, f"{prefix}.merger.mlp.2", x, width, hidden_size, True)


def _embedded(op: Nodes, module: str, tower: GridTower, pixels: ir.Value) -> ir.Value:
    """[patches, width]. The 3-D convolution is written as a pointwise one over a row of patches,
    which is one matrix product. It stays a Conv so that 4-bit modes leave it alone.
    """
    width, kernel = tower.blocks.width, (tower.channels, tower.frames, tower.patch, tower.patch)
    weight = op("Reshape", op.graph.weight(f"{module}.weight", width, *kernel), [width, -1, 1, 1])
    row = op("Unsqueeze", op("Transpose", pixels, perm=[1, 0]), [0, 2])
    x = patch_convolution(op.graph, module, (row, weight), 1, tower.blocks)
    return op("Squeeze", x, [0])


def _rotary_tables(tower: GridTower) -> list[npt.NDArray[np.float32]]:
    """cos and sin, [side, head_dim / 4]: half of a head's pairs turn by row and half by column."""
    pairs = tower.blocks.head_dim // 4
    periods = (tower.theta ** (np.arange(pairs) / pairs)).astype(np.float32)
    angles = np.outer(np.arange(_MAX_SIDE, dtype=np.float32), 1 / periods)
    return [np.cos(angles), np.sin(angles)]


def _batch(
    op: Nodes,
    blocks: Blocks,
    groups: Groups,
    hidden: Padding | None,
    places: ir.Value,
    tables: list[ir.Value],
) -> _Batch:
    pairs, places = blocks.head_dim // 2, op("Gather", places, groups.members)
    shape = [-1, pairs] if op.graph.fused else [0, 0, 1, pairs]
    cos, sin = (op("Reshape", op("Gather", table, places), shape) for table in tables)
    rows = None
    if op.graph.fused:
        rows = op("Range", 0, op("Size", groups.members), 1)
        rows = op("Reshape", rows, op("Shape", groups.members))
    return _Batch(groups, hidden, cos, sin, rows)


def _attention(graph: Builder, blocks: Blocks, batch: _Batch, module: str, x: ir.Value) -> ir.Value:
    op, width = Nodes(graph, module), blocks.width
    qkv = linear(graph, f"{module}.qkv", x, width, 3 * width, True)
    qkv = op("Gather", qkv, batch.groups.members)
    q, k, v = graph.node("Split", module, qkv, op.value([width] * 3), outputs="qkv", axis=2).outputs
    q, k = _rotated(op, q, blocks, batch), _rotated(op, k, blocks, batch)
    y = op("Reshape", attend(op, q, k, v, blocks, batch.hidden), [-1, width])
    return linear(graph, f"{module}.proj", op("Gather", y, batch.groups.places), width, width, True)


def _rotated(op: Nodes, x: ir.Value, blocks: Blocks, batch: _Batch) -> ir.Value:
    cos, sin = batch.cos, batch.sin
    if batch.rows is not None:
        settings = {"num_heads": blocks.heads, "rotary_embedding_dim": blocks.head_dim}
        return op("RotaryEmbedding", x, batch.rows, cos, sin, domain=MICROSOFT, **settings)
    x = op("Reshape", x, [0, 0, blocks.heads, blocks.head_dim])
    x = rotate(op.graph, op.scope, x, cos, sin, blocks.head_dim // 2, blocks.head_dim)
    return op("Reshape", x, [0, 0, blocks.width])
