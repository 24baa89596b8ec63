"""SmolVLM and Idefics3: square tiles, row by row, and then the whole image as one more tile."""

import math
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from modelkiln.engine.vision.settings import LANCZOS, Configs, Pixels
from modelkiln.engine.vision.tiling import Feeds, Layout

if TYPE_CHECKING:
    from PIL.Image import Image

_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096  # whatever the config asks for
_TAG_TOKENS = 12  # before a tile: the fence, and a tag that some tokenizers spell out

Size = tuple[int, int]  # height, width


class Idefics3:
    token = "<image>"
    processor_types: tuple[str, ...] = ("Idefics3", "SmolVLM")

    def __init__(self, configs: Configs, max_features: int | None) -> None:
        image, tower = configs.image, configs.model.section("vision_config")
        self._pixels = Pixels.read(image, LANCZOS, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
        self._split = image.flag("do_image_splitting")
        size, tile = image.section("size"), image.section("max_image_size")
        self._edge = size.count("longest_edge", 1456)
        self._tile = tile.count("longest_edge", 364, _LONGEST_EDGE)
        size.finish()
        tile.finish()
        patches = self._tile // tower.count("patch_size", 32)
        merged, left = divmod(patches, configs.model.count("scale_factor", 2))
        if left or not merged:
            tile.refuse("longest_edge", self._tile)
        self.least_features = merged**2
        configs.processor.same_as_model("image_seq_len", self.least_features)
        self._max_features = max_features
        rows, columns = self._grid(self._scaled((1, 1), self._edge))
        self.most_tokens = (rows * columns + 1) * (self.least_features + _TAG_TOKENS)
        image.check_enlarging((rows * columns + 1) * self.least_features)

    def layout(self, height: int, width: int) -> Layout:
        rows, columns = self._grid(self._first_size(height, width))
        tile = self.token * self.least_features
        lines = [
            "".join(f"{_FENCE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        text, passes = f"{grid}{_FENCE}{_WHOLE}{tile}{_FENCE}", rows * columns + 1
        full = math.prod(self._grid(self._scaled((height, width), self._edge))) + 1
        return Layout(text, passes * self.least_features, full * self.least_features, passes)

    def feeds(self, image: "Image") -> Iterator[Feeds]:
        """A tile a pass: one is already a large matrix product, and more only cost memory."""
        import numpy as np

        mask = np.ones((1, 1, self._tile, self._tile), bool)
        for tile in self._tiles(image):
            pixels = self._pixels.normalise(tile)[None, None]
            yield {"pixel_values": pixels, "pixel_attention_mask": mask}

    def _tiles(self, image: "Image") -> Iterator["Image"]:
        # Each resize starts from the one before, as it did when the model was trained.
        size, side = self._first_size(image.height, image.width), self._tile
        image = self._pixels.resize(image, *size)
        rows, columns = self._grid(size)
        if rows:
            image = self._pixels.resize(image, rows * side, columns * side)
        for top, left in product(range(0, rows * side, side), range(0, columns * side, side)):
            yield image.crop((left, top, left + side, top + side))
        yield self._pixels.resize(image, side, side)

    def _first_size(self, height: int, width: int) -> Size:
        """At the config's longest edge, or the most whole tiles that `max_features` allows."""
        edge = self._edge
        while True:
            size = self._scaled((height, width), edge)
            rows, columns = self._grid(size)
            features = (rows * columns + 1) * self.least_features
            if not rows or self._max_features is None or features <= self._max_features:
                return size
            edge = (max(rows, columns) - 1) * self._tile

    @staticmethod
    def _scaled(size: Size, edge: int) -> Size:
        height, width = _with_longest(size, edge)
        if size[1] >= size[0]:
            height = max(height + height % 2, 1)
        else:
            width = max(width + width % 2, 1)
        if max(height, width) > _LONGEST_EDGE:
            height, width = _with_longest((height, width), _LONGEST_EDGE)
        return max(height, 1), max(width, 1)

    def _grid(self, size: Size) -> Size:
        """Rows and columns of tiles, which are none for an image that is a single tile."""
        side = self._tile
        if not self._split or max(size) <= side:
            return 0, 0
        height, width = _with_longest(size, -(-max(size) // side) * side)
        return -(-height // side), -(-width // side)


def _with_longest(size: Size, edge: int) -> Size:
    """The short side is rounded down from the float that transformers computes."""
    ratio = size[1] / size[0]
    return (int(edge / ratio), edge) if ratio >= 1 else (edge, int(edge * ratio))
