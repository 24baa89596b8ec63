"""Moving what CMake installed into `build/`, with a record of which files there are ours."""

import filecmp
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.errors import OutputError
from modelkiln.contract.manifest import hash_file, list_files
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.contract.variants import DESCRIPTION

_RECORDS = "published*.json"


def publish(
    staged: Path, record: Path, sources: Mapping[str, str], failed: Collection[str]
) -> list[Path]:
    """Make the files that `record` lists equal to `staged`, and leave all others alone.

    Each file is renamed into place, so a process that has the old library mapped keeps running.
    A variant that `failed` keeps its earlier files. One that was left out is removed: it could be
    stale, and still be chosen. `sources` are the hashes of the project's files that were read.
    """
    output, earlier = record.parents[1], _read(record)
    others = (path for path in record.parent.glob(_RECORDS) if path != record)
    shared = {name for path in others for name in _read(path)["files"]}
    ours = set(earlier["files"])
    # A variant becomes visible with its description, so descriptions come last and go first.
    names = sorted(list_files(staged), key=_is_description)
    for name in names:
        if name not in ours | shared and os.path.lexists(output / name):
            raise OutputError(
                f"{output / name} would be replaced, but modelkiln did not write it. Move it away."
            )
    kept = {name for name in ours if Path(name).parent.name in failed}
    _write(record, ours | set(names), earlier["sources"])
    for name in sorted(ours - kept - shared - set(names), key=lambda x: not _is_description(x)):
        _remove(output / name, output)
    for name in names:
        target = output / name
        if not (target.is_file() and filecmp.cmp(staged / name, target, shallow=False)):
            target.parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(target)
    made_from = {name: hashes for name, hashes in earlier["sources"].items() if name in kept}
    made_from |= dict.fromkeys(filter(_is_description, names), sources)
    _write(record, kept | set(names), made_from)
    return [output / name for name in names]


def stale_variants(root: Path) -> Iterator[Path]:
    """The folders of built variants whose sources in the project have changed since."""
    hashes: dict[str, str | None] = {}
    output = root.absolute() / "build"
    for pattern in (f".modelkiln/{_RECORDS}", f"linux-*/.modelkiln/{_RECORDS}"):
        for record in sorted(output.glob(pattern)):
            for name, sources in _read(record)["sources"].items():
                for file in sources.keys() - hashes.keys():
                    hashes[file] = hash_file(root / file) if (root / file).is_file() else None
                description = record.parents[1] / name
                if description.exists() and any(hashes[x] != sources[x] for x in sources):
                    yield description.parent


def _remove(path: Path, output: Path) -> None:
    if path.name == DESCRIPTION and path.exists():
        progress.note(f"Removing {path.parent}, which is not part of this build.")
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in path.parents[: len(path.parts) - len(output.parts) - 1]:
            folder.rmdir()


def _is_description(name: str) -> bool:
    return name.endswith(f"/{DESCRIPTION}")


def _read(record: Path) -> dict[str, Any]:
    return {"files": [], "sources": {}} | (read_json(record) if record.exists() else {})


def _write(record: Path, names: set[str], sources: Mapping[str, object]) -> None:
    with staged_file(record) as staged:
        write_json(staged, {"files": sorted(names), "sources": sources})
