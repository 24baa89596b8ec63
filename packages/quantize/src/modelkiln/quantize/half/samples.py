"""Inputs to measure a graph on: the user's, and for the rest values made up from their names."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import DamagedFileError, InputError

Array = npt.NDArray[Any]
Shape = tuple[int, ...]

_TOKENS = 16  # also a grid of 4 by 4 patches
# The usual size of an image, and then one that more ways of cutting it divide.
_IMAGE_SIDES = (224, 448)

# A free axis is of the first kind whose pattern is found in "<input>/<axis number>/<axis name>".
# None is an image's side.
_AXES = {
    "batch": (r"/\d+/batch\w*$", 1),
    "images": (r"/\d+/num_images", 1),
    "past": (r"^past\w*.*/[1-9]/", 0),
    "channels": (r"/\d+/.*channel", 3),
    "width": (r"/\d+/.*width", None),
    "side": (r"/\d+/.*height|^(pixel|image)\w*/[2-9]/", None),
    "tokens": (r"/\d+/.*(patch|token|seq)", _TOKENS),
    "first": (r"/0/", 1),
    "other": (r"", _TOKENS),
}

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
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedFileError(
            f"{path} is not an .npz file of plain arrays. Write it with numpy.savez."
        ) from error


def check_samples(path: Path, given: Mapping[str, Array], inputs: Sequence[ir.Value]) -> None:
    """Refuse an array that none of `inputs` can take."""
    if not given:
        raise InputError(f"{path} holds no array. Name each after an input of the model.")
    for name, array in given.items():
        named = [value for value in inputs if value.name == name]
        if not named:
            names = ", ".join(dict.fromkeys(value.name or "" for value in inputs))
            raise InputError(
                f"{path} holds {name!r}, which is no input of the model. Its inputs are: {names}."
            )
        if not any(_fits(array, value) for value in named):
            raise InputError(
                f"{path} holds {name!r} as {array.dtype} {list(array.shape)}, but the model takes "
                f"{str(named[0].dtype).lower()} {named[0].shape or '[]'}."
            )


def attempts(graph: ir.Graph, given: Mapping[str, Array]) -> Iterator[dict[ir.Value, Array]]:
    """Inputs to try in turn, as a graph may have demands that its shapes do not declare."""
    tried = []
    for side in _IMAGE_SIDES:
        samples = _sample_inputs(graph, given, side)
        if (shapes := [array.shape for array in samples.values()]) not in tried:
            tried.append(shapes)
            yield samples


def _sample_inputs(graph: ir.Graph, given: Mapping[str, Array], side: int) -> dict[ir.Value, Array]:
    """A value for each input that is given, or whose type and rank are declared."""
    random, samples = np.random.default_rng(0), {}
    sizes: dict[str, int] = {}  # of each kind of axis, where the user has chosen one
    for value in graph.inputs:
        if value.dtype and value.name in given and _fits(array := given[value.name], value):
            samples[value] = array.astype(value.dtype.numpy(), copy=False)
            for axis, size in enumerate(value.shape or ()):
                sizes.setdefault(_kind(value, axis, size), array.shape[axis])
    sizes = {kind: side if n is None else n for kind, (_, n) in _AXES.items()} | sizes
    for value in graph.inputs:
        if value in samples or value.const_value is not None or value.shape is None:
            continue
        if isinstance(value.type, ir.TensorType):
            shape = tuple(
                sizes[_kind(value, axis, size)] if (fixed := _fixed(size)) is None else fixed
                for axis, size in enumerate(value.shape)
            )
            fills = _FLOATS if value.type.dtype.is_floating_point() else _INTEGERS
            fill = next(fill for pattern, fill in fills if re.search(pattern, value.name or ""))
            samples[value] = np.full(shape, fill(random, shape)).astype(value.type.dtype.numpy())
    return samples


def _fits(array: Array, value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType):
        return False
    counts = array.dtype.kind in "biu"
    if not counts and not (array.dtype.kind == "f" and value.type.dtype.is_floating_point()):
        return False
    if value.shape is None:
        return True
    sizes = zip(map(_fixed, value.shape), array.shape, strict=False)
    return array.ndim == len(value.shape) and all(fixed in (None, size) for fixed, size in sizes)


def _fixed(size: int | ir.SymbolicDim) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def _kind(value: ir.Value, axis: int, size: int | ir.SymbolicDim) -> str:
    if _fixed(size) is not None:
        return "fixed"
    text = f"{value.name}/{axis}/{size}"
    return next(kind for kind, (pattern, _) in _AXES.items() if re.search(pattern, text))
