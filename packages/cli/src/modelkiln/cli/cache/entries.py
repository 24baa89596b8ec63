"""The cache's entries, known by the names that their writers give them."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from modelkiln.contract import InputError, ModelkilnError, OutputError
from modelkiln.contract.cache import cache_root
from modelkiln.contract.leftovers import STAGING, discard, sweep
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import MANIFEST, Kind, Manifest, list_files

INSTALLED = "payloads"  # the one folder whose entries do not come back by themselves
_PARTIAL = f".partial/{MANIFEST}"  # of a copy that was cut short


class _Form(NamedTuple):
    """How a folder's writer lays out an entry. The last three are regular expressions."""

    manifest: Kind | None  # of the entry itself
    name: str
    lock: str | None  # the file in locks/ that its writer holds; or else it locks the entry
    unlisted: str  # the files that it writes and no manifest lists


_FOLDERS = {
    "engines": _Form("engine", r"(.+-[0-9a-f]{16})-[0-9a-f]{16}", r"\1", ""),
    "recipes": _Form(
        None, r".*-[0-9a-f]{16}", r"recipe-\g<0>", rf"([^/]+\.[0-9a-f]{{16}}/|{STAGING}).+"
    ),
    "gptq": _Form(None, r"[0-9a-f]{32}", None, r"[^/]+\.npz|unfinished|scratch/.+"),
    "shipped": _Form(
        None,
        r"[0-9a-f]{32}",
        r"shipped-\g<0>",
        r"\.partial/.+|[^/]+/adapter_(config\.json|model\.safetensors)",
    ),
    "unpacked": _Form(
        "payload", r".+-[0-9a-f]{16}", r"unpacked-\g<0>", r"(.+/)?__pycache__/[^/]+\.pyc"
    ),
    "checked": _Form(None, r".+-[0-9a-f]{32}", None, ""),
    INSTALLED: _Form("payloads", r".+", None, ""),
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
        """Raises OutputError if a run is using it, or it may hold a file of somebody else's."""
        try:
            if self.path.is_file():
                self.path.unlink()
                return
            with ExitStack() as stack:
                stack.enter_context(
                    locked(self.lock or self.path, wait=False, create=self.lock is not None)
                )
                for manifest in self.path.rglob(MANIFEST):  # which a reader holds
                    stack.enter_context(locked(manifest, wait=False, create=True))
                if self.path.exists() and (added := self._added_files()):
                    raise OutputError(f"{self.name} holds {added[0]}, which is not modelkiln's.")
                discard(self.path)
        except BlockingIOError:
            raise OutputError(f"{self.name} is in use by another run.") from None
        except FileNotFoundError:
            return
        except OSError as error:
            raise OutputError(f"{self.name} cannot be removed: {error.strerror}.") from error

    def _added_files(self) -> list[str]:
        form = _FOLDERS[self.kind]
        listed = set(self._listed(self.path, form.manifest) if form.manifest else ())
        if self.kind == "shipped":
            for manifest in set(self.path.glob(f"*/{MANIFEST}")) - {self.path / _PARTIAL}:
                names = (MANIFEST, *self._listed(manifest.parent, "engine"))
                listed |= {f"{manifest.parent.name}/{name}" for name in names}
        others = (name for name in list_files(self.path) if name not in listed)
        return [name for name in others if not re.fullmatch(form.unlisted, name)]

    def _listed(self, folder: Path, kind: Kind) -> list[str]:
        try:
            return list(Manifest.read(folder, kind).files)
        except ModelkilnError as error:
            raise OutputError(
                f"{self.name} may hold other files than modelkiln's, so remove it by hand: {error}"
            ) from error


def find_entries() -> list[Entry]:
    root, found = cache_root(), []
    for folder, form in _FOLDERS.items():
        for path in sorted((root / folder).glob("*")):
            if (match := re.fullmatch(form.name, path.name)) and _has_the_form(path):
                lock = root / "locks" / match.expand(form.lock) if form.lock else None
                found.append(Entry(path, lock))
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
