"""Matrices with other blocks than the plain ones, packed from the words of csrc/plan/layout.h."""

from typing import NamedTuple

import numpy as np
from kernel_reference import PANEL, ZERO_POINTS, no_tiny_halves, normal, padded

from modelkiln.engine.plan import Blocks


class Grouped(NamedTuple):
    storage: str
    blocks: Blocks
    codes: np.ndarray  # [rows, columns]
    scales: np.ndarray  # [rows, groups], in their stored type
    zeros: np.ndarray  # likewise, whether stored or not

    @classmethod
    def random(cls, rng, storage, blocks, rows, columns):
        middle, shape = ZERO_POINTS[storage], (rows, -(-columns // blocks.size))
        scales = no_tiny_halves(2 * normal(rng, *shape) / middle / columns**0.5)
        zeros = rng.integers(2 * middle, size=shape) if blocks.zero_points else middle
        return cls(
            storage,
            blocks,
            rng.integers(2 * middle, size=(rows, columns)),
            scales.astype("f2" if blocks.scales == "fp16" else "f4"),
            np.broadcast_to(zeros, shape),
        )

    @property
    def values(self):
        group = np.arange(self.codes.shape[1]) // self.blocks.size
        return (self.codes - self.zeros[:, group]) * self.scales[:, group].astype(np.float64)

    def stored_in(self, plan):
        tensor = plan.store(self.panels(), self.storage, *self.codes.shape)
        return tensor._replace(blocks=self.blocks)

    def panels(self):
        size, data = self.blocks.size, b""
        codes = padded(padded(self.codes, PANEL), min(size, 32), axis=1).astype(np.uint8)
        scales, zeros = padded(self.scales, PANEL), padded(self.zeros, PANEL)
        for rows in np.arange(len(codes)).reshape(-1, PANEL):
            for group in range(scales.shape[1]):
                data += scales[rows, group].tobytes()
                if self.blocks.zero_points:
                    less = 128 if self.storage == "q8" else 0
                    data += (zeros[rows, group] - less).astype(np.int8).tobytes()
                own = codes[rows, group * size : (group + 1) * size]
                quads = own.reshape(PANEL, -1, 4).swapaxes(0, 1)
                data += (quads if self.storage == "q8" else quads[::2] | quads[1::2] << 4).tobytes()
            data += bytes(-len(data) % 64)
        return data
