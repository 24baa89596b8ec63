"""What lies where in a project's folder. A build with no work to do loads this too."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from modelkiln.contract.errors import InputError
from modelkiln.contract.locks import locked

BUILD_TOML = "build.toml"
BUILD_FOLDER, DIST_FOLDER = "build", "dist"
WORK = f"{BUILD_FOLDER}/.modelkiln"
_NOT_SOURCES = (".git", ".hg", ".nox", ".tox", "__pycache__")
_FOLDER_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")


def project_root(path: Path) -> Path:
    """`path` is the project's folder, or its `build.toml`."""
    root = path.parent if path.name == BUILD_TOML and path.is_file() else path
    if not (root / BUILD_TOML).is_file():
        raise InputError(
            f"There is no {root / BUILD_TOML}. Name the folder that holds {BUILD_TOML}."
        )
    return root


def project_lock(root: Path) -> AbstractContextManager[int]:
    return locked(root / WORK / "lock", f"finish with {root}", create=True)


def project_files(root: Path) -> Iterator[Path]:
    """All but outputs, caches and environments. Links are followed, unless they lead back up."""
    for folder, folders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        left_out = (*_NOT_SOURCES, *((BUILD_FOLDER, DIST_FOLDER) if here == root else ()))
        folders[:] = sorted(x for x in folders if x not in left_out and _is_source(here / x))
        yield from (here / name for name in sorted(files))


def _is_source(folder: Path) -> bool:
    if folder.is_symlink():
        target = folder.resolve()
        if any(parent.resolve().is_relative_to(target) for parent in folder.parents):
            return False
    return not any(os.path.lexists(folder / mark) for mark in _FOLDER_MARKS)
