"""8-bit weights for activations that are rounded to uint8 as the graph runs.

The nodes and the rounding are those of onnxruntime's `quantize_dynamic`, so its fusions apply.
That function loads a whole model, and passes over a weight behind a Cast or a Transpose.
"""

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.quantize.blocks import Floats, Matrix, WeightError
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.modes import DYNAMIC
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.sites import Site

OPSET = 11  # the first with DynamicQuantizeLinear
_MUCH = 0.03  # of a weight. One scale costs Gaussian values about 1%, and 2% at 7 bits

FLOAT = ir.DataType.FLOAT
Array = npt.NDArray[Any]


class Dynamic:
    """Stores matrices, and puts integer operators in the place of their readers."""

    def __init__(self, editor: Editor, pool: Executor) -> None:
        self._editor, self._pool = editor, pool
        self._rounded: dict[tuple[ir.Value, ir.Graph | None], list[ir.Value]] = {}

    def store(self, matrix: Matrix, sites: list[Site]) -> list[ir.Value]:
        """Codes, scales and zero points. A table has its codes by row, a linear by column."""
        convolves = sites[0].node.op_type == "Conv"
        # ConvInteger takes one zero point, and in older runtimes only uint8 weights.
        symmetric = matrix.signed or (convolves and matrix.per_channel)
        dtype = ir.DataType.INT8 if matrix.signed and not convolves else ir.DataType.UINT8
        by_column = not convolves and all(site.is_linear for site in sites)
        shape = matrix.kernel or (matrix.shape[::-1] if by_column else matrix.shape)
        channels = (matrix.rows,) if matrix.per_channel else ()
        shapes = (shape, channels, () if convolves else channels)

        def compute() -> list[Array]:
            codes, scales, zeros = _quantize(matrix, symmetric, dtype, self._pool)
            arrays = (codes.T if by_column else codes, scales, zeros[:1] if convolves else zeros)
            return [
                np.array(a, order="C", copy=None).reshape(s)
                for a, s in zip(arrays, shapes, strict=True)
            ]

        names = [f"{matrix.name}.int8.{part}" for part in ("codes", "scales", "zero_points")]
        return self._editor.store_together(
            compute, zip(names, (dtype, FLOAT, dtype), shapes, strict=True)
        )

    def multiply(
        self, site: Site, activations: ir.Value, stored: list[ir.Value], by_row: bool
    ) -> tuple[ir.Value, ir.Value]:
        """The integer product, and the float result."""
        node, add, (codes, scales, zeros) = site.node, self._editor.add, stored
        x, x_scale, x_zero = self._round(site, activations)
        if kernel := site.matrix.kernel:
            core = add(node, "ConvInteger", [x, codes, x_zero, zeros], dict(node.attributes))
            if site.matrix.per_channel:
                scales = self._by_channel(site, scales, len(kernel) - 2)
        else:
            codes = add(node, "Transpose", [codes], {"perm": [1, 0]}) if by_row else codes
            core = add(node, "MatMulInteger", [x, codes, x_zero, zeros])
        sums = add(node, "Cast", [core], {"to": int(FLOAT)})
        result = self._narrowed(site, add(node, "Mul", [sums, add(node, "Mul", [x_scale, scales])]))
        if kernel and (bias := input_at(node, 2)) is not None:
            result = add(node, "Add", [result, self._by_channel(site, bias, len(kernel) - 2)])
        return core, result

    def look_up(self, site: Site, stored: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        """The gathered codes, and the rows that they stand for."""
        node, add, ids = site.node, self._editor.add, site.node.inputs[1]
        codes, scales, zeros = stored
        gathered = add(node, "Gather", [codes, ids])
        if not site.matrix.per_channel:
            rows = add(node, "DequantizeLinear", [gathered, scales, zeros])
            return gathered, self._narrowed(site, rows)
        scales, zeros = (
            add(node, "Gather", [self._by_channel(site, v, 1), ids]) for v in stored[1:]
        )
        levels = [add(node, "Cast", [value], {"to": int(FLOAT)}) for value in (gathered, zeros)]
        return gathered, self._narrowed(site, add(node, "Mul", [add(node, "Sub", levels), scales]))

    def _round(self, site: Site, x: ir.Value) -> list[ir.Value]:
        if (key := (x, site.node.graph)) not in self._rounded:
            if site.dtype != FLOAT:
                x = self._editor.add(site.node, "Cast", [x], {"to": int(FLOAT)})
            self._rounded[key] = self._editor.add_several(
                site.node, "DynamicQuantizeLinear", [x], 3
            )
        return self._rounded[key]

    def _narrowed(self, site: Site, value: ir.Value) -> ir.Value:
        if site.dtype == FLOAT:
            return value
        return self._editor.add(site.node, "Cast", [value], {"to": int(site.dtype)})

    def _by_channel(self, site: Site, vector: ir.Value, axes: int) -> ir.Value:
        """`vector` with that many axes of size 1 after its own."""
        shape = self._editor.store(
            f"{site.matrix.name}.shape", np.array([-1] + [1] * axes, np.int64)
        )
        return self._editor.add(site.node, "Reshape", [vector, shape])


def advice(matrices: Iterable[Matrix], settings: Settings) -> str | None:
    """What to say of written matrices that lost much to the default of one scale each."""
    errors = [m.error for m in matrices if m.scheme == DYNAMIC and m.error is not None]
    lossy = sum(error.squared_error > _MUCH**2 * error.squared_norm for error in errors)
    if not lossy or settings.per_channel is not None:
        return None
    return (
        f"with one scale for a whole matrix, {lossy} of {len(errors)} weights are off by more "
        f"than {_MUCH:.0%}. --per_channel usually loses much less, at nearly the same size."
    )


def _quantize(
    matrix: Matrix, symmetric: bool, dtype: ir.DataType, pool: Executor
) -> tuple[Array, Floats, Array]:
    """Codes [rows, columns], with a scale and a zero point for each row or for them all."""
    ranges = matrix.map_values(
        lambda _, rows: (rows.min(1, initial=0), rows.max(1, initial=0)), pool
    )
    low, high = (np.concatenate(ends).astype(np.float64) for ends in zip(*ranges, strict=True))
    if not matrix.per_channel:
        low, high = low.min(keepdims=True), high.max(keepdims=True)
    least, most = 0, 127 if matrix.reduced else 255
    if symmetric:
        high = np.maximum(high, -low)
        reach, middle = 64 if matrix.reduced else 127, 0 if dtype == ir.DataType.INT8 else 128
        low, least, most = -high, middle - reach, middle + reach
    steps = (high - low) / (most - least)
    steps[steps < np.finfo(np.float32).tiny] = 1
    zeros = np.full_like(steps, (least + most) // 2) if symmetric else np.round(-low / steps)
    scales, offsets = (
        np.broadcast_to(column.astype(np.float32)[:, None], (matrix.rows, 1))
        for column in (steps, zeros)
    )
    codes = np.empty(matrix.shape, dtype.numpy())

    def work(rows: slice, values: Floats) -> WeightError:
        levels = np.clip(np.rint(values / scales[rows]) + offsets[rows], least, most)
        codes[rows] = levels
        return matrix.error_of(rows, values, (levels - offsets[rows]) * scales[rows])

    matrix.error = WeightError.total(matrix.map_values(work, pool))
    return codes, steps.astype(np.float32), zeros.astype(dtype.numpy())
