"""Keeping the manifest and config of the bundle around a graph true to it."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle
from modelkiln.contract.manifest import MANIFEST, FileRecord, Manifest, hash_file
from modelkiln.contract.onnx_bundles import CONFIG, config_declaring
from modelkiln.contract.textfiles import write_json


class Home:
    """The folder that a graph belongs to. Outside a bundle, every method does nothing."""

    def __init__(self, graph: Path) -> None:
        self._graph, self._parent = graph, graph.parent.resolve()
        self._in_onnx = self._parent.name == "onnx"
        self._folder = self._parent.parent if self._in_onnx else self._parent
        self._manifest: Manifest | None = None
        self._config: dict[str, Any] | None = None
        self._may_edit_config = self._lists_graph = False

    def check(self, files: Collection[Path]) -> None:
        """A new manifest must not vouch for what was damaged under the old one."""
        if manifest := Bundle(self._folder).manifest:
            for name in manifest.files.keys() & set(map(self._name, files)):
                manifest.check_content(self._folder, name)

    def records(self, moves: Mapping[Path, Path]) -> dict[str, FileRecord]:
        """The manifest's entries for files that are about to be moved into the bundle."""
        if Bundle(self._folder).manifest is None:
            return {}
        return {self._name(final): _record(file) for file, final in moves.items()}

    def plan(self, chunks: int, in_place: bool) -> None:
        """Do the reading for `update`, so that a damaged file is found before anything changes."""
        self._manifest = manifest = Bundle(self._folder).manifest
        if self._in_onnx:  # where transformers.js looks
            self._config = config_declaring(self._folder, self._graph.name, chunks)
        self._may_edit_config = in_place or manifest is not None
        # A graph that someone added to the bundle stays theirs.
        listed = manifest is not None and self._name(self._graph) in manifest.files
        self._lists_graph = listed or not in_place

    def update(
        self, records: Mapping[str, FileRecord], removed: Collection[Path], scratch: Path
    ) -> list[str]:
        config, notes = self._folder / CONFIG, []
        if self._config is not None and self._may_edit_config:
            write_json(scratch / CONFIG, self._config)
            (scratch / CONFIG).replace(config)
            notes.append(f"Updated use_external_data_format in {config}.")
        elif self._config is not None:
            notes.append(f"For transformers.js, update use_external_data_format in {config}.")
        if self._manifest is not None:
            gone = set(map(self._name, removed))
            files = {name: old for name, old in self._manifest.files.items() if name not in gone}
            files |= records if self._lists_graph else {}
            if CONFIG in files and config.is_file():
                files[CONFIG] = _record(config)
            manifest = replace(self._manifest, files=dict(sorted(files.items())))
            write_json(scratch / MANIFEST, asdict(manifest))
            (scratch / MANIFEST).replace(self._folder / MANIFEST)
        return notes

    def _name(self, file: Path) -> str:
        inside = self._parent / file.relative_to(self._graph.parent)
        return inside.relative_to(self._folder).as_posix()


def _record(file: Path) -> FileRecord:
    return FileRecord(file.stat().st_size, hash_file(file))
