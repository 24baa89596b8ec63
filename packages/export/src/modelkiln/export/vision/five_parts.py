"""Qwen2-VL as the five graphs, A to E, that Android and browser apps drive.

The names, order and types of the inputs and outputs are those that the apps feed. ONNX cannot give
an input and an output one name, hence the inputs that end in `.1`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.builder import FLOAT, INT32, INT64, Builder
from modelkiln.export.graph.decoder import decoder_layers, embed, head
from modelkiln.export.options import FixedSizes
from modelkiln.export.vision.description import GridTower
from modelkiln.export.vision.nodes import Nodes
from modelkiln.export.vision.patches import encode_patches
from modelkiln.export.vision.preprocessor import Normalisation

HALF = ir.DataType.FLOAT16
# With its output, a Concat of this many binds the 8 buffers that WebGPU grants by default.
_CONCAT_INPUTS = 7


@dataclass(frozen=True)
class FiveParts:
    decoder: Decoder
    tower: GridTower
    sizes: FixedSizes
    normalisation: Normalisation

    def image(self, graph: Builder) -> None:
        """A: resize, normalise, cut into patches and encode."""
        op, tower, hidden_size = Nodes(graph, "image"), self.tower, self.decoder.hidden_size
        channels, merge, patch = tower.channels, tower.merge, tower.patch
        down, across = self.sizes.image_tokens(tower)
        size = self.sizes.input_size or ("height", "width")
        x = graph.input("pixel_values", FLOAT, [1, channels, *size])
        # Without antialiasing, which onnxruntime's WebGPU operator refuses.
        x = graph.node(
            "Resize",
            op.scope,
            *(x, None, None, op.value([1, channels, *self.sizes.image_size])),
            mode="linear",
            coordinate_transformation_mode="align_corners",
        ).outputs[0]
        mean, deviation = (np.array(n, np.float32).reshape(-1, 1, 1) for n in self.normalisation)
        x = op("Div", op("Sub", x, mean), deviation)
        # To token row and column, patch row and column, channel, frame, pixel: in two steps, as
        # GPU kernels for Transpose stop at rank 6 or so.
        x = op("Reshape", x, [channels, down * merge, patch, across * merge, patch])
        x = op("Transpose", x, perm=[1, 3, 0, 2, 4])
        x = op("Reshape", x, [down, merge, across, merge * channels, patch**2])
        x = op("Tile", op("Transpose", x, perm=[0, 2, 1, 3, 4]), [1, 1, 1, 1, tower.frames])
        x = op("Reshape", x, [down * across * merge**2, -1])
        grid = op.value(np.array([[1, down * merge, across * merge]], np.int64))
        x = encode_patches(graph, tower, hidden_size, x, grid, alone=True)
        graph.output("image_embed", op("Cast", x, to=HALF), [down * across, hidden_size], HALF)

    def text(self, graph: Builder) -> None:
        """B: embed the first `ids_len` tokens."""
        op = Nodes(graph, "text")
        ids = graph.input("input_ids", INT32, [self.sizes.max_length])
        count = graph.input("ids_len", INT64, [1])
        x = embed(graph, self.decoder, op("Cast", op("Slice", ids, [0], count), to=INT64))
        x = self._padded(op, op("Cast", x, to=HALF), count, axis=0, rank=2)
        graph.output("hidden_states", x, self._hidden_shape, HALF)

    def positions(self, graph: Builder) -> None:
        """C: the positions of a prompt without an image."""
        op, length = Nodes(graph, "positions"), self.sizes.max_length
        table = np.tile(np.arange(length, dtype=np.float16), (1, 3, 1, 1))
        positions = op("Gather", table, graph.input("dummy", INT32, []))
        graph.output("position_ids", positions, [3, 1, length], HALF)

    def splice(self, graph: Builder) -> None:
        """D: put the image into the prompt, and give the positions of that and of all to come."""
        op, length, start = Nodes(graph, "splice"), self.sizes.max_length, self.sizes.image_position
        down, across = self.sizes.image_tokens(self.tower)
        text = graph.input("hidden_states.1", HALF, self._hidden_shape)
        image = graph.input("image_embed", HALF, [down * across, self.decoder.hidden_size])
        count = graph.input("ids_len", INT64, [1])
        # Apps differ in how they divide the rows after the image between these two.
        after = [graph.input(name, INT32, []) for name in ("ids_len_minus", "split_factor")]
        end = op("Add", op("Cast", op("Add", *after), to=INT64), [start])
        pieces = op("Slice", text, [0], [start]), image, op("Slice", text, [start], end)
        x = op("Slice", op("Concat", *pieces, axis=0), [0], count)
        x = self._padded(op, x, count, axis=0, rank=2)
        graph.output("hidden_states", x, self._hidden_shape, HALF)
        table = _image_positions(length, start, down, across)
        graph.output("position_ids", op("Identity", table), [3, 1, length], HALF)

    def decode(self, graph: Builder) -> None:
        """E: run `ids_len` rows on the first `history_len` of the cache, and choose a token.

        Attention is causal whatever `attention_mask` says. The positions are those of C or D from
        `history_len` on: apps pass a `pos_factor` that is off by one, or negative after an image.
        """
        op, decoder, length = Nodes(graph, "decode"), self.decoder, self.sizes.max_length
        cache_shape = [decoder.layers, decoder.kv_heads, length, decoder.head_dim]
        names = ("past_key_states", "past_value_states")
        x = graph.input("hidden_states", HALF, self._hidden_shape)
        graph.input("attention_mask", HALF, [1])
        caches = [graph.input(f"{name}.1", HALF, cache_shape) for name in names]
        history, count = (graph.input(name, INT64, [1]) for name in ("history_len", "ids_len"))
        positions = graph.input("position_ids", HALF, [3, 1, length])
        graph.input("pos_factor", HALF, [])

        total = op("Add", history, count)
        # Unlike Slice, Gather fails on a sequence that is longer than the cache. onnxruntime
        # would turn it into a Slice if its indices came straight from a Range.
        slots = op("Add", op("Range", 0, op("Squeeze", count), 1), history)
        positions = op("Gather", op("Cast", positions, to=INT64), slots, axis=2)
        x = op("Unsqueeze", op("Cast", op("Slice", x, [0], count), to=FLOAT), [0])
        mask = op("Expand", 1, op("Concat", [1], total, axis=0))
        caches = [op("Slice", cache, [0], history, [2]) for cache in caches]

        def layer_of(cache: ir.Value, layer: int) -> ir.Value:
            return op("Cast", op("Slice", cache, [layer], [layer + 1], [0]), to=FLOAT)

        past = [(layer_of(caches[0], n), layer_of(caches[1], n)) for n in range(decoder.layers)]
        x, present = decoder_layers(graph, decoder, x, mask, positions, past)
        logits = head(graph, decoder, op("Slice", x, [-1], count, [1]))
        token = op("ArgMax", op("Reshape", logits, [-1]), keepdims=0)
        graph.output("max_logit_ids", op("Cast", token, to=INT32), [], INT32)
        for name, cache, layers in zip(names, caches, zip(*present, strict=True), strict=True):
            added = _stacked(op, [op("Slice", layer, history, total, [2]) for layer in layers])
            grown = op("Concat", cache, op("Cast", added, to=HALF), axis=2)
            graph.output(name, self._padded(op, grown, total, axis=2, rank=4), cache_shape, HALF)

    @property
    def _hidden_shape(self) -> list[int]:
        return [self.sizes.max_length, self.decoder.hidden_size]

    def _padded(self, op: Nodes, x: ir.Value, count: ir.Value, *, axis: int, rank: int) -> ir.Value:
        """With zeros after the `count` entries along `axis`, up to the maximum length."""
        missing = op("Sub", [self.sizes.max_length], count)
        pads = op("Concat", [0] * (rank + axis), missing, [0] * (rank - axis - 1), axis=0)
        return op("Pad", x, pads)


def _stacked(op: Nodes, layers: Sequence[ir.Value]) -> ir.Value:
    if len(layers) == 1:
        return layers[0]
    runs = [layers[n : n + _CONCAT_INPUTS] for n in range(0, len(layers), _CONCAT_INPUTS)]
    return _stacked(op, [op("Concat", *run, axis=0) if run[1:] else run[0] for run in runs])


def _image_positions(length: int, start: int, down: int, across: int) -> npt.NDArray[np.float16]:
    """M-RoPE's time, row and column, [3, 1, length]. Text resumes after the largest of those."""
    positions, end = np.tile(np.arange(length), (3, 1)), start + down * across
    positions[:, start:end] = start + np.indices((1, down, across)).reshape(3, -1)
    positions[:, end:] -= down * across - max(down, across)
    return positions[:, None].astype(np.float16)
