"""Inputs to measure a graph on: the user's, and for the rest values made up from their names."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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

_EMBEDDED = r"embeds?$|hidden_states"
_Fill = Callable[[np.random.Generator, Shape], Any]
_FLOATS: tuple[tuple[str, _Fill], ...] = (
    (r"^past|bias|factor", lambda _random, _shape: 0),
    (r"mask", lambda _random, _shape: 1),
    (r"position", lambda _random, shape: np.arange(shape[-1]) if shape else 0),
    (_EMBEDDED, lambda random, shape: random.normal(0, 0.05, shape)),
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


@dataclass(frozen=True)
class Samples:
    given: Mapping[str, Array]  # by the user
    embeddings: Array | None = None  # some rows of the token table, which another part holds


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


def attempts(graph: ir.Graph, samples: Samples) -> Iterator[dict[ir.Value, Array]]:
    """Inputs to try in turn, as a graph may have demands that its shapes do not declare.

    An input is left out if it is not given, and its type or rank is not declared.
    """
    given: dict[ir.Value, Array] = {}
    chosen: dict[str, int] = {}  # the size of each kind of axis that the user's arrays have
    for value in graph.inputs:
        array = samples.given.get(value.name or "")
        if array is not None and value.dtype and _fits(array, value):
            given[value] = array.astype(value.dtype.numpy(), copy=False)
            for axis, size in enumerate(value.shape or ()):
                chosen.setdefault(_kind(value, axis, size), array.shape[axis])
    others = [
        value
        for value in graph.inputs
        if value not in given and value.const_value is None and value.shape is not None
        if isinstance(value.type, ir.TensorType)
    ]
    tried = []
    for side in _IMAGE_SIDES:
        sizes = {kind: side if n is None else n for kind, (_, n) in _AXES.items()} | chosen
        if (shapes := {value: _shape(value, sizes) for value in others}) not in tried:
            tried.append(shapes)
            yield given | {v: _made_up(v, shape, samples.embeddings) for v, shape in shapes.items()}


def _shape(value: ir.Value, sizes: Mapping[str, int]) -> Shape:
    return tuple(
        sizes[_kind(value, axis, size)] if (fixed := _fixed(size)) is None else fixed
        for axis, size in enumerate(value.shape or ())
    )


def _made_up(value: ir.Value, shape: Shape, embeddings: Array | None) -> Array:
    name, dtype = value.name or "", value.dtype
    assert dtype is not None
    # A decoder's largest activations come from real tokens. Noise gives a third as much.
    if embeddings is not None and re.search(_EMBEDDED, name) and shape[-1:] == embeddings.shape[1:]:
        return np.resize(embeddings, shape).astype(dtype.numpy())
    fills = _FLOATS if dtype.is_floating_point() else _INTEGERS
    fill = next(fill for pattern, fill in fills if re.search(pattern, name))
    return np.full(shape, fill(np.random.default_rng(list(name.encode())), shape), dtype.numpy())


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
