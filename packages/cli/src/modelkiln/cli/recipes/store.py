"""The results of a recipe's steps, kept in the cache between runs.

A step is one stage's work on one graph. Its folder is `recipes/<output>/<step>.<key>`, where the
key is a hash of its settings and of the content of what it read. A folder is renamed into place
once it is complete, so after a kill the next run finds every finished step and nothing else.
"""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, DamagedFileError
from modelkiln.contract.cache import cache_lock, cache_root
from modelkiln.contract.manifest import FORMAT_VERSIONS, hash_file, hash_json, list_files
from modelkiln.contract.output import link_or_copy, scratch_folder
from modelkiln.contract.textfiles import read_json, write_json

_RECORD = "step.json"
_FORMAT = 1


@dataclass(frozen=True)
class Findings:
    """What a step has to say beside its files."""

    notes: list[str] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)  # for the bundle's manifest


@dataclass(frozen=True)
class Step:
    folder: Path  # laid out as a bundle
    hashes: dict[str, str]  # by the name of the file
    findings: Findings

    def link(self, names: Iterable[str], target: Path) -> None:
        """Put these files in the bundle `target`, unless they have changed."""
        for name in names:
            if hash_file(self.folder / name) != self.hashes[name]:
                (self.folder / _RECORD).unlink()
                raise DamagedFileError(
                    f"{self.folder / name} has changed since it was written. "
                    "The next run will make it again."
                )
            link_or_copy(self.folder / name, target / name)


# Given an empty folder to fill, and another for what it needs meanwhile.
Work = Callable[[Path, Path], Findings]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._used: set[Path] = set()
        self._versions = [_FORMAT, FORMAT_VERSIONS["bundle"], version("modelkiln")]

    def step(self, name: str, depends_on: object, work: Work) -> tuple[Step, bool]:
        """The step's result, and whether `work` had to be done for it."""
        folder = self.folder / f"{name}.{hash_json([self._versions, depends_on])[:16]}"
        self._used.add(folder)
        if found := _finished(folder):
            return found, False
        with scratch_folder(folder) as scratch:
            result, spare = scratch / "result", scratch / "spare"
            result.mkdir()
            spare.mkdir()
            findings = work(result, spare)
            hashes = _seal(result, findings)
            for earlier in self.folder.glob(f"{name}.*"):
                shutil.rmtree(earlier)
            result.rename(folder)
        return Step(folder, hashes, findings), True

    def drop_unused(self) -> None:
        for folder in set(self.folder.iterdir()) - self._used:
            shutil.rmtree(folder)


@contextmanager
def open_store(output: Path) -> Iterator[Store]:
    """The steps towards `output`, which no other run uses meanwhile."""
    output = output.resolve()
    label = re.sub(r"[^\w.-]", "_", output.name[:40], flags=re.ASCII)
    slot = f"{label}-{hash_json(str(output))[:16]}"
    with cache_lock(f"recipe-{slot}", f"make {output}"):
        yield Store(cache_root().resolve() / "recipes" / slot)


def _seal(folder: Path, findings: Findings) -> dict[str, str]:
    listed = manifest.files if (manifest := Bundle(folder).manifest) else {}
    hashes = {
        name: listed[name].hash if name in listed else hash_file(folder / name)
        for name in list_files(folder)
    }
    stamps = {name: _stamp(folder / name) for name in hashes}
    write_json(folder / _RECORD, {"hashes": hashes, "stamps": stamps, "findings": vars(findings)})
    return hashes


def _finished(folder: Path) -> Step | None:
    """Reads no weights, so that a run with nothing to do is quick. `Step.link` checks content."""
    if (folder / _RECORD).exists():
        with suppress(DamagedFileError, FileNotFoundError, KeyError, TypeError):
            saved = read_json(folder / _RECORD)
            if all(_stamp(folder / name) == saved["stamps"][name] for name in saved["hashes"]):
                return Step(folder, saved["hashes"], Findings(**saved["findings"]))
    return None


def _stamp(file: Path) -> list[int]:
    # Without the change time, which every new hard link moves.
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
