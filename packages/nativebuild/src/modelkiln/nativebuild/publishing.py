"""Moving what CMake installed into `build/`, with a record of which files there are ours."""

import filecmp
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.errors import OutputError
from modelkiln.contract.leftovers import sweep
from modelkiln.contract.manifest import hash_file, list_files
from modelkiln.contract.output import edited_folder, staged_file
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.contract.variants import DESCRIPTION
from modelkiln.nativebuild.layout import BUILD_FOLDER

_RECORDS = "published*.json"


def publish(
    staged: Path, record: Path, sources: Mapping[str, str], failed: Collection[str]
) -> list[Path]:
    """Make the files that `record` lists equal to `staged`, and leave all others alone.

    Each folder is swapped whole, and a process that has an old library mapped keeps running.
    A variant that `failed` keeps its earlier files. One that was left out is removed: it could be
    stale, and still be chosen. `sources` are the hashes of the project's files that were read.
    """
    output, earlier = record.parents[1], _read(record)
    others = (path for path in record.parent.glob(_RECORDS) if path != record)
    shared = {name for path in others for name in _read(path)["files"]}
    ours = set(earlier["files"])
    names = list_files(staged)
    for name in names:
        if name not in ours | shared and os.path.lexists(output / name):
            raise OutputError(
                f"{output / name} would be replaced, but modelkiln did not write it. Move it away."
            )
    kept = {name for name in ours if Path(name).parent.name in failed}
    _write(record, ours | set(names), earlier["sources"])
    sweep(output)
    changes: dict[str, dict[str, Path | None]] = {}  # by the entry of `output`; None removes
    for name in sorted(ours - kept - shared - set(names)):
        if _is_description(name) and (output / name).exists():
            progress.note(f"Removing {(output / name).parent}, which is not part of this build.")
        changes.setdefault(name.partition("/")[0], {})[name] = None
    for name in names:
        target = output / name
        if not (target.is_file() and filecmp.cmp(staged / name, target, shallow=False)):
            changes.setdefault(name.partition("/")[0], {})[name] = staged / name
    for entry, files in changes.items():
        _change(output, entry, files)
    made_from = {name: hashes for name, hashes in earlier["sources"].items() if name in kept}
    made_from |= dict.fromkeys(filter(_is_description, names), sources)
    _write(record, kept | set(names), made_from)
    return [output / name for name in names]


def stale_variants(root: Path) -> Iterator[Path]:
    """The folders of built variants whose sources in the project have changed since."""
    hashes: dict[str, str | None] = {}
    output = root.absolute() / BUILD_FOLDER
    for pattern in (f".modelkiln/{_RECORDS}", f"linux-*/.modelkiln/{_RECORDS}"):
        for record in sorted(output.glob(pattern)):
            for name, sources in _read(record)["sources"].items():
                for file in sources.keys() - hashes.keys():
                    hashes[file] = hash_file(root / file) if (root / file).is_file() else None
                description = record.parents[1] / name
                if description.exists() and any(hashes[x] != sources[x] for x in sources):
                    yield description.parent


def _change(output: Path, entry: str, files: Mapping[str, Path | None]) -> None:
    if entry in files:  # it is a file itself
        _put(files[entry], output / entry, output)
        return
    with edited_folder(output / entry) as folder:
        for name, source in files.items():
            _put(source, folder / name.partition("/")[2], folder)
    with suppress(OSError):
        (output / entry).rmdir()  # if it is empty


def _put(source: Path | None, target: Path, root: Path) -> None:
    if source is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        return
    target.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in target.parents[: len(target.parts) - len(root.parts) - 1]:
            folder.rmdir()


def _is_description(name: str) -> bool:
    return name.endswith(f"/{DESCRIPTION}")


def _read(record: Path) -> dict[str, Any]:
    return {"files": [], "sources": {}} | (read_json(record) if record.exists() else {})


def _write(record: Path, names: set[str], sources: Mapping[str, object]) -> None:
    with staged_file(record) as staged:
        write_json(staged, {"files": sorted(names), "sources": sources})
