"""What a graph is measured on: the user's inputs, and made-up ones for the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import InputError
from modelkiln.contract.onnx_feeds import takes
from modelkiln.contract.onnx_samples import Sampler, Trial

Array = npt.NDArray[Any]

# The usual size of an image, and then one that more ways of cutting it divide.
_TRIALS = [Trial(1, 16, 0, side, (1, 4, 4), spread=0) for side in (224, 448)]


@dataclass(frozen=True)
class Samples:
    given: Mapping[str, Array]  # by the user
    embeddings: Array | None = None  # some rows of the token table, which another part holds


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
        if not any(takes(value, array) for value in named):
            raise InputError(
                f"{path} holds {name!r} as {array.dtype} {list(array.shape)}, but the model takes "
                f"{str(named[0].dtype).lower()} {named[0].shape or '[]'}."
            )


def attempts(graph: ir.Graph, samples: Samples) -> Iterator[dict[ir.Value, Array]]:
    """Inputs to try in turn, as a graph may have demands that its shapes do not declare.

    An input is left out if it is not given, and cannot be made up from what is declared.
    """
    inputs = {value.name or "": value for value in graph.inputs}
    given = {n: a for n, a in samples.given.items() if n in inputs and takes(inputs[n], a)}
    sampler, tried = Sampler(graph, given, {}, samples.embeddings), []
    for trial in _TRIALS:
        try:
            feed = sampler.feed(trial)
        except InputError:  # an input is not what its name suggests
            feed = given
        if (shapes := [array.shape for array in feed.values()]) not in tried:
            tried.append(shapes)
            known = (name for name in feed if name in given or inputs[name].shape is not None)
            yield {inputs[name]: feed[name] for name in known}
