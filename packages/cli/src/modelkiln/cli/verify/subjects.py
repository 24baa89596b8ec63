"""What there is to verify at a path: an engine, or a set of graphs for each mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, InputError
from modelkiln.contract.bundle import (
    DECODER,
    EMBEDDING,
    FIVE_PARTS,
    UNQUANTIZED,
    VISION,
    mode_named,
    part_and_mode,
)
from modelkiln.contract.manifest import MANIFEST, Manifest, hash_file
from modelkiln.contract.onnx_files import data_files
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan
from modelkiln.engine.vision.encoder import graph_in

THREE_PARTS = (EMBEDDING, VISION, DECODER)


@dataclass(frozen=True)
class Subject:
    folder: Path
    manifest: Manifest | None
    mode: str
    graphs: dict[str, Path]  # by part, with any decoder last. An engine has at most its encoder
    plan: Plan | None = None  # of an engine

    @property
    def options(self) -> dict[str, Any]:
        return self.manifest.options if self.manifest else {}

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in (PLAN, WEIGHTS) if self.plan] + files_of(self.graphs)

    @property
    def modes(self) -> set[str]:
        """Parts may be in different modes."""
        return {self.mode, *(part_and_mode(graph)[1] for graph in self.graphs.values())}

    def altered(self) -> list[Path]:
        """The files that are not as their manifest recorded them."""
        listed = self.manifest.files if self.manifest else {}
        return [
            file
            for file in self.files
            if (record := listed.get(file.relative_to(self.folder).as_posix()))
            and hash_file(file) != record.hash
        ]

    @property
    def rewritten(self) -> bool:
        """Whether a graph has another size than was recorded, as when a tool has saved it anew."""
        listed = self.manifest.files if self.manifest else {}
        return any(
            (record := listed.get(graph.relative_to(self.folder).as_posix()))
            and graph.stat().st_size != record.size
            for graph in self.graphs.values()
        )


def files_of(graphs: Mapping[str, Path]) -> list[Path]:
    return [file for graph in graphs.values() for file in (graph, *data_files(graph))]


def find_subjects(path: Path, mode: str | None = None) -> list[Subject]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a bundle, an engine or an .onnx file.")
    folder = path.absolute().parent if path.is_file() else path
    if folder.absolute().name == "onnx" and not (folder / MANIFEST).exists():
        folder = folder.absolute().parent
    manifest = Manifest.read(folder) if (folder / MANIFEST).exists() else None
    if path.is_file():
        # One of several parts can only run with the others.
        (part, own_mode), file = part_and_mode(path), path.absolute()
        sets = (own for _, own in _models(Bundle(folder)) if own.get(part) == file)
        subjects = [Subject(folder, manifest, own_mode, next(sets, {part: file}))]
    elif manifest is not None and manifest.kind == "engine":
        plan, encoder = Plan.read(folder / PLAN), graph_in(manifest)
        graphs = {} if encoder is None else {VISION: folder / encoder}
        subjects = [Subject(folder, manifest, plan.mode, graphs, plan)]
    else:
        subjects = [Subject(folder, manifest, *found) for found in _models(Bundle(folder))]
    if not subjects:
        raise InputError(
            f"{path} holds no ONNX graph and is not an engine. `modelkiln export` makes a bundle."
        )
    chosen = [s for s in subjects if mode is None or mode_named(mode) == mode_named(s.mode)]
    if not chosen:
        modes = dict.fromkeys(subject.mode for subject in subjects)
        raise InputError(f"{path} has no mode {mode}. It has: {', '.join(modes)}.")
    return chosen


def _models(bundle: Bundle) -> list[tuple[str, dict[str, Path]]]:
    parts = bundle.parts
    for names in (FIVE_PARTS, THREE_PARTS):
        if parts.keys() >= set(names):
            # A mode that only a lesser part has is still verified, beside the others' nearest.
            modes = dict.fromkeys(parts[names[-1]])
            used = {_nearest(parts[name], mode) for name in names for mode in modes}
            modes |= {m: None for name in names for m, g in parts[name].items() if g not in used}
            return [(mode, {name: _nearest(parts[name], mode) for name in names}) for mode in modes]
    return [(mode, {part: graph}) for part, own in parts.items() for mode, graph in own.items()]


def _nearest(graphs: dict[str, Path], mode: str) -> Path:
    return graphs.get(mode) or graphs.get(UNQUANTIZED) or next(iter(graphs.values()))
