"""Output as loose files, as transformers.js's script wrote it: no manifest, and one file a graph.

A graph's own metadata lists the files that were written with it. Only those are ever replaced.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from modelkiln.contract import Bundle, InputError, ModelkilnError, OutputError
from modelkiln.contract.bundle import DECODER, WHOLE, Graphs, graph_name, suffix_of
from modelkiln.contract.locks import locked
from modelkiln.contract.onnx_files import data_file, load_model, save_inline, save_model
from modelkiln.contract.onnx_replacing import journalled, replaced
from modelkiln.contract.output import link_or_copy, scratch_folder
from modelkiln.quantize.source import Source

_FILES_KEY = "modelkiln.files"
_DATA, _PAGE = "_data", ".html"  # what may follow a graph's name in those of its other files


@dataclass(frozen=True)
class Files(Bundle):
    """The graphs of one run, where there is no bundle around them."""

    written: Mapping[str, Mapping[str, Path]]  # by part, and then by mode

    @property
    def manifest(self) -> None:
        return None

    @property
    def parts(self) -> dict[str, dict[str, Path]]:
        return {
            part: Graphs({suffix_of(mode): graph for mode, graph in graphs.items()})
            for part, graphs in self.written.items()
        }

    @property
    def graphs(self) -> dict[str, Path]:
        parts = self.parts
        return parts.get(WHOLE) or parts.get(DECODER) or next(iter(parts.values()))


def plan_files(output: Path, source: Source, modes: list[str], flat: bool) -> Files | None:
    """The files to write, or None if `output` is to be a bundle."""
    if not flat and (output.suffix.lower() != ".onnx" or output.is_dir()):
        return None
    if flat:
        if output.exists() and not output.is_dir():
            raise OutputError(f"{output} is a file, where a folder is to be written.")
        stems = {part: source.parts[part].graph.stem for part in source.chosen}
        written = {
            part: {mode: output / Path(graph_name(mode, stem)).name for mode in modes}
            for part, stem in stems.items()
        }
    elif len(modes) * len(source.chosen) > 1:
        raise InputError(
            f"{output} can hold one graph, but {', '.join(source.chosen)} in {', '.join(modes)} "
            f"make {len(modes) * len(source.chosen)}. Name a folder."
        )
    else:
        written = {source.chosen[0]: {modes[0]: output}}
    for graphs in written.values():
        for graph in graphs.values():
            if any(graph.exists() and graph.samefile(p.graph) for p in source.parts.values()):
                raise OutputError(f"{graph} is the source, which would be lost. Name another file.")
            _claim(graph, [])
    return Files(output if flat else output.parent, written)


@contextmanager
def staged_files(files: Files, source: Source) -> Iterator[Path]:
    """Yield a folder in which to write the graphs as a bundle has them."""
    places = {
        graph_name(mode, part): graph
        for part, graphs in files.written.items()
        for mode, graph in graphs.items()
    }
    with scratch_folder(next(iter(places.values()))) as scratch:
        staged, ready = scratch / "bundle", scratch / "ready"
        for folder in (staged, ready):
            folder.mkdir()
        for file in source.companions:
            link_or_copy(file.resolve(), staged / file.name)

        yield staged

        new = {graph: _pack(staged / name, ready / graph.name) for name, graph in places.items()}
        with locked(files.path):
            owned = {graph: _claim(graph, endings) for graph, endings in new.items()}
            for graph, endings in new.items():
                others = [ready / f"{graph.name}{ending}" for ending in endings]
                with replaced(graph, ready / graph.name, others, owned[graph], scratch):
                    pass


def _pack(staged: Path, path: Path) -> list[str]:
    """Write one file, unless a protobuf cannot hold the graph. Returns the others' endings."""
    model, endings = load_model(staged), []
    if (page := Path(f"{staged}{_PAGE}")).exists():
        page.rename(f"{path}{_PAGE}")
        endings.append(_PAGE)
    model.metadata_props[_FILES_KEY] = json.dumps(endings)
    if not save_inline(model, path):
        endings.append(_DATA)
        model.metadata_props[_FILES_KEY] = json.dumps(endings)
        save_model(model, path)
    data_file(staged).unlink(missing_ok=True)
    return endings


def _claim(graph: Path, endings: list[str]) -> set[Path]:
    """The other files of an earlier `graph`. Any file in the way that is not ours is refused."""
    earlier = {file for file in journalled(graph) if file.parent == graph.parent}
    with suppress(ModelkilnError, KeyError, TypeError, ValueError):
        listed = json.loads(load_model(graph, skim=True).metadata_props[_FILES_KEY])
        earlier |= {Path(f"{graph}{end}") for end in ("", *{_DATA, _PAGE}.intersection(listed))}
    for file in (Path(f"{graph}{ending}") for ending in (*endings, "")):
        if file not in earlier and os.path.lexists(file):
            raise OutputError(
                f"{file} would be replaced, but quantize did not write it as a loose "
                "file. Move it away or choose another output."
            )
    return earlier - {graph}
