"""Qwen2-VL and Qwen2.5-VL: the image at about its own size, as one grid of patches."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from modelkiln.contract.errors import LimitError
from modelkiln.engine.vision.settings import BICUBIC, Configs, Pixels
from modelkiln.engine.vision.tiling import Feeds, Layout

if TYPE_CHECKING:
    from PIL.Image import Image

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MAX_RATIO = 200
_MOST_SIZE = 64  # of a patch, a cell in patches, and a clip in frames
_MOST_ENLARGED = 1 << 24  # pixels


class Qwen2VL:
    """A feature stands for a cell, which is a square of `merge_size` patches a side."""

    token = "<|image_pad|>"
    processor_types: tuple[str, ...] = ("Qwen2VL", "Qwen2_5_VL")
    least_features = 1

    def __init__(self, configs: Configs, max_features: int | None) -> None:
        image, tower = configs.image, configs.model.section("vision_config")
        self._pixels = Pixels.read(image, BICUBIC, _MEAN, _STD)
        self._patch = tower.count("patch_size", 14, _MOST_SIZE)
        self._merge = tower.count("spatial_merge_size", 2, _MOST_SIZE)
        self._frames = tower.count("temporal_patch_size", 2, _MOST_SIZE)
        image.same_as_model("patch_size", self._patch)
        image.same_as_model("merge_size", self._merge)
        image.same_as_model("temporal_patch_size", self._frames)
        self._cell = self._patch * self._merge
        # Both bounds count pixels, under any of the three names that they have had.
        size = image.section("size")
        least = size.count("min_pixels", 3136, _MOST_ENLARGED)
        least = size.count("shortest_edge", least, _MOST_ENLARGED)
        most = size.count("longest_edge", size.count("max_pixels", 1003520))
        size.finish()
        self._least = image.count("min_pixels", least, _MOST_ENLARGED)
        self._most = image.count("max_pixels", most)
        image.check_enlarging(self._least // self._cell**2)
        self._max_features = max_features
        # A thin strip is rounded up to whole cells, which can take it past a small bound.
        strip = 2 * max(self._least // self._cell**2, _MAX_RATIO) + _MAX_RATIO
        self.most_tokens = max(self._most // self._cell**2, strip)

    def layout(self, height: int, width: int) -> Layout:
        rows, columns = self._cells(height, width)
        full = math.prod(self._between(height, width, self._least, self._most))
        return Layout(self.token * (rows * columns), rows * columns, full, 1, columns)

    def feeds(self, image: "Image") -> Iterator[Feeds]:
        """A line for each patch, cell by cell. A still image is a clip of identical frames."""
        import numpy as np

        rows, columns = self._cells(image.height, image.width)
        merge, patch = self._merge, self._patch
        image = self._pixels.resize(image, rows * self._cell, columns * self._cell)
        pixels = self._pixels.normalise(image).reshape(3, rows, merge, patch, columns, merge, patch)
        patches = np.einsum("krmycnx->rcmnkyx", pixels).reshape(-1, 3, 1, patch * patch)
        yield {
            "pixel_values": patches.repeat(self._frames, axis=2).reshape(len(patches), -1),
            "grid_thw": np.array([[1, rows * merge, columns * merge]], np.int64),
        }

    def _cells(self, height: int, width: int) -> tuple[int, int]:
        if max(height, width) > _MAX_RATIO * min(height, width):
            raise LimitError(
                f"An image is {width:,} x {height:,}, but this model takes none with one side "
                f"over {_MAX_RATIO} times the other. Crop it."
            )
        rows, columns = self._between(height, width, self._least, self._most)
        limit = self._max_features
        if limit is not None and rows * columns > limit:
            rows, columns = self._shrunk(height, width, limit * self._cell**2)
        # Only a strip that is one cell thick can still be over the limit.
        return min(rows, limit or rows), min(columns, limit or columns)

    def _between(self, height: int, width: int, least: int, most: int) -> tuple[int, int]:
        cell = self._cell
        rows, columns = round(height / cell), round(width / cell)
        if (area := rows * columns * cell**2) > most:
            return self._shrunk(height, width, most)
        if area < least:
            growth = math.sqrt(least / (height * width))
            return math.ceil(height * growth / cell), math.ceil(width * growth / cell)
        return rows, columns

    def _shrunk(self, height: int, width: int, area: int) -> tuple[int, int]:
        excess = math.sqrt(height * width / area)
        return max(int(height / excess / self._cell), 1), max(int(width / excess / self._cell), 1)
