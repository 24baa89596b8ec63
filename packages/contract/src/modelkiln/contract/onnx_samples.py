"""Inputs that exercise a graph, guessed from their names and shapes (the `onnx` extra)."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.errors import InputError
from modelkiln.contract.onnx_feeds import Feed, Shape, axes_of, fits, takes
from modelkiln.contract.onnx_weights import find_weight


@dataclass(frozen=True)
class Trial:
    """The sizes of dynamic axes in one run."""

    batch: int
    tokens: int  # and any axis whose meaning is not known
    past: int
    side: int  # of an image
    grid: tuple[int, int, int]  # of patches: frames, rows, columns
    spread: int = 1  # how much larger each further unknown axis is


_CACHE = re.compile(r"past(_key_values|_key|_value)?[._]")
_IMAGE = re.compile(r"pixel|image|img")
_EMBEDDED = re.compile(r"embeds?$|hidden_states")
_EMBEDDED_SIZE = 0.05  # of an entry, where no table is at hand
_IMAGE_POSITION = 5  # tokens before the image, in Qwen2-VL's five parts
_FEW_TOKENS = 100  # where the table that they index is not found


def has_cache(graph: ir.Graph) -> bool:
    return any(_CACHE.match(value.name or "") for value in graph.inputs)


class Sampler:
    """Completes `given`. `shapes` fixes the shape of an input, or the size of an axis, by its name.

    `embeddings` are some rows of the token table, if another graph holds it.
    """

    def __init__(
        self,
        graph: ir.Graph,
        given: Feed,
        shapes: Mapping[str, int | Sequence[int]],
        embeddings: npt.NDArray[Any] | None = None,
    ) -> None:
        self._inputs = {value.name or "": value for value in graph.inputs}
        self._given, self._embeddings = dict(given), embeddings
        self._fixed: dict[str, int] = {}  # by the name of the axis
        self._shapes: dict[str, Shape] = {}
        self._has_cache = has_cache(graph)
        self._may_pad = all(node.op_type != "GroupQueryAttention" for node in graph.all_nodes())
        axes = {axis for value in graph.inputs for axis in axes_of(value) if isinstance(axis, str)}
        for name, wanted in shapes.items():
            sizes = (wanted,) if isinstance(wanted, int) else tuple(wanted)
            if name in axes and name not in self._inputs and len(sizes) == 1:
                self._fixed[name] = sizes[0]
            else:
                self._fix("--shape", name, sizes)
        for name, array in given.items():
            self._fix("--inputs", name, array.shape)
            if (dtype := self._inputs[name].dtype) and takes(self._inputs[name], array):
                self._given[name] = array.astype(dtype.numpy(), copy=False)

    def feed(self, trial: Trial, *, ones: bool = False) -> Feed:
        """An input that is not a tensor is left out.

        With `ones`, values are 1 unless they must agree with other inputs, as positions must.
        """
        sizes, random = dict(self._fixed), np.random.default_rng(0)
        needed = {name: value for name, value in self._inputs.items() if not value.is_initializer()}
        # Those whose axes have a known meaning go first, and the others follow their names.
        order = sorted(needed, key=lambda name: not (_CACHE.match(name) or name in _LEADING))
        shapes: dict[str, Shape] = {}
        for name in sorted(order, key=lambda name: name not in self._shapes):
            shapes[name] = self._shape(name, trial, sizes)
            trial = _agreeing(trial, name, shapes[name])
        feed = dict(self._given)
        for name, value in needed.items():
            if name not in self._given and isinstance(value.type, ir.TensorType):
                try:
                    dtype = value.type.dtype
                    if ones and name not in _RULES and dtype != ir.DataType.STRING:
                        feed[name] = np.ones(shapes[name], dtype.numpy())
                    else:
                        feed[name] = self._values(name, dtype, shapes, trial, random)
                except (MemoryError, ValueError) as error:
                    raise InputError(
                        f"Cannot make up the input {name} {list(shapes[name])}: {error}"
                    ) from error
        return feed

    def _fix(self, setting: str, name: str, shape: Shape) -> None:
        if name not in self._inputs:
            raise InputError(
                f"{setting} names {name!r}, but the graph's inputs are: "
                + "; ".join(f"{known} {axes_of(value)}" for known, value in self._inputs.items())
            )
        value, axes = self._inputs[name], axes_of(self._inputs[name])
        if not fits(shape, value):
            raise InputError(f"{setting} gives {name} the shape {list(shape)}, but it has {axes}.")
        if self._shapes.setdefault(name, shape) != shape:
            raise InputError(f"--shape and --inputs give {name} different shapes.")
        named = zip(axes, shape, strict=False)
        self._fixed |= {axis: size for axis, size in named if isinstance(axis, str)}

    def _shape(self, name: str, trial: Trial, sizes: dict[str, int]) -> Shape:
        if name in self._shapes:
            return self._shapes[name]
        axes, shape = axes_of(self._inputs[name]), []
        for index, axis in enumerate(axes):
            if isinstance(axis, int):
                shape.append(axis)
                continue
            size = self._meaning(name, index, len(axes), trial)
            if size is None:
                size = trial.tokens + trial.spread * (len(sizes) % 3)
            shape.append(size if axis is None else sizes.setdefault(axis, size))
        return tuple(shape)

    def _meaning(self, name: str, index: int, rank: int, trial: Trial) -> int | None:
        from_end, axis = index - rank, str(axes_of(self._inputs[name])[index])
        if axis in ("height", "width", "channels", "num_channels"):
            return 3 if axis.endswith("channels") else trial.side
        if name.endswith("grid_thw"):
            return 1
        if name == "pixel_values" and rank == 2 and index == 0:
            return math.prod(self._given_grid() or trial.grid)
        if rank >= 4 and not _CACHE.match(name) and (_IMAGE.search(name) or self._is_image(name)):
            # Few images, as a vision tower is slow.
            few = min(trial.batch, 2) if index == rank - 4 else 1
            return trial.side if from_end >= -2 else 3 if from_end == -3 else few
        if name == "position_ids" and rank == 3 and index < 2:
            return (3, trial.batch)[index]
        if index == 0 and rank > 1:
            return trial.batch
        if _CACHE.match(name) and from_end == -2 and ".encoder." not in name:
            return trial.past
        if name == "attention_mask" and from_end == -1:
            return trial.tokens + trial.past * self._has_cache
        return trial.tokens if name in (*_LEADING, "position_ids", "cache_position") else None

    def _is_image(self, name: str) -> bool:
        axes = axes_of(self._inputs[name])
        return len(axes) == 4 and axes[1] in (1, 3) and "mask" not in name

    def _given_grid(self) -> Shape | None:
        grids = [array for name, array in self._given.items() if name.endswith("grid_thw")]
        return (int(grids[0].prod(-1).sum()),) if grids else None

    def _values(
        self,
        name: str,
        dtype: ir.DataType,
        shapes: Mapping[str, Shape],
        trial: Trial,
        random: np.random.Generator,
    ) -> npt.NDArray[Any]:
        shape = shapes[name]
        trial = trial if self._has_cache else replace(trial, past=0)
        if name in _RULES:
            return np.broadcast_to(_RULES[name](trial, shape, shapes), shape).astype(dtype.numpy())
        if dtype == ir.DataType.STRING:
            return random.choice(["a", "few", "words"], shape).astype(object)
        if "mask" in name:
            mask = np.ones(shape, dtype.numpy())
            if self._may_pad and len(shape) == 2 and min(shape) > 1 and not trial.past:
                mask[-1, -1] = 0
            return mask
        if dtype.is_floating_point():
            return np.asarray(self._floats(name, shape, random)).astype(dtype.numpy())
        bound = _bound(self._inputs[name])
        return np.asarray(random.integers(bound, size=shape)).astype(dtype.numpy())

    def _floats(self, name: str, shape: Shape, random: np.random.Generator) -> Any:
        if "pixel" in name:
            return random.random(shape, np.float32)
        if not _EMBEDDED.search(name):
            return random.standard_normal(shape, np.float32)
        # A decoder's largest activations come from real tokens. Noise gives a third as much.
        if self._embeddings is not None and shape[-1:] == self._embeddings.shape[1:]:
            return np.resize(self._embeddings, shape)
        return random.normal(0, _EMBEDDED_SIZE, shape)


def _agreeing(trial: Trial, name: str, shape: Shape) -> Trial:
    """The trial, with the sizes that the graph or the user has fixed in this input."""
    if name in _LEADING and len(shape) > 1:
        return replace(trial, batch=shape[0], tokens=shape[1])
    if _CACHE.match(name) and len(shape) > 2 and ".encoder." not in name and "_states" not in name:
        return replace(trial, past=shape[-2])
    if name == "pixel_values" and len(shape) == 2 and shape[0] != math.prod(trial.grid):
        return replace(trial, grid=(1, 2, shape[0] // 2))
    return trial


def _bound(ids: ir.Value) -> int:
    """What an input's integers stay below: the length of the shortest table that they index."""
    gathers = [node for node, index in ids.uses() if index == 1 and "Gather" in node.op_type]
    tables = [weight for node in gathers if (weight := find_weight(node.inputs[0])) is not None]
    if ids.dtype == ir.DataType.UINT8:
        return 256
    guess = _FEW_TOKENS if (ids.name or "").endswith("input_ids") else 2
    lengths = (min(t.shape) if t.transposed else t.shape[0] for t in tables if t.shape)
    return min(lengths, default=guess)


def _positions(trial: Trial, shape: Shape, _shapes: Mapping[str, Shape]) -> Any:
    if not shape:
        return trial.past
    # In five parts the positions are those of the whole window.
    start = trial.past if shape[-1] == trial.tokens else 0
    return start + np.arange(shape[-1])


def _length(trial: Trial, _shape: Shape, shapes: Mapping[str, Shape]) -> int:
    image = shapes.get("image_embed")
    return trial.tokens + (_IMAGE_POSITION + image[0] if image else 0)


def _after_image(trial: Trial, shape: Shape, shapes: Mapping[str, Shape]) -> int:
    window = next((size[0] for name, size in shapes.items() if name.startswith("hidden_st")), 0)
    return window - _length(trial, shape, shapes) - shapes.get("image_embed", (0,))[0]


# The inputs that set the batch and the number of tokens.
_LEADING = ("input_ids", "inputs_embeds")

# The inputs whose values must agree with the shapes of others.
_RULES: dict[str, Callable[[Trial, Shape, Mapping[str, Shape]], Any]] = {
    "position_ids": _positions,
    "cache_position": _positions,
    "use_cache_branch": lambda trial, *_: trial.past > 0,
    "num_logits_to_keep": lambda *_: 1,
    "grid_thw": lambda trial, *_: trial.grid,
    "image_grid_thw": lambda trial, *_: trial.grid,
    "history_len": lambda trial, *_: trial.past,
    "ids_len": _length,
    "ids_len_minus": lambda *sizes: _length(*sizes) - _IMAGE_POSITION,
    "split_factor": _after_image,
}
