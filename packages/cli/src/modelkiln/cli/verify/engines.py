"""Driving an engine over a sample: its decoder on the native runner."""

from collections.abc import Mapping
from pathlib import Path

from modelkiln.cli.verify.graphs import Graphs, image_features
from modelkiln.cli.verify.recording import LOGITS, Names, Recording, Sample
from modelkiln.contract.bundle import VISION
from modelkiln.engine.probing import EMBEDDINGS, Probe


class ProbedEngine:
    def __init__(
        self, folder: Path, graphs: Mapping[str, Path], threads: int, runner: str | None
    ) -> None:
        self._probe = Probe(folder, threads, runner)
        self._graphs = Graphs(graphs, threads)

    @property
    def names(self) -> Names:
        return Names([*self._graphs.names.layers, *self._probe.layers])

    def run(self, sample: Sample, taps: Mapping[str, str], recording: Recording) -> None:
        embeddings, wanted = {}, set(taps)
        if sample.places:
            self._graphs.tap(taps)
            features = image_features(self._graphs.parts[VISION], sample, recording)
            embeddings = dict(zip(sample.places, features, strict=True))
            wanted.add(EMBEDDINGS)
        for step in sample.steps():
            layers, logits = self._probe.step(
                step.start, sample.ids[step], sample.positions[step], embeddings
            )
            for name, values in layers.items():
                if name in wanted:
                    recording.see(name, values)
            recording.outputs[LOGITS].append(logits)
