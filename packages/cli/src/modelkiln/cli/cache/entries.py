"""The cache's entries, known by the names that their writers give them."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from modelkiln.contract import InputError, ModelkilnError, OutputError
from modelkiln.contract.cache import cache_root
from modelkiln.contract.leftovers import STAGING, discard, sweep
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import MANIFEST, Manifest, list_files

INSTALLED = "payloads"  # the one folder whose entries do not come back by themselves

# By folder: an entry's name, and the file in locks/ that its writer holds, if there is one.
_FOLDERS = {
    "engines": (r"(.+-[0-9a-f]{16})-[0-9a-f]{16}", r"\1"),
    "recipes": (r".*-[0-9a-f]{16}", r"recipe-\g<0>"),
    "gptq": (r"[0-9a-f]{32}", None),
    "shipped": (r"[0-9a-f]{32}", r"shipped-\g<0>"),
    "unpacked": (r".+-[0-9a-f]{16}", r"unpacked-\g<0>"),
    "checked": (r".+-[0-9a-f]{32}", None),
    INSTALLED: (r".+", None),
}


@dataclass(frozen=True)
class Entry:
    path: Path
    lock: Path | None

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.path.name}"

    def size(self) -> int:
        """In bytes. A file with several names counts once."""
        sizes = {}
        with suppress(FileNotFoundError):  # a parallel run has just replaced it
            for path in self.path.rglob("*"):
                if not path.is_dir():
                    status = path.lstat()
                    sizes[status.st_ino] = status.st_size
        return sum(sizes.values())

    def remove(self) -> None:
        """Raises OutputError if a run is writing it, or it holds a file of somebody else's."""
        try:
            if self.path.is_file():
                self.path.unlink()
                return
            with self._locked():
                if added := self._added_files():
                    raise OutputError(f"{self.name} holds {added[0]}, which is not modelkiln's.")
                discard(self.path)
        except BlockingIOError:
            raise OutputError(f"{self.name} is in use by another run.") from None
        except FileNotFoundError:
            return
        except OSError as error:
            raise OutputError(f"{self.name} cannot be removed: {error.strerror}.") from error

    def _locked(self) -> AbstractContextManager[int]:
        return locked(self.lock or self.path, wait=False, create=self.lock is not None)

    def _added_files(self) -> list[str]:
        try:
            listed = Manifest.read(self.path).files
        except ModelkilnError:  # this kind has no manifest, or the entry is damaged
            return []
        files = list_files(self.path)
        return [name for name in files if name not in listed and "__pycache__/" not in name]


def find_entries() -> list[Entry]:
    root, found = cache_root(), []
    for folder, (pattern, lock) in _FOLDERS.items():
        for path in sorted((root / folder).glob("*")):
            if (match := re.fullmatch(pattern, path.name)) and _has_the_form(path):
                found.append(Entry(path, root / "locks" / match.expand(lock) if lock else None))
    return found


def select(entries: Sequence[Entry], patterns: Sequence[str]) -> list[Entry]:
    """A pattern is an entry's name, with the shell's wildcards, or a folder such as `engines`."""
    chosen: set[Entry] = set()
    for pattern in patterns:
        folder = pattern.removesuffix("/")
        found = {one for one in entries if one.kind == folder or fnmatchcase(one.name, pattern)}
        if not found and folder not in _FOLDERS:
            raise InputError(f"The cache has no entry {pattern!r}. `modelkiln cache` lists them.")
        chosen |= found
    return [entry for entry in entries if entry in chosen]


def remove_leftovers() -> None:
    for folder in _FOLDERS:
        sweep(cache_root() / folder)


def _has_the_form(path: Path) -> bool:
    if path.is_symlink() or path.name.startswith(STAGING):
        return False
    if path.parent.name == "checked":
        return path.is_file() and not path.stat().st_size
    return (path / MANIFEST).is_file() if path.parent.name == INSTALLED else path.is_dir()
