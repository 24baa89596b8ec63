"""An adapter as a runner reads it. `mk_lora` in csrc/runner_abi.h describes the layout."""

import math
import mmap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.engine.lora.fitting import Update
from modelkiln.engine.lowering.program import Floats
from modelkiln.engine.plan import PANEL, Op, Tensor
from modelkiln.engine.runners.abi import LORA, LORA_RANKS, LORA_STRIP, NONE, TYPES
from modelkiln.engine.weights import huge_pages

Array = npt.NDArray[Any]

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def pack_adapter(ops: Sequence[Op], updates: Sequence[Update]) -> mmap.mmap:
    by_op: defaultdict[int, list[Update]] = defaultdict(list)
    for update in updates:
        by_op[update.op].append(update)
    data = bytearray(len(ops) * LORA.size)

    def append(array: Array | None) -> int:
        if array is None:
            return NONE
        data.extend(bytes(-len(data) % _ALIGNMENT))
        offset = len(data)
        data.extend(array.tobytes())
        return offset

    for index, own in sorted(by_op.items()):
        weight = ops[index].weight
        assert weight is not None
        down, up, starts, gains = _joined(weight, own)
        rank, depth = len(down), up.shape[1]
        down = down.reshape(-1, LORA_RANKS, down.shape[1] // LORA_STRIP, LORA_STRIP).swapaxes(1, 2)
        storage, scale = "fp32", 1.0
        # Decoding is bound by the bytes that it reads, and quantized weights are far coarser.
        if weight.storage in ("q4", "q8"):
            (down, first), (up, second) = _halves(down), _halves(up)
            storage, scale = "fp16", first * second
        down_at, starts_at, up_at, gains_at = map(append, (down, starts, up, gains))
        fields = (down_at, up_at, starts_at, gains_at, TYPES[storage], rank, depth, scale)
        LORA.pack_into(data, index * LORA.size, *fields)
    return _in_huge_pages(data)


def _joined(
    weight: Tensor, updates: Sequence[Update]
) -> tuple[Floats, Floats, Array, Array | None]:
    """One `down` for all of an operation's modules, and for each strip its own part of `up`."""
    downs = {update.module: update.down for update in updates}
    down = np.concatenate(list(downs.values()))
    down = np.pad(down, [(0, -len(down) % LORA_RANKS), (0, -down.shape[1] % LORA_STRIP)])
    firsts = dict(zip(downs, np.cumsum([0, *map(len, downs.values())]), strict=False))

    rows = weight.rows + -weight.rows % PANEL
    up, gains = np.zeros((rows, len(down)), np.float32), np.ones(rows, np.float32)
    low, high = np.full(rows, len(down)), np.zeros(rows, int)
    for update in updates:
        first, end = firsts[update.module], firsts[update.module] + len(update.down)
        up[update.rows, first:end], low[update.rows], high[update.rows] = update.up, first, end
        if update.gains is not None:
            gains[update.rows] = update.gains
    low, high = low.reshape(-1, LORA_STRIP).min(axis=1), high.reshape(-1, LORA_STRIP).max(axis=1)
    depth = int((high - low).max())
    starts = np.minimum(low, len(down) - depth)
    strips = up.reshape(-1, LORA_STRIP, len(down)).swapaxes(1, 2)
    up = strips[np.arange(len(strips))[:, None], starts[:, None] + np.arange(depth)]
    starts = np.where(high, starts, NONE).astype(np.int32)
    return down, up, starts, gains if (gains != 1).any() else None


def _halves(values: Array) -> tuple[Array, float]:
    """The values as fp16 times a power of two, which keeps small ones clear of the subnormals."""
    exponent = max(math.frexp(float(np.abs(values).max()))[1], -40) - 10
    return np.ldexp(values, -exponent).astype(np.float16), 2.0**exponent


def _in_huge_pages(data: bytearray) -> mmap.mmap:
    size = len(data) + -len(data) % _HUGE_PAGE if len(data) > _HUGE_PAGE else len(data)
    memory = huge_pages(size)
    memory.write(data)
    return memory
