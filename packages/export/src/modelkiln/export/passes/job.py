"""One run of a pass: read a graph without its weights, stage the result, and publish it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract import InputError, progress
from modelkiln.contract.onnx_files import (
    data_file,
    data_files,
    load_model,
    save_inline,
    save_model,
    stays_inline,
    weight_bytes,
)
from modelkiln.contract.onnx_tensors import in_memory, replace_tensors
from modelkiln.contract.output import scratch_folder
from modelkiln.export.passes.destination import PASSES_KEY, Destination
from modelkiln.export.passes.report import Report
from modelkiln.export.passes.sizes import CHUNK_SIZE

_MOST_CHUNKS = 100  # that transformers.js loads


def open_graph(path: Path) -> ir.Model:
    """The model, with its small tensors in memory and its weights left on disk."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name one .onnx file, such as onnx/model.onnx in it.")
    model = load_model(path, skim=True)
    replace_tensors(model, lambda tensor, _: in_memory(tensor) if stays_inline(tensor) else tensor)
    return model


class Job:
    def __init__(
        self, name: str, source: Path, model: ir.Model, destination: Destination, scratch: Path
    ) -> None:
        self.source, self.model, self.scratch = source, model, scratch
        self.data = data_files(source)
        self.staged_data: list[Path] = []
        self.notes: list[str] = []
        self._destination = destination
        self._staged = scratch / "result" / destination.path.name
        done = model.metadata_props.get(PASSES_KEY, "").split()
        model.metadata_props[PASSES_KEY] = " ".join(dict.fromkeys([*done, name]))

    def stage(self, *, inline: bool, chunk_size: int | None) -> Path:
        """Write the model to the scratch folder: as one file if `inline` and it fits."""
        self._staged.parent.mkdir()
        title = f"Writing {self._destination.path.name}"
        with progress.stage(title, weight_bytes(self.model)) as advance:
            limit = chunk_size or CHUNK_SIZE
            if not (inline and save_inline(self.model, self._staged, advance, limit=limit)):
                save_model(self.model, self._staged, advance, chunk_size=chunk_size)
        self.staged_data = data_files(self._staged)
        for file in (self._staged, *self.staged_data):
            if chunk_size is not None and (size := file.stat().st_size) > chunk_size:
                self.notes.append(
                    f"{file.name} has {size:,} bytes, more than the chunk size, as no tensor or "
                    "graph can span files. `modelkiln graph fix-gpu-buffers` splits large weights."
                )
        if len(self.staged_data) > _MOST_CHUNKS:
            self.notes.append(
                f"transformers.js loads at most {_MOST_CHUNKS} chunks. Raise --chunk-size for it."
            )
        return self._staged

    def stage_like_source(self) -> Path:
        """Inline stays inline, chunks grow no larger, and other external data becomes one file."""
        chunks = [data_file(self.source, chunk) for chunk in range(len(self.data))]
        chunked = len(chunks) > 1 and self.data == chunks
        size = max(file.stat().st_size for file in chunks) if chunked else None
        return self.stage(inline=not self.data, chunk_size=size)

    def publish(self, changes: list[str]) -> Report:
        self.notes += self._destination.publish(self._staged, self.staged_data)
        return self._report(changes)

    def leave_unchanged(self) -> Report:
        """For a pass that found nothing to do. Writes only a copy, or what a killed run left."""
        if self._destination.in_place and not self._destination.interrupted:
            return self._report([])
        self.stage_like_source()
        return self.publish([])

    def _report(self, changes: list[str]) -> Report:
        graph = self._destination.path
        data = data_files(graph)
        size = sum(file.stat().st_size for file in (graph, *data))
        return Report(graph, data, size, changes, self.notes)


@contextmanager
def open_job(
    name: str, source: str | os.PathLike[str], output: str | os.PathLike[str] | None
) -> Iterator[Job]:
    """Nothing changes on disk unless the block publishes."""
    source = Path(source)
    model = open_graph(source)
    destination = Destination(source, source if output is None else Path(output))
    with scratch_folder(destination.path) as scratch:
        yield Job(name, source, model, destination, scratch)
