"""Reading a packed matrix's rows as floats: the inverse of packing.py."""

from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.engine.plan import BLOCK, PANEL, PLAIN, Tensor

_FLOATS: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype("f4"),
    "fp16": np.dtype("f2"),
    "bf16": np.dtype("u2"),
}


def read_rows(
    matrix: Tensor, weights: memoryview, rows: npt.NDArray[np.intp]
) -> npt.NDArray[np.float32]:
    """Every panel from the first of `rows` to the last is unpacked, so they should lie close."""
    first, end = int(rows.min()) // PANEL, int(rows.max()) // PANEL + 1
    size = _panel_bytes(matrix)
    data = np.frombuffer(weights, np.uint8, (end - first) * size, matrix.offset + first * size)
    panels = data.reshape(-1, size)
    values: npt.NDArray[Any]
    if matrix.storage in _FLOATS:
        values = panels.view(_FLOATS[matrix.storage]).reshape(len(panels), -1, PANEL)
        if matrix.storage == "bf16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
    else:
        values = _dequantized(matrix, panels)
    lines = values[rows // PANEL - first, : matrix.columns, rows % PANEL]
    return lines.astype(np.float32, copy=False)


def _group_bytes(matrix: Tensor) -> tuple[int, int, int]:
    """Of one group's scales, zero points and codes, in a panel."""
    size, scales, zero_points = matrix.blocks
    codes = size // 2 if matrix.storage == "q4" else size
    return PANEL * _FLOATS[scales].itemsize, PANEL * zero_points, PANEL * codes


def _panel_bytes(matrix: Tensor) -> int:
    if matrix.storage in _FLOATS:
        return matrix.columns * PANEL * _FLOATS[matrix.storage].itemsize
    size, fields = matrix.blocks.size, _group_bytes(matrix)
    left_out = -matrix.columns % size // BLOCK * BLOCK * fields[-1] // size
    used = -(-matrix.columns // size) * sum(fields) - left_out
    return used + -used % 64


def _dequantized(matrix: Tensor, panels: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
    """[panels, inputs, the panel's rows]."""
    scale_bytes, zero_bytes, code_bytes = fields = _group_bytes(matrix)
    count, nibbles = -(-matrix.columns // matrix.blocks.size), matrix.storage == "q4"
    whole = count * sum(fields)
    groups = np.pad(panels[:, :whole], [(0, 0), (0, max(0, whole - panels.shape[1]))])
    groups = groups.reshape(len(panels), count, -1)
    if matrix.blocks == PLAIN:
        codes, header = np.split(groups, [code_bytes], axis=-1)
    else:
        header, codes = np.split(groups, [scale_bytes + zero_bytes], axis=-1)
    scales = header[..., :scale_bytes].copy().view(_FLOATS[matrix.blocks.scales])
    zeros: Any = 8 if nibbles else 128
    if zero_bytes:
        zeros = header[:, :, None, scale_bytes:] ^ (0 if nibbles else 128)
    quads = codes.reshape(len(panels), count, -1, PANEL, 4)
    if nibbles:
        quads = np.stack([quads & 15, quads >> 4], axis=3)
    inputs = quads.swapaxes(-1, -2).reshape(len(panels), count, -1, PANEL).astype(np.float32)
    values: npt.NDArray[Any] = (inputs - zeros) * scales[:, :, None]
    return values.reshape(len(panels), -1, PANEL)
