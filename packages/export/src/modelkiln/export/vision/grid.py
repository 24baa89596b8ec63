"""Where each patch of Qwen's images lies, and which patches attend to one another.

The patches of all images come as one list: by image, by frame, by token in reading order, and
within a token's square in reading order. All arithmetic is in int64, which fp16 conversion leaves.
"""

from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.export.vision.description import GridTower
from modelkiln.export.vision.nodes import Nodes


@dataclass(frozen=True)
class Groups:
    """The patches as a batch of groups, each padded to the same size."""

    members: ir.Value  # [groups, size]: a patch's index; padding repeats some patch
    real: ir.Value  # bool [groups, size]
    places: ir.Value  # [patches]: where each is in the flattened batch


@dataclass(frozen=True)
class Order:
    """Another order of the patches."""

    sources: ir.Value  # [patches]: the old index of each
    targets: ir.Value  # [patches]: the new index of each

    def applied(self, op: Nodes, groups: Groups) -> Groups:
        members = op("Gather", self.targets, groups.members)
        return Groups(members, groups.real, op("Gather", groups.places, self.sources))


class Grid:
    def __init__(self, op: Nodes, sizes: ir.Value, patches: ir.Value, tower: GridTower) -> None:
        """`sizes` is [images, 3]: frames, rows and columns, in patches. `patches` counts them."""
        self._op, self._tower = op, tower
        # [images]
        self._frames, self._rows, self._columns = (op("Gather", sizes, n, axis=1) for n in range(3))
        self._area = op("Mul", self._rows, self._columns)
        counts = op("Mul", self._frames, self._area)
        # [patches]. If the two counts differ, the larger makes some Gather fail.
        self._index = op("Range", 0, op("Max", op("ReduceSum", counts, keepdims=0), patches), 1)
        past = op("GreaterOrEqual", op("Unsqueeze", self._index, [1]), op("CumSum", counts, 0))
        self._image = op("ReduceSum", op("Cast", past, to=ir.DataType.INT64), [1], keepdims=0)
        within = op("Sub", self._index, self._start(counts))
        self._frame, self._in_frame = self._divide(within, self._of_image(self._area))
        merge = tower.merge
        token, corner = self._divide(self._in_frame, merge**2)
        down, across = self._divide(token, self._of_image(op("Div", self._columns, merge)))
        lower, right = self._divide(corner, merge)
        self.row, self.column = self._join(down, merge, lower), self._join(across, merge, right)
        self._token = down, across, corner

    def frames(self) -> Groups:
        """One group for each image, or for each frame of a video."""
        op = self._op
        size = op("ReduceMax", self._area, keepdims=0)
        return self._groups(self._frames, self._frame, size, self._in_frame)

    def windows(self) -> Groups:
        """One group for each square window. Those at the right and bottom edges are cut short."""
        op, window, merge = self._op, self._tower.window, self._tower.merge
        tall, wide = (
            op("Div", op("Add", n, window - 1), window) for n in (self._rows, self._columns)
        )
        down, across, corner = self._token
        side = window // merge
        (window_row, down), (window_column, across) = (
            self._divide(n, side) for n in (down, across)
        )
        window_row = self._join(self._frame, self._of_image(tall), window_row)
        return self._groups(
            op("Mul", self._frames, op("Mul", tall, wide)),
            self._join(window_row, self._of_image(wide), window_column),
            window**2,
            self._join(self._join(down, side, across), merge**2, corner),
        )

    def order_of(self, groups: Groups) -> Order:
        """The patches group by group."""
        op = self._op
        real = op("Squeeze", op("NonZero", op("Reshape", groups.real, [-1])), [0])
        sources = op("Gather", op("Reshape", groups.members, [-1]), real)
        return Order(sources, op("ScatterElements", self._index, sources, self._index))

    def _groups(
        self, counts: ir.Value, group: ir.Value, size: ir.Value | int, slot: ir.Value
    ) -> Groups:
        """`counts` is each image's number of groups. A patch's `group` counts within its image."""
        op = self._op
        places = self._join(op("Add", self._start(counts), group), size, slot)
        total = op("ReduceSum", counts, keepdims=1)
        empty = op("Expand", [-1], op("Mul", total, size))
        members = op("ScatterElements", empty, places, self._index)
        members = op("Reshape", members, op("Concat", total, [-1], axis=0))
        return Groups(op("Max", members, 0), op("GreaterOrEqual", members, 0), places)

    def _of_image(self, values: ir.Value) -> ir.Value:
        return self._op("Gather", values, self._image)

    def _start(self, counts: ir.Value) -> ir.Value:
        """For each patch, the sum of `counts` over the images before its own."""
        return self._of_image(self._op("CumSum", counts, 0, exclusive=1))

    def _divide(self, x: ir.Value, by: ir.Value | int) -> tuple[ir.Value, ir.Value]:
        return self._op("Div", x, by), self._op("Mod", x, by)

    def _join(self, quotient: ir.Value, by: ir.Value | int, remainder: ir.Value) -> ir.Value:
        return self._op("Add", self._op("Mul", quotient, by), remainder)
