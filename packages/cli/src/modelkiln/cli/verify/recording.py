"""What a model is run on, what is kept of the run, and what every kind of model offers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Feeds = dict[str, Array]

LOGITS = "logits"


@dataclass(frozen=True)
class Sample:
    """Either `feeds` for one pass, or `ids` for a prefill and then a cached step each."""

    description: str
    feeds: Feeds = field(default_factory=dict)
    ids: Sequence[int] = ()
    prefill: int = 0
    positions: Sequence[tuple[int, int, int]] = ()  # rotary, for each id
    passes: Sequence[Feeds] = ()  # through the vision encoder
    places: Sequence[int] = ()  # of the images' features among the ids
    picture: Array | None = None  # for part A of five: [1, 3, height, width] in 0..1

    def steps(self) -> Iterator[slice]:
        yield slice(0, self.prefill)
        yield from (slice(at, at + 1) for at in range(self.prefill, len(self.ids)))


class Recording:
    """Each layer's and output's values over one run, a piece for each call.

    With `forced`, the run goes on from those values and not from its own. A layer's record then
    holds what that layer alone makes of the other model's input.
    """

    def __init__(self, forced: Mapping[str, Array] | None = None) -> None:
        self.layers: defaultdict[str, list[Array]] = defaultdict(list)
        self.outputs: defaultdict[str, list[Array]] = defaultdict(list)
        self._forced = {name: array.ravel() for name, array in (forced or {}).items()}

    def upcoming(self, layer: str) -> Array:
        """The forced values that are not yet used, flat. Empty for a layer that runs free."""
        used = sum(piece.size for piece in self.layers.get(layer, ()))
        return self._forced.get(layer, np.empty(0, np.float32))[used:]

    def see(self, layer: str, values: Array) -> Array:
        """Record a layer's output, and return what the run is to go on with."""
        forced = self.upcoming(layer)[: values.size]
        self.layers[layer].append(values.astype(np.float32))
        return forced.reshape(values.shape).copy() if forced.size == values.size else values


def rows(pieces: Sequence[Array]) -> Array:
    """The pieces as one matrix. A row is a token or a patch, or else a whole feature map."""
    shape = pieces[0].shape
    width = math.prod(shape[1:] if len(shape) > 3 else shape[-1:])
    flat = np.concatenate([piece.ravel() for piece in pieces])
    return flat.reshape(-1, width) if width and not flat.size % width else flat[None]


@dataclass(frozen=True)
class Names:
    """How a model knows its inner values."""

    layers: Sequence[str]  # from `modelkiln.layer`
    values: Sequence[str] = ()  # all that its graphs compute, in order


class Model(Protocol):
    def run(self, sample: Sample, taps: Mapping[str, str], recording: Recording) -> None:
        """`taps` gives each layer to record, with this model's own name for it."""


class Reference(Model, Protocol):
    def match(self, names: Names) -> dict[str, tuple[str, str]]:
        """The layers that both models have, each with the other's name for it and this one's."""
