"""Driving a model's ONNX graphs over a sample, as an application would."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.cli.verify.recording import LOGITS, Array, Feeds, Names, Recording, Sample
from modelkiln.cli.verify.tapped import Graph
from modelkiln.contract import UnsupportedError
from modelkiln.contract.bundle import DECODER, EMBEDDING, FIVE_PARTS, VISION
from modelkiln.contract.decoder_inputs import step_inputs
from modelkiln.engine.probing import EMBEDDINGS
from modelkiln.engine.vision.encoder import with_aliases

PAST = "past_key_values."
_SCORES = "scores"


class Graphs:
    """One graph, a vision-language model's three, or five parts. A reference is `forcing`."""

    def __init__(self, paths: Mapping[str, Path], threads: int, forcing: bool = False) -> None:
        self.parts = {part: Graph(path, threads, forcing) for part, path in paths.items()}
        graphs = self.parts.values()
        self._layers = {name: value for graph in graphs for name, value in graph.layers.items()}
        counts = Counter(name for graph in graphs for name in graph.values)
        self._values = [name for name, count in counts.items() if count == 1]

    @property
    def names(self) -> Names:
        return Names(list(self._layers), self._values)

    @property
    def main(self) -> Graph:
        """The decoder, or the only graph."""
        return list(self.parts.values())[-1]

    def match(self, names: Names) -> dict[str, tuple[str, str]]:
        if layers := [layer for layer in names.layers if layer in self._layers]:
            return {layer: (layer, layer) for layer in layers}
        shared = set(names.values) & set(self._values)
        linears = (name for graph in self.parts.values() for name in graph.linears)
        return {name: (name, name) for name in linears if name in shared}

    def tap(self, taps: Mapping[str, str]) -> None:
        for part, graph in self.parts.items():
            # Two parts may use one name for a value, so a layer is looked up in its own.
            own = {
                layer: graph.layers.get(name, name)
                for layer, name in taps.items()
                if name in graph.layers or name not in self._layers
            }
            if part == FIVE_PARTS[-1]:
                if graph.scores is None:
                    raise UnsupportedError(f"{graph.path} has no ArgMax, so it shows no logits.")
                own[_SCORES] = graph.scores.name or ""
            graph.tap(own)

    def run(self, sample: Sample, taps: Mapping[str, str], recording: Recording) -> None:
        self.tap(taps)
        if not sample.ids:
            for name, values in self.main.run(sample.feeds, recording).items():
                recording.outputs[name].append(values)
        elif FIVE_PARTS[0] in self.parts:
            _run_five(self.parts.values(), sample, recording)
        elif EMBEDDING in self.parts:
            features = image_features(self.parts[VISION], sample, recording)

            def embed(step: slice) -> Feeds:
                ids = {"input_ids": np.array([sample.ids[step]])}
                (rows,) = self.parts[EMBEDDING].run(ids, recording).values()
                if step.start == 0:
                    rows[0, sample.places] = features
                return {EMBEDDINGS: recording.see(EMBEDDINGS, rows)}

            _run_decoder(self.parts[DECODER], sample, embed, recording)
        else:
            _run_decoder(self.main, sample, lambda _step: {}, recording)


def image_features(encoder: Graph, sample: Sample, recording: Recording) -> Array:
    """A row for each of the sample's places."""
    results = []
    for feeds in sample.passes:
        features = next(iter(encoder.run(with_aliases(feeds), recording).values()))
        results.append(features.reshape(-1, features.shape[-1]).astype(np.float32))
    return np.concatenate(results)


def _run_decoder(
    graph: Graph, sample: Sample, embed: Callable[[slice], Feeds], recording: Recording
) -> None:
    cache = {name: _empty(graph, v) for name, v in graph.inputs.items() if name.startswith(PAST)}
    for step in sample.steps():
        ids, rotary = np.array([sample.ids[step]]), np.array(sample.positions[step]).T
        feeds = step_inputs(graph.inputs, ids, step.start, rotary=rotary)
        outputs = graph.run(feeds | embed(step) | cache, recording)
        try:
            cache = {name: outputs[name.replace(PAST, "present.")] for name in cache}
            recording.outputs[LOGITS].append(outputs[LOGITS])
        except KeyError as error:
            raise UnsupportedError(
                f"{graph.path} takes a KV cache, but has no output {error}, as a decoder does."
            ) from None


def _empty(graph: Graph, past: ir.Value) -> Array:
    match list(past.shape or ()):
        case [_, int(heads), _, int(size)]:
            return np.zeros((1, heads, 0, size))
    raise UnsupportedError(
        f"{past.name} of {graph.path} has the shape {past.shape}, where verify expects "
        "[batch, heads, tokens, head size] with numbers for the heads and their size."
    )


def _run_five(parts: Iterable[Graph], sample: Sample, recording: Recording) -> None:
    a, b, c, d, e = parts

    def call(graph: Graph, *values: object) -> list[Array]:
        feeds = dict(zip(graph.inputs, map(np.asarray, values), strict=True))
        return list(graph.run(feeds, recording).values())

    def embed(ids: list[int]) -> Array:
        return call(b, ids + [0] * (length - len(ids)), [len(ids)])[0]

    keys = values = np.zeros(list(e.inputs.values())[2].shape.numpy())  # type: ignore[union-attr]
    length, count = keys.shape[2], sample.prefill
    first, size = sample.places[0], len(sample.places)
    (image,) = call(a, sample.picture)
    hidden = embed([*sample.ids[:first], *sample.ids[first + size : count]])
    call(c, 0)
    hidden, positions = call(d, hidden, image, [count], count - first, length - count - size)
    for step in sample.steps():
        count = step.stop - step.start
        if step.start:
            hidden = embed(list(sample.ids[step]))
        hidden[:count] = recording.see(EMBEDDINGS, hidden[:count])
        mask = [0 if step.start else -65504]
        _, keys, values = call(e, hidden, mask, keys, values, [step.start], [count], positions, 0)
    recording.outputs[LOGITS] = recording.layers.pop(_SCORES)
