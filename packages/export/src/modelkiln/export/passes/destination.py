"""Where a pass writes, and which of the files there it may replace."""

import os
from contextlib import suppress
from pathlib import Path

from modelkiln.contract import ModelkilnError, OutputError
from modelkiln.contract.locks import locked
from modelkiln.contract.onnx_files import data_file, data_files, load_model
from modelkiln.contract.onnx_replacing import data_or_none, flush, journal_of, journalled, replaced
from modelkiln.export.passes.bundles import Home

# Key in a model's metadata: the passes that have written it.
PASSES_KEY = "modelkiln.passes"


class Destination:
    def __init__(self, source: Path, path: Path) -> None:
        # A Path drops the slash of `-o new/`, so a new name with no extension is a folder.
        is_folder = path.is_dir() or not (path.suffix or os.path.lexists(path))
        self.path = path = path / source.name if is_folder else path
        self.journal = journal_of(path)
        self.in_place = _entry(path) == _entry(source)
        self._source = source
        self._refuse_others_files()
        self._home = Home(path)
        if not journal_of(source).exists():
            Home(source).check([source, *data_files(source)])

    @property
    def interrupted(self) -> bool:
        return self.journal.exists()

    def publish(self, staged: Path, staged_data: list[Path]) -> list[str]:
        """Move the staged graph and its data here. Returns what the user should know."""
        folder, scratch = self.path.parent, staged.parent.parent
        moves = {file: folder / file.name for file in (*staged_data, staged)}
        records = self._home.records(moves)
        with locked(folder):  # runs on a bundle's other graphs change the same manifest
            self._refuse_others_files()
            used = data_or_none(self.path)
            owned, kept = self._claim(used, [moves[file] for file in staged_data])
            self._home.plan(len(staged_data), self.in_place)
            if self.in_place:  # the old files are the only other copy
                flush(moves)
                staged.chmod(self.path.stat().st_mode & 0o777 | 0o600)
            with replaced(self.path, staged, staged_data, owned, scratch) as stale:
                notes = self._home.update(records, stale, scratch)
        return [*(f"{file} was left in place: {why}." for file, why in kept.items()), *notes]

    def _refuse_others_files(self) -> None:
        folders = [folder.name for folder in _entry(self.path).parents]
        if "snapshots" in folders[:-1] and "--" in folders[folders.index("snapshots") + 1]:
            raise OutputError(
                f"{self.path} is in a Hugging Face cache, which must not be changed. "
                "Name a file outside it with -o."
            )
        if self.in_place or not os.path.lexists(self.path):
            return
        with suppress(ModelkilnError):
            if PASSES_KEY in load_model(self.path, skim=True).metadata_props:
                return
        raise OutputError(
            f"{self.path} exists, and `modelkiln graph` did not write it. "
            "Remove it or choose another name."
        )

    def _claim(self, used: list[Path], wanted: list[Path]) -> tuple[set[Path], dict[Path, str]]:
        """The files that are this graph's alone, and why each other one that it used is not."""
        folder = self.path.parent
        # An export with no large tensor leaves an empty data file, to which nothing refers.
        empty = [file for file in [data_file(self.path)] if file.is_file() and _is_empty(file)]
        candidates = {*used, *empty, *journalled(self.path)}
        users, kept = self._users(candidates), {}
        for file in sorted(candidates):
            if not _entry(file).is_relative_to(folder.resolve()):
                kept[file] = "it is in another folder"
            elif file.suffix == ".safetensors":
                kept[file] = "it is a checkpoint"
            elif user := users.get(_entry(file)):
                kept[file] = f"{user} uses it too"
        owned = candidates - kept.keys()
        for file in wanted:
            if os.path.lexists(file) and file not in owned:
                why = kept.get(file, f"it is not the data of {self.path.name}")
                raise OutputError(
                    f"{file} would be replaced, but {why}. Move it, or name another graph with -o."
                )
        return owned, kept

    def _users(self, files: set[Path]) -> dict[Path, Path]:
        """The data files of the other graphs nearby, each with a graph that uses it."""
        home = _entry(self.path)
        folders = {home.parent, home.parent.parent, *(_entry(file).parent for file in files)}
        nearby = {graph for folder in folders for graph in folder.glob("*.onnx*") if files}
        users: dict[Path, Path] = {}
        for graph in sorted({_entry(self._source), *nearby} - set(map(_entry, files))):
            if home not in (graph, graph.resolve()) and graph.is_file():
                for file in data_or_none(graph):
                    users |= {_entry(file): graph, file.resolve(): graph}
        return users


def _entry(path: Path) -> Path:
    """One name for a folder's entry, which may itself be a link."""
    return path.parent.resolve() / path.name


def _is_empty(file: Path) -> bool:
    return file.stat().st_size == 0
