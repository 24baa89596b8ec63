"""Inputs to measure a graph on: the user's, and for the rest values made up from their names."""

import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import DamagedFileError, InputError

Array = npt.NDArray[Any]
Shape = tuple[int, ...]

_TOKENS = 16  # also a grid of 4 by 4 patches
_IMAGE_SIDE = 224

# The first pattern that is found in "<input>/<axis number>/<axis name>" gives a free axis its size.
_SIZES = (
    (r"/\d+/batch\w*$|/\d+/num_images", 1),
    (r"^past\w*.*/[1-9]/", 0),
    (r"/\d+/.*channel", 3),
    (r"/\d+/.*(height|width)|^(pixel|image)\w*/[2-9]/", _IMAGE_SIDE),
    (r"/\d+/.*(patch|token|seq)", _TOKENS),
    (r"/0/", 1),
    (r"", _TOKENS),
)

_Fill = Callable[[np.random.Generator, Shape], Any]
_FLOATS: tuple[tuple[str, _Fill], ...] = (
    (r"^past|bias|factor", lambda _random, _shape: 0),
    (r"mask", lambda _random, _shape: 1),
    (r"position", lambda _random, shape: np.arange(shape[-1]) if shape else 0),
    (r"embeds?$|hidden_states", lambda random, shape: random.normal(0, 0.05, shape)),
    (r"pixel", lambda random, shape: random.random(shape)),
    (r"", lambda random, shape: random.standard_normal(shape, np.float32)),
)
_INTEGERS: tuple[tuple[str, _Fill], ...] = (
    (r"input_ids$", lambda random, shape: random.integers(0, 1000, shape)),
    (r"mask", lambda _random, _shape: 1),
    (r"position", lambda _random, shape: np.arange(shape[-1]) if shape else 0),
    (r"grid_thw", lambda _random, _shape: [1, 4, 4]),
    (r"^ids_len$", lambda _random, _shape: _TOKENS),
    (r"", lambda _random, _shape: 0),
)


def read_samples(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"Cannot read the inputs {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedFileError(
            f"{path} is not an .npz file of plain arrays. Write it with numpy.savez."
        ) from error


def sample_inputs(graph: ir.Graph, given: Mapping[str, Array]) -> dict[ir.Value, Array]:
    """A value for each input that is given, or whose type and rank are declared."""
    random, samples = np.random.default_rng(0), {}
    for value in graph.inputs:
        name = value.name or ""
        if not isinstance(value.type, ir.TensorType):
            continue
        dtype = value.type.dtype
        if name in given:
            samples[value] = given[name].astype(dtype.numpy(), copy=False)
        elif value.const_value is None and value.shape is not None:
            shape = tuple(_size(name, axis, size) for axis, size in enumerate(value.shape))
            fills = _FLOATS if dtype.is_floating_point() else _INTEGERS
            fill = next(fill for pattern, fill in fills if re.search(pattern, name))
            samples[value] = np.full(shape, fill(random, shape)).astype(dtype.numpy())
    return samples


def _size(name: str, axis: int, size: int | ir.SymbolicDim) -> int:
    if isinstance(size, int) and size >= 0:
        return size
    return next(count for pattern, count in _SIZES if re.search(pattern, f"{name}/{axis}/{size}"))
